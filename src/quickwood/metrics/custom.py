"""A callable `eval_metric`: a function of targets and predictions, or a scikit-learn scorer."""

import inspect
import re
from collections.abc import Callable

import numpy as np

type MetricFunction = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]

# Probe predictions are shrunk toward their mean, so that they stay inside the domain of the link.
_PROBE_SHRINKAGE = 0.1
_PROBE_TOLERANCE = 1e-6


def wrap_custom_metric(
    function: Callable[..., float],
    target: np.ndarray,
    weight: np.ndarray | None,
    class_count: int,
    output_count: int,
    ideal_predictions: np.ndarray,
) -> tuple[str, MetricFunction, bool]:
    """Return the name of `function`, an adapter for it, and whether higher values are better.

    `class_count` is 0 for a numeric `target`, and `output_count` is the number of margins per row.
    `ideal_predictions` is `target`, unless predictions are on another scale.
    """
    has_scorer_signature = is_scorer(function)

    def compute_metric(
        target: np.ndarray, prediction: np.ndarray, weight: np.ndarray | None
    ) -> float:
        keywords = {} if weight is None else {"sample_weight": weight}
        if not has_scorer_signature:
            return float(function(target, prediction, **keywords))
        # Imported here because loading a model and predicting do not import scikit-learn.
        from quickwood.metrics.scorer_adapter import create_identity_estimator

        estimator = create_identity_estimator(class_count, target)
        return float(function(estimator, prediction, target, **keywords))

    if has_scorer_signature:
        return _get_scorer_name(function), compute_metric, True
    higher_is_better = _is_higher_better(
        lambda prediction: compute_metric(target, prediction, weight),
        ideal_predictions,
        class_count,
        output_count,
    )
    return getattr(function, "__name__", "custom"), compute_metric, higher_is_better


def is_scorer(function: Callable[..., float]) -> bool:
    """Return whether `function` has scikit-learn's scorer signature, `(estimator, X, y)`."""
    try:
        return next(iter(inspect.signature(function).parameters), None) == "estimator"
    except (TypeError, ValueError):  # a built-in function may have no signature
        return False


def _get_scorer_name(scorer: Callable[..., float]) -> str:
    """Return the name of the scorer's metric, with the prefix "neg_" if the scorer negates it."""
    if match := re.match(r"make_scorer\((\w+)(, greater_is_better=False)?", repr(scorer)):
        return f"neg_{match[1]}" if match[2] else match[1]
    return getattr(scorer, "__name__", "score")


def _is_higher_better(
    compute_metric: Callable[[np.ndarray], float],
    target: np.ndarray,
    class_count: int,
    output_count: int,
) -> bool:
    """Return whether predictions with a low loss score higher than ones with a high loss.

    The first are close to `target`. The second are the same values on other rows or, if the metric
    ignores the order of the rows, biased ones. A metric that ties on both is minimized.
    """
    exact = target.astype(np.float64)
    if class_count > 2:
        exact = (target[:, None] == np.arange(class_count)).astype(np.float64)
    elif output_count > 1 and target.ndim == 1:
        exact = np.tile(exact[:, None], output_count)
    accurate = exact + _PROBE_SHRINKAGE * (exact.mean(axis=0) - exact)
    order = np.lexsort(np.atleast_2d(target.T))
    misassigned = np.empty_like(accurate)
    misassigned[order] = accurate[np.roll(order, len(order) // 2)]
    biased = (accurate + accurate[order[-1]]) / 2

    value = compute_metric(accurate)
    order_effect, bias_effect = value - compute_metric(misassigned), value - compute_metric(biased)
    ignores_order = abs(order_effect) <= _PROBE_TOLERANCE * max(abs(value), abs(bias_effect))
    return (bias_effect if ignores_order else order_effect) > _PROBE_TOLERANCE * abs(value)
