"""Formatting values for people to read."""

import math
from numbers import Integral

# Metric key -> (title, the direction in which it is better)
METRIC_LABELS = {
    "log_loss": ("Log loss", "lower"),
    "auc": ("AUC", "higher"),
    "user_auc": ("Per-user AUC (GAUC)", "higher"),
    "normalised_entropy": ("Normalised entropy", "lower"),
    "calibration": ("Predicted / observed clicks", "nearer 1"),
    "error_rate": ("Error rate", "lower"),
    "rmse": ("Root mean squared error", "lower"),
    "absolute_error": ("Mean absolute error", "lower"),
    "concordance": ("Concordance index", "higher"),
    "cox": ("Negative log partial likelihood", "lower"),
    "aft": ("Negative log-likelihood", "lower"),
    "ndcg": ("NDCG", "higher"),
    "recall": ("Recall", "higher"),
    "map": ("Mean average precision", "higher"),
    "hit_rate": ("Hit rate", "higher"),
    "candidate_recall": ("Candidate recall", "higher"),
    "coverage": ("Catalog coverage", "higher"),
}


def format_metric_title(key: str) -> str:
    """Return the title of a metric's key, such as "ndcg@10" or "purchase log_loss"."""
    outcome, _, name = key.rpartition(" ")
    metric, separator, cutoff = name.partition("@")
    title = METRIC_LABELS.get(metric, (metric,))[0] + separator + cutoff
    return f"{title} of {outcome}" if outcome else title


def format_threshold(number: float) -> str:
    """Format with six significant digits, or with all the integer digits of a large number."""
    return f"{number:.0f}" if 1e6 <= abs(number) < 1e16 else f"{number:.6g}"


def format_value(value: object) -> str:
    """Format a table cell. None and NaN are empty, and containers are flattened."""
    if isinstance(value, list | tuple):
        return "; ".join(map(format_value, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {format_value(item)}" for name, item in value.items())
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None else str(value)
