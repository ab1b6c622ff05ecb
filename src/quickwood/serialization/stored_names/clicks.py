"""Stored field names of click models and their counters, with their Python names."""

FIELDS: dict[str, dict[str, str]] = {
    "history_members": {
        "column": "column",
        "width": "width",
        "tag_ranks": "tag_ranks",
        "max_training_tag_count": "max_training_tag_count",
    },
    "history_key": {
        "parts": "components",
        "statistics": "statistic_count",
        "half_life": "half_life_us",
        "spread": "prior_std",
        "note": "name_suffix",
        "live": "recency_uses_query_time",
        "drifts": "has_decaying_effect",
    },
    "history_encoding": {
        "keys": "keys",
        "numbers": "numeric_features",
        "ages": "age_features",
        "origins": "origins",
        "surest": "max_precision",
        "background_codes": "background_codes",
    },
    "history_events": {
        "codes": "codes",
        "ticks": "timestamps_us",
        "clicks": "labels",
    },
    "history_counters": {
        "slots": "slots",
        "totals": "global_statistics",
        "priors": "prior_precisions",
        "evidence": "hyperprior_precisions",
    },
    "history": {
        "encoding": "encoder",
        "delay": "label_delay_us",
        "max_keys": "max_keys",
        "counters": "counter_table",
        "pending": "pending_events",
        "latest": "latest_timestamp_us",
    },
    "history_receipts": {
        "digests": "digests",
        "ticks": "timestamps_us",
        "horizon": "watermark_us",
    },
    "click_roles": {
        "target": "target",
        "time": "time",
        "user": "user",
        "item": "item",
        "position": "position",
    },
    "click_reader": {
        "roles": "roles",
        "schema": "schema",
        "sides": "side_tables",
        "remembered": "latest_attributes",
        "unused": "unused_columns",
    },
    "click_scorer": {
        "booster": "booster",
        "slope": "slope",
    },
    "click_trained": {
        "reader": "reader",
        "scorer": "predictor",
        "refresh": "refresh_us",
        "click_rate": "click_rate",
        "usual": "context_defaults",
        "receipts": "deduplication_window",
        "retrievers": "candidate_generator",
    },
    "click_model": {
        "parameters": "parameters",
        "trained": "state",
        "history": "counter_store",
    },
}
