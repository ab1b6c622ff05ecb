"""A pointwise loss for several targets: multi-output regression and multi-label classification."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import RowMetric
from quickwood.metrics.registry import RelativeMetric
from quickwood.objectives.base import LeafSolver, Objective, ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.links import LINKS
from quickwood.objectives.primitives import GradientFormula
from quickwood.objectives.quantile import QuantileObjective
from quickwood.objectives.squared_error import SquaredErrorObjective
from quickwood.objectives.survival import SURVIVAL_LOSSES


class MultiTargetObjective(PointwiseObjective):
    """Applies one objective to each column of the target. Output i predicts column i.

    A regression loss is divided by its value at the base score, so that neither the splits of
    shared trees nor early stopping depend on the unit of a target. Margins keep that unit.

    Attributes
    ----------
    gradient_scales, hessian_scales : ndarray of shape (output_count,)
        The factors on each output's derivatives that make them independent of its unit.
    step_scales : ndarray of shape (output_count,)
        The factors that convert a Newton step on the scaled derivatives to that unit.
    """

    compute_derivatives: GradientFormula = staticmethod(SquaredErrorObjective.compute_derivatives)

    def __init__(
        self,
        params: ObjectiveParams,
        create_objective: Callable[[ObjectiveParams], Objective],
        target_count: int,
    ) -> None:
        super().__init__(params)
        objectives = [create_objective(params) for _ in range(target_count)]
        self._objectives = [item for item in objectives if isinstance(item, PointwiseObjective)]
        if not self._objectives or params.loss in SURVIVAL_LOSSES:
            raise InputError(f"loss={params.loss!r} needs one target, got {target_count}")
        first = self._objectives[0]
        if first.output_count > 1:
            raise InputError(
                f"a list of quantiles needs one target, got {target_count} targets "
                f"and quantile={params.quantile!r}"
            )
        self.output_count = target_count
        self.link = "clipped" if first.link == "proportions" else first.link
        self.supports_forest = first.supports_forest
        self.gradient_scales = self.hessian_scales = np.ones(target_count)

    @property
    def step_scales(self) -> np.ndarray:
        return self.hessian_scales / self.gradient_scales

    def _split_columns(
        self, labels: Labels, offset: np.ndarray | None
    ) -> list[tuple[PointwiseObjective, Labels, np.ndarray | None]]:
        """Return the objective, the labels and the offset of each output."""
        return [
            (
                objective,
                replace(labels, values=labels.values[:, [output]]),
                None if offset is None else offset[:, output],
            )
            for output, objective in enumerate(self._objectives)
        ]

    @override
    def validate_labels(self, labels: Labels) -> None:
        for output, (objective, column, _) in enumerate(self._split_columns(labels, None)):
            try:
                objective.validate_labels(column)
            except InputError as error:
                raise InputError(f"the target at index {output}: {error}") from None

    @override
    def fit_parameters(self, labels: Labels, offset: np.ndarray | None) -> None:
        for objective, column, column_offset in self._split_columns(labels, offset):
            objective.fit_parameters(column, column_offset)
        self.parameters = np.concatenate([item.parameters for item in self._objectives])
        # The formulas differ at most in the subgradient of ties, and a kernel has one formula.
        formulas = Counter(item.compute_derivatives for item in self._objectives)
        self.compute_derivatives = formulas.most_common(1)[0][0]
        self.default_metric = self._objectives[0].default_metric
        if not self.default_metric.is_classification:
            self._fit_scales(labels)

    def compute_target_losses(self, labels: Labels, predictions: np.ndarray) -> list[float]:
        """Return the mean loss of each target, in its own unit."""
        columns = zip(self._objectives, labels.values.T, predictions.T, strict=True)
        return [
            objective.default_metric.bind(target, labels.weight, None)(prediction)
            for objective, target, prediction in columns
        ]

    def _fit_scales(self, labels: Labels) -> None:
        metrics = [item.default_metric for item in self._objectives]
        row_metrics = [metric for metric in metrics if isinstance(metric, RowMetric)]
        constant_losses = np.ones(self.output_count)
        for output, (objective, column, _) in enumerate(self._split_columns(labels, None)):
            if np.ptp(column.target):  # otherwise the loss would be only rounding error
                constant = LINKS[self.link](objective.estimate_base_score(column, None))
                predictions = np.broadcast_to(constant, len(column))
                loss = row_metrics[output].compute(column.target, predictions, column.weight)
                constant_losses[output] = loss if 0 < loss < np.inf else 1.0
        self.default_metric = RelativeMetric.from_metrics(row_metrics, constant_losses)
        if self.link != "identity":
            self.gradient_scales = self.hessian_scales = 1 / constant_losses
        elif not isinstance(self._objectives[0], QuantileObjective):  # its gradients have no unit
            self.gradient_scales = constant_losses**-0.5

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        base_score = np.concatenate(
            [
                objective.estimate_base_score(column, column_offset)
                for objective, column, column_offset in self._split_columns(labels, offset)
            ]
        )
        if self.link != "logistic":
            return base_score
        # A constant label counts half a row of the other class, which keeps its log loss moderate.
        is_constant = np.ptp(labels.values, axis=0) == 0
        max_logit = np.log(2 * len(labels))
        return np.where(is_constant, base_score.clip(-max_logit, max_logit), base_score)

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        gradients, hessians = np.stack(
            [
                objective.compute_gradients(column, margins[:, output])
                for output, (objective, column, _) in enumerate(self._split_columns(labels, None))
            ],
            axis=-1,
        )
        return gradients, hessians

    @override
    def update_leaf_values(self, solver: LeafSolver, newton_steps: int) -> None:
        if isinstance(self._objectives[0], QuantileObjective):
            solver.solve_quantiles(self.parameters)
        else:
            solver.solve_newton(newton_steps)
