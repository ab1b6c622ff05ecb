"""Huber regression."""

from functools import partial
from typing import override

import numpy as np

from quickwood.metrics import RowMetric, compute_huber_loss
from quickwood.objectives.base import PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand, absolute, minimum, to_float32

# Two median absolute deviations are about 1.345 standard deviations of a normal distribution,
# which is Huber's recommended threshold.
_DEFAULT_DELTA_IN_MADS = 2


class HuberObjective(PointwiseObjective):
    """Quadratic for errors up to `huber_delta` and linear above. `parameters` holds the delta."""

    @override
    def fit_parameters(self, labels: Labels, offset: np.ndarray | None) -> None:
        delta = self.params.huber_delta or self._estimate_delta(labels, offset)
        self.parameters = np.array([delta], np.float64)
        self.default_metric = RowMetric("huber", partial(compute_huber_loss, delta=self.parameters))

    def _estimate_delta(self, labels: Labels, offset: np.ndarray | None) -> float:
        residuals = labels.compute_residuals(offset)
        deviations = np.abs(residuals - labels.compute_quantile(residuals, 0.5))
        scale = labels.compute_quantile(deviations, 0.5) or deviations.mean() or 1
        return _DEFAULT_DELTA_IN_MADS * scale

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        return np.array([labels.compute_quantile(labels.compute_residuals(offset), 0.5)])

    @staticmethod
    @override
    def compute_derivatives(
        margin: Operand, target: Operand, delta: float
    ) -> tuple[Operand, Operand]:
        # The true second derivative is 0 beyond delta. This one gives a quadratic upper bound.
        error = to_float32(margin - target)
        hessian = minimum(delta / absolute(error), 1)
        return error * hessian, hessian
