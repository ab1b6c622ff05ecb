"""Stored field names of the booster and its trees, with their Python names."""

FIELDS: dict[str, dict[str, str]] = {
    "trees": {
        "split_counts": "split_counts",
        "first_output": "first_output",
        "leaf": "leaf",
        "feature": "feature",
        "threshold": "threshold",
        "missing_right": "missing_right",
        "gain": "gain",
        "category_sets": "category_sets",
        "values": "values",
        "leaf_rows": "leaf_row_counts",
        "leaf_fit_counts": "leaf_fit_counts",
    },
    "booster": {
        "trees": "trees",
        "base": "base_score",
        "link": "link",
        "features": "feature_count",
        "metric": "metric",
        "history": "eval_history",
        "votes": "estimator_weights",
        "rounds_after_best": "rounds_after_best",
    },
}
