"""The interface of an objective, and the base class of pointwise losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import EvalMetric, Metric, RowMetric, select_metric, wrap_custom_metric
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand

AVERAGING_METHODS = ("forest", "adaboost")  # fit every tree to the target, not to the residuals


class ObjectiveParams(Protocol):
    """The fields of `BoostingParams` that objectives read."""

    @property
    def loss(self) -> str | Callable[..., object]: ...
    @property
    def classes(self) -> int: ...
    @property
    def boosting(self) -> str: ...
    @property
    def vector_leaves(self) -> bool: ...
    @property
    def quantile(self) -> float | Sequence[float]: ...
    @property
    def huber_delta(self) -> float | None: ...
    @property
    def tweedie_power(self) -> float: ...
    @property
    def aft_scale(self) -> float | None: ...
    @property
    def softmax_damping(self) -> float | None: ...


class LeafSolver(Protocol):
    """The ways in which a back end can set the leaf values of the current tree."""

    def solve_newton(self, step_count: int) -> None:
        """Take up to `step_count` regularized Newton steps from zero."""

    def solve_quantiles(self, levels: np.ndarray) -> None:
        """Set each leaf to the weighted quantile `levels[output]` of its rows' residuals."""


class Objective(ABC):
    """A loss, with its link function, base score and default metric.

    Margins are the model's outputs before the link function. They have shape (row_count,) for one
    output, and otherwise (row_count, output_count). So do offsets, gradients and hessians.

    Attributes
    ----------
    output_count : int, default=1
        The number of margins per row.
    link : str, default="identity"
        The key in `LINKS` of the function from margins to predictions.
    default_metric : Metric
        The metric for `eval_metric=None`.
    supports_forest : bool, default=False
        Whether the mean of independently fitted trees minimizes the loss.
    """

    output_count: int = 1
    link: str = "identity"
    default_metric: Metric
    supports_forest: bool = False

    def __init__(self, params: ObjectiveParams) -> None:
        self.params = params

    @property
    def gradient_count(self) -> int:
        """The number of gradients that training stores per row."""
        return self.output_count

    def validate_labels(self, labels: Labels) -> None:  # noqa: B027
        """Raise InputError if `labels` is outside the domain of the loss."""

    def fit_parameters(self, labels: Labels, offset: np.ndarray | None) -> None:  # noqa: B027
        """Set the parameters of the loss whose defaults depend on the training data."""

    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        """Return the initial margins, of shape (output_count,), that are added to `offset`."""
        return np.zeros(self.output_count)

    def encode_labels(self, labels: Labels) -> Labels:
        """Return `labels` in the form from which gradients are computed."""
        return labels

    @abstractmethod
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients and hessians at `margins`, without sample weights.

        This runs on the host. A back end calls it if it has no kernel for the objective.
        """

    def update_leaf_values(self, solver: LeafSolver, newton_steps: int) -> None:
        """Set the leaf values of a new tree, before shrinkage."""
        solver.solve_newton(newton_steps)

    def get_coupled_groups(self, labels: Labels) -> np.ndarray | None:
        """Return a group id per row, such that a gradient depends only on its group's margins.

        None means that rows are independent. The default puts all rows in one group.
        """
        return np.zeros(len(labels), np.uint8)

    def get_ideal_predictions(self, labels: Labels) -> np.ndarray:
        """Return what a perfect model predicts, which reveals a custom metric's direction."""
        return labels.target

    def select_metric(self, eval_metric: EvalMetric, labels: Labels) -> Metric:
        """Return the metric for `eval_metric` on `labels`; None selects `default_metric`."""
        if callable(eval_metric):
            name, compute_metric, higher_is_better = wrap_custom_metric(
                eval_metric,
                labels.target,
                labels.weight,
                self.params.classes,
                self.output_count,
                self.get_ideal_predictions(labels),
            )
            return RowMetric(name, compute_metric, higher_is_better)
        return select_metric(
            eval_metric,
            self.default_metric,
            labels.target,
            is_multiclass=self.default_metric.is_classification
            and self.output_count > labels.target_count,
            has_groups=labels.group is not None,
        )

    def create_target_error(self, requirement: str, labels: Labels) -> InputError:
        """Return the error for a target that is not `requirement`, such as "above 0"."""
        return InputError(
            f"loss={self.params.loss!r} requires a target {requirement}, "
            f"got values from {labels.target.min():g} to {labels.target.max():g}"
        )


class PointwiseObjective(Objective):
    """A loss whose derivatives depend on one margin, one target and one parameter.

    Every back end compiles `compute_derivatives`, so a subclass needs no kernel.

    Attributes
    ----------
    parameters : ndarray of float64, shape (output_count,), default=[0.0]
        The third argument of `compute_derivatives` for each output.
    """

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        self.parameters = np.zeros(1)

    @staticmethod
    @abstractmethod
    def compute_derivatives(
        margin: Operand, target: Operand, parameter: float, /
    ) -> tuple[Operand, Operand]:
        """Return the float32 gradient and hessian for float64 `margin` and `target`.

        The body may use only operators, numeric constants and `objectives.primitives`.
        """

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        margin_columns = margins.reshape(len(labels), self.output_count)
        gradients, hessians = np.empty((2, *margin_columns.shape), np.float32)
        with np.errstate(divide="ignore"):  # as in compiled code, x / 0 is infinite
            for output, parameter in enumerate(self.parameters.tolist()):
                gradients[:, output], hessians[:, output] = self.compute_derivatives(
                    margin_columns[:, output], labels.target, parameter
                )
        return gradients.reshape(margins.shape), hessians.reshape(margins.shape)

    @override
    def get_coupled_groups(self, labels: Labels) -> None:
        return None
