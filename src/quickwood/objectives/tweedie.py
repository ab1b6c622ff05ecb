"""Poisson, gamma and Tweedie regression with a log link."""

from functools import partial
from typing import override

import numpy as np

from quickwood.metrics import RowMetric, compute_tweedie_deviance
from quickwood.objectives.base import ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand, exp, maximum, to_float32

_FIXED_POWERS = {"poisson": 1.0, "gamma": 2.0}


class TweedieObjective(PointwiseObjective):
    """The Tweedie deviance. `parameters` holds the variance power, from 1 to 2."""

    link = "exp"

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        loss_name = str(params.loss)
        self._power = _FIXED_POWERS.get(loss_name, params.tweedie_power)
        self.parameters = np.array([self._power], np.float64)
        compute_metric = partial(compute_tweedie_deviance, power=self.parameters)
        self.default_metric = RowMetric(loss_name, compute_metric)

    @override
    def validate_labels(self, labels: Labels) -> None:
        min_target = labels.target.min()
        if self.params.loss == "gamma" and not min_target > 0:
            raise self.create_target_error("above 0", labels)
        if not (min_target >= 0 and labels.target.max() > 0):
            raise self.create_target_error("of 0 or more that is not all 0", labels)

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        exposure = np.ones(len(labels)) if offset is None else np.exp(offset)
        observed = np.average(labels.target * exposure ** (1 - self._power), weights=labels.weight)
        expected = np.average(exposure ** (2 - self._power), weights=labels.weight)
        return np.log([observed / expected])

    @staticmethod
    @override
    def compute_derivatives(
        margin: Operand, target: Operand, power: float
    ) -> tuple[Operand, Operand]:
        expected = exp(to_float32(margin * (2 - power)))
        observed = exp(to_float32(margin * (1 - power))) * to_float32(target)
        # The hessian is increased so that no Newton step exceeds 2.
        return expected - observed, (expected + maximum(expected, observed)) * 0.5
