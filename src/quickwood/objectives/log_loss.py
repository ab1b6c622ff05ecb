"""Binary and multiclass log loss (cross-entropy)."""

from collections.abc import Callable
from typing import override

import numpy as np

from quickwood.metrics import METRICS
from quickwood.objectives.base import (
    AVERAGING_METHODS,
    Objective,
    ObjectiveParams,
    PointwiseObjective,
)
from quickwood.objectives.class_indicator import ClassIndicatorObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.links import logistic, softmax
from quickwood.objectives.primitives import (
    Operand,
    absolute,
    exp,
    maximum,
    minimum,
    to_float32,
    where,
)

MAX_LOGIT = 40  # margins are clipped here, so that probabilities stay normal float32 numbers
_MIN_SOFTMAX_HESSIAN = 1e-16
_MIN_PRIOR = 1e-12
_OFFSET_ITERATION_COUNT = 20


def create_log_loss_objective(params: ObjectiveParams) -> Objective:
    """Return the objective of `loss="log_loss"` for `params.classes` and `params.boosting`."""
    if params.classes and params.boosting in AVERAGING_METHODS:
        return ClassIndicatorObjective(params)
    return SoftmaxObjective(params) if params.classes > 2 else BinaryLogLossObjective(params)


class BinaryLogLossObjective(PointwiseObjective):
    """Log loss of the logistic function of one margin, for targets from 0 to 1."""

    link = "logistic"
    default_metric = METRICS["log_loss"]

    @override
    def validate_labels(self, labels: Labels) -> None:
        if not 0 <= labels.target.min() <= labels.target.max() <= 1:
            raise self.create_target_error("from 0 to 1", labels)

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        priors = np.array([np.average(labels.target, weights=labels.weight)], np.float64)
        return _match_priors(priors, labels, offset, logistic, _compute_log_odds)

    @staticmethod
    @override
    def compute_derivatives(margin: Operand, target: Operand, _: float) -> tuple[Operand, Operand]:
        logit, label = to_float32(margin), to_float32(target)
        odds = exp(0 - minimum(absolute(logit), MAX_LOGIT))
        # Working with the smaller class probability avoids cancellation near 1.
        min_probability = odds / (1 + odds)
        gradient = where(logit > 0, (1 - label) - min_probability, min_probability - label)
        return gradient, min_probability * (1 - min_probability)


class SoftmaxObjective(Objective):
    """Log loss of the softmax of one margin per class, with a diagonal hessian.

    Attributes
    ----------
    damping : float
        The factor on the hessian: `softmax_damping`, or by default `classes / (classes - 1)`.
        0 replaces the hessian by the absolute gradient, as in XGBoost.
    """

    link = "softmax"
    default_metric = METRICS["log_loss"]

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        self.output_count = params.classes
        damping = params.softmax_damping
        self.damping = params.classes / (params.classes - 1) if damping is None else float(damping)

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        classes = labels.target.astype(np.intp, copy=False)
        class_weights = np.bincount(classes, labels.weight, self.output_count)
        priors = class_weights / class_weights.sum()
        return _match_priors(priors, labels, offset, softmax, _compute_log_probabilities)

    @staticmethod
    def compute_derivatives(
        probability: Operand, is_target_class: Operand, damping: float
    ) -> tuple[Operand, Operand]:
        """Return the gradient and hessian of one class, given its float32 softmax probability.

        Back ends compile this formula like that of a `PointwiseObjective`.
        """
        gradient = where(is_target_class, probability - 1, probability)
        hessian = maximum(probability * (1 - probability), _MIN_SOFTMAX_HESSIAN)
        absolute_gradient = maximum(absolute(gradient), _MIN_SOFTMAX_HESSIAN)
        return gradient, hessian * damping + absolute_gradient * (1.0 * (damping == 0))

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        is_target_class = labels.target[:, None] == np.arange(self.output_count)
        return self.compute_derivatives(to_float32(softmax(margins)), is_target_class, self.damping)

    @override
    def get_coupled_groups(self, labels: Labels) -> None:
        return None


def _compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.clip(probabilities, _MIN_PRIOR, 1 - _MIN_PRIOR))


def _compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities, _MIN_PRIOR, 1 - _MIN_PRIOR)
    return np.log(clipped / (1 - clipped))


def _match_priors(
    priors: np.ndarray,
    labels: Labels,
    offset: np.ndarray | None,
    to_probabilities: Callable[[np.ndarray], np.ndarray],
    to_margins: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the base score at which the mean predicted probabilities equal `priors`."""
    prior_margins = to_margins(priors)
    base_score = prior_margins
    if offset is not None:  # there is no closed form, so use fixed-point iteration
        for _ in range(_OFFSET_ITERATION_COUNT):
            mean_prediction = np.average(to_probabilities(offset + base_score), 0, labels.weight)
            base_score = base_score + prior_margins - to_margins(mean_prediction)
    return base_score
