"""Quantile regression, with absolute error (L1) as the special case of the median."""

from functools import cache, partial
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import METRICS, RowMetric, compute_pinball_loss
from quickwood.objectives.base import LeafSolver, ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import GradientFormula, Operand, ones_like, where

_MIN_TIED_FRACTION = 0.05
# There are few tie values because each is compiled. 0 or 1 would make ties indistinguishable from
# the rows on one side. A common level would give a gradient of 0, which MVS never samples.
_CENTERED_TIE_VALUE = 17 / 32
_TIE_VALUES_BY_SIDE_RATIO = ((50, 15 / 16), (2, 25 / 32))


@cache
def _create_formula(tie_value: float) -> GradientFormula:
    """Return the pinball gradient with the subgradient `tie_value - level` at a zero residual."""

    def compute_derivatives(
        margin: Operand, target: Operand, level: float
    ) -> tuple[Operand, Operand]:
        ones = ones_like(margin)
        step = where(margin > target, ones, where(target > margin, ones * 0, tie_value))
        return step - level, ones

    return compute_derivatives


def _choose_tie_value(above_count: int, below_count: int) -> float:
    """Return the tie value for these numbers of targets above and below the tied one."""
    for min_ratio, tie_value in _TIE_VALUES_BY_SIDE_RATIO:
        if above_count > min_ratio * below_count:
            return tie_value
        if below_count > min_ratio * above_count:
            return 1 - tie_value
    return _CENTERED_TIE_VALUE


class QuantileObjective(PointwiseObjective):
    """The pinball loss, with one output per quantile level. `parameters` holds the levels."""

    compute_derivatives: GradientFormula = staticmethod(_create_formula(_CENTERED_TIE_VALUE))

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        if params.loss == "absolute_error":
            self.parameters = np.array([0.5])
            self.default_metric = METRICS["absolute_error"]
        else:
            self.parameters = _parse_levels(params)
            compute_metric = partial(compute_pinball_loss, levels=self.parameters)
            self.default_metric = RowMetric("quantile", compute_metric)
        self.output_count = len(self.parameters)
        self.link = "sorted" if self.output_count > 1 else "identity"

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        return np.array(
            [
                labels.compute_quantile(labels.compute_residuals(offset, output), level)
                for output, level in enumerate(self.parameters)
            ]
        )

    @override
    def fit_parameters(self, labels: Labels, offset: np.ndarray | None) -> None:
        """Choose the subgradient of rows whose target equals their margin.

        If many rows tie with the base score, such as the zeros of a zero-inflated target, splits
        must separate them from the other rows. So they are grouped with the rarer side.
        """
        row_counts = []
        for output, base_score in enumerate(self.estimate_base_score(labels, offset)):
            residuals = labels.compute_residuals(offset, output)
            above_count, below_count = (
                np.sum(residuals > base_score),
                np.sum(residuals < base_score),
            )
            row_counts.append((len(labels) - above_count - below_count, above_count, below_count))
        tied_count, above_count, below_count = max(row_counts)
        tie_value = _CENTERED_TIE_VALUE
        if tied_count >= _MIN_TIED_FRACTION * len(labels):
            tie_value = _choose_tie_value(above_count, below_count)
        self.compute_derivatives = _create_formula(tie_value)

    @override
    def update_leaf_values(self, solver: LeafSolver, newton_steps: int) -> None:
        """Use exact quantiles, since the second derivative is zero."""
        solver.solve_quantiles(self.parameters)


def _parse_levels(params: ObjectiveParams) -> np.ndarray:
    """Return the validated `params.quantile` as a float64 array."""
    levels = np.atleast_1d(params.quantile)
    is_float_vector = levels.dtype.kind == "f" and levels.ndim == 1 and len(levels) > 0
    if not (is_float_vector and (np.diff(levels, prepend=0, append=1) > 0).all()):
        raise InputError(
            "quantile must be between 0 and 1, or a strictly increasing list of such numbers, "
            f"got {params.quantile!r}"
        )
    return levels.astype(np.float64)
