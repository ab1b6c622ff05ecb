"""Squared error (L2) regression."""

from typing import override

import numpy as np

from quickwood.metrics import METRICS
from quickwood.objectives.base import AVERAGING_METHODS, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand, ones_like, to_float32


class SquaredErrorObjective(PointwiseObjective):
    """Half the squared error, which the conditional mean minimizes."""

    default_metric = METRICS["squared_error"]
    supports_forest = True

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        residuals = labels.compute_residuals(offset)
        if self.params.boosting in AVERAGING_METHODS:
            # Predictions are leaf means for any base score. The median keeps an outlier from
            # shifting every gradient, which would cost float32 precision.
            return np.array([labels.compute_quantile(residuals, 0.5)])
        return np.array([np.average(residuals, weights=labels.weight)], np.float64)

    @staticmethod
    @override
    def compute_derivatives(margin: Operand, target: Operand, _: float) -> tuple[Operand, Operand]:
        return to_float32(margin - target), ones_like(margin)
