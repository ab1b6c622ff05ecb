"""Cox proportional hazards and accelerated failure time (AFT), for right-censored durations.

The target holds signed durations: see `metrics.survival`.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple, override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import EvalMetric, Metric, MetricScorer, SurvivalMetric
from quickwood.metrics.aggregation import compute_weighted_mean
from quickwood.metrics.survival import (
    MIN_POSITIVE_VALUE,
    RiskSets,
    compute_aft_losses,
    compute_log_durations,
    get_event_mask,
)
from quickwood.objectives.base import Objective, ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import (
    Operand,
    absolute,
    exp,
    maximum,
    minimum,
    ones_like,
    to_float32,
    where,
)

SURVIVAL_LOSSES = ("cox", "aft")
_MAX_COX_STEP = 4.0
_LOG_DURATION_SHIFT = 1024.0  # makes any log duration positive, which frees its sign bit
_MIN_Z_SCORE = -6.0  # below this, a censored row's derivatives are negligible
_SCALE_BOUNDS = (1e-3, 1e2)
_MAX_LOCATION_SHIFT = 10.0  # in standard deviations; the optimum is infinite without events


class SurvivalObjective(Objective):
    """The base class of the losses of censored durations.

    Attributes
    ----------
    risk_sign : int
        1 if a higher prediction means an earlier event, and -1 if it means a later one.
    """

    link = "exp"
    risk_sign: int

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        self.default_metric = SurvivalMetric(str(params.loss), self._bind_loss)

    @abstractmethod
    def _bind_loss(self, target: np.ndarray, weight: np.ndarray | None) -> MetricScorer:
        """Return a function from predictions to the mean negative log-likelihood of these rows."""

    def _bind_concordance(self, target: np.ndarray, weight: np.ndarray | None) -> MetricScorer:
        risk_sets = RiskSets(target, weight)
        return lambda prediction: risk_sets.compute_concordance(self.risk_sign * prediction)

    @override
    def select_metric(self, eval_metric: EvalMetric, labels: Labels) -> Metric:
        if callable(eval_metric):
            return super().select_metric(eval_metric, labels)
        if eval_metric in (None, self.default_metric.name):
            return self.default_metric
        if eval_metric == "concordance":
            return SurvivalMetric("concordance", self._bind_concordance, higher_is_better=True)
        raise InputError(
            f"with loss={self.params.loss!r}, eval_metric must be a function, "
            f"{self.params.loss!r} or 'concordance', got {eval_metric!r}"
        )

    @override
    def get_ideal_predictions(self, labels: Labels) -> np.ndarray:
        durations = np.abs(labels.target)
        return (durations + (np.median(durations) or 1) / 100) ** -self.risk_sign


class CoxObjective(SurvivalObjective):
    """The negative log partial likelihood. A margin is the log of the relative hazard."""

    risk_sign = 1

    @override
    def _bind_loss(self, target: np.ndarray, weight: np.ndarray | None) -> MetricScorer:
        return RiskSets(target, weight).compute_cox_loss

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        risks = margins - margins.max()
        np.exp(np.maximum(risks, math.log(MIN_POSITIVE_VALUE), out=risks), out=risks)
        expected_counts = labels.risk_sets.compute_expected_counts(risks)
        # A row of weight 0 is in no risk set, so its count is unbounded.
        np.minimum(expected_counts, np.finfo(np.float32).max, out=expected_counts)
        hessians = expected_counts.astype(np.float32)
        gradients = hessians - labels.risk_sets.is_event
        # The hessian is that at a fixed baseline hazard, increased to bound the Newton step.
        return gradients, np.maximum(hessians, gradients / -_MAX_COX_STEP, out=hessians)


class AftObjective(SurvivalObjective, PointwiseObjective):
    """Censored log-normal regression. A margin is the mean, and `parameters` the scale, of the log.

    The derivatives are multiplied by the variance, so without censoring they equal those of the
    squared error of the log duration.
    """

    risk_sign = -1

    @override
    def fit_parameters(self, labels: Labels, offset: np.ndarray | None) -> None:
        scale = self.params.aft_scale or fit_log_normal(labels, offset).scale
        self.parameters = np.array([scale], np.float64)

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        return np.array([fit_log_normal(labels, offset).location])

    @override
    def _bind_loss(self, target: np.ndarray, weight: np.ndarray | None) -> MetricScorer:
        log_durations, is_event = compute_log_durations(target), get_event_mask(target)

        def compute_loss(prediction: np.ndarray) -> float:
            residuals = log_durations - compute_log_durations(prediction)
            losses = compute_aft_losses(residuals, is_event, self.parameters[0])
            return compute_weighted_mean(losses, weight)

        return compute_loss

    @override
    def encode_labels(self, labels: Labels) -> Labels:
        """Return shifted log durations with the signs of the durations."""
        log_durations = compute_log_durations(labels.values) + _LOG_DURATION_SHIFT
        return replace(labels, values=np.copysign(log_durations, labels.values))

    @staticmethod
    @override
    def compute_derivatives(
        margin: Operand, target: Operand, scale: float
    ) -> tuple[Operand, Operand]:
        residual = to_float32(absolute(target) - _LOG_DURATION_SHIFT - margin)
        z_score = maximum(residual / scale, _MIN_Z_SCORE)
        # The normal hazard at |z| is sqrt(2 / pi) / erfcx(|z| / sqrt(2)). The series is that of
        # `erfcc` in Numerical Recipes, whose relative error is below 1.2e-7.
        t = 1 / (1 + absolute(z_score) * 0.35355339)
        series = 0.27886807 + t * (
            -1.13520398 + t * (1.48851587 + t * (t * 0.17087277 - 0.82215223))
        )
        series = 1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (t * series - 0.18628806)))
        half_erfcx = t * exp(t * series - 1.26551223) * 0.5
        gaussian = exp(z_score * z_score * -0.5)
        survival_ratio = where(z_score > 0, half_erfcx, 1 / gaussian - half_erfcx)
        hazard = 0.39894228 / survival_ratio
        # For a large z, cancellation would make `hazard - z_score` imprecise; the limit is 1.
        hessian = where(z_score > 30, ones_like(margin), minimum(hazard * (hazard - z_score), 1))
        is_event = to_float32(target) > 0
        gradient = 0 - where(is_event, residual, hazard * scale)
        return gradient, where(is_event, ones_like(margin), hessian)


class LogNormalFit(NamedTuple):
    """The mean and the standard deviation of the residuals of log durations."""

    location: float
    scale: float


def fit_log_normal(
    labels: Labels, margins: np.ndarray | None = None, *, fits_slope: bool = False
) -> LogNormalFit:
    """Return the maximum likelihood fit of the censored log durations minus `margins`.

    With `fits_slope`, the margins are also multiplied by their best non-negative factor.
    """
    from scipy.optimize import minimize  # loading a model and predicting do not import SciPy

    is_event, weight = get_event_mask(labels.target), labels.weight
    margins = np.zeros(len(labels)) if margins is None else margins
    residuals = compute_log_durations(labels.target) - margins
    # A row that is censored at time 0 has no information, and would distort the starting point.
    informative_residuals = residuals[labels.target != 0]
    if not len(informative_residuals):
        return LogNormalFit(0.0, 1.0)
    center = informative_residuals.mean()
    spread = max(informative_residuals.std(), _SCALE_BOUNDS[0])
    residuals = (residuals - center) / spread
    covariate = (margins - margins.mean()) / spread

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        location, log_scale, slope = parameters
        scale = math.exp(log_scale)
        errors = residuals - location - slope * covariate
        losses, z_scores = compute_aft_losses(errors, is_event, scale), errors / scale
        hazards = np.exp(losses - np.square(z_scores) / 2) / math.sqrt(2 * math.pi)
        scores = np.where(is_event, z_scores, hazards)
        terms = losses, -scores / scale, is_event - scores * z_scores, -scores * covariate / scale
        loss, *gradient = (compute_weighted_mean(term, weight) for term in terms)
        return loss, np.array(gradient)

    bounds = [
        (-_MAX_LOCATION_SHIFT, _MAX_LOCATION_SHIFT),
        tuple(math.log(bound / spread) for bound in _SCALE_BOUNDS),
        (-1, 1) if fits_slope else (0, 0),
    ]
    result = minimize(compute_loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=bounds)
    return LogNormalFit(float(center + spread * result.x[0]), float(spread * math.exp(result.x[1])))
