"""Stored field names of table models, with their Python names."""

FIELDS: dict[str, dict[str, str]] = {
    "table_model": {
        "schema": "schema",
        "features": "pipeline",
        "booster": "booster",
        "labels": "label_encoder",
        "target": "target_column",
        "group": "group_column",
        "parameters": "parameters",
        "settings": "settings",
        "offset_column": "offset_column",
        "row_count": "row_count",
        "profile": "profile",
        "target_names": "target_names",
        "event_column": "event_column",
        "intervals": "intervals",
    },
    "interval_model": {"root_splits": "root_splits", "segments": "segments"},
    "root_split": {
        "feature_index": "feature_index",
        "threshold": "threshold",
        "selects_right": "selects_right",
    },
    "residual_model": {
        "feature_indices": "feature_indices",
        "scale_booster": "scale_booster",
        "prediction_power": "prediction_power",
        "scores": "scores",
        "row_count": "row_count",
        "is_non_negative": "is_non_negative",
    },
}
