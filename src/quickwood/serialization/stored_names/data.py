"""Stored field names of schemas and tables, with their Python names."""

FIELDS: dict[str, dict[str, str]] = {
    "numbers": {
        "values": "values",
    },
    "categories": {
        "codes": "codes",
        "size": "vocabulary_size",
    },
    "times": {
        "ticks": "timestamps_us",
        "zone": "time_zone",
    },
    "tags": {
        "offsets": "offsets",
        "codes": "codes",
        "size": "vocabulary_size",
    },
    "free_text": {
        "codes": "codes",
        "vocabulary_size": "vocabulary_size",
        "dictionary": "dictionary",
        "value_indices": "value_indices",
    },
    "embeddings": {
        "dictionary": "dictionary",
        "value_indices": "value_indices",
    },
    "text_kind": {
        "is_frozen": "is_frozen",
        "vocabulary": "vocabulary",
    },
    "embedding_kind": {
        "dimension": "dimension",
    },
    "vocabulary": {
        "keys": "keys",
        "form": "value_type",
        "is_exact": "is_exact",
        "is_trimmed": "is_trimmed",
    },
    "number_kind": {
        "origin": "origin",
        "blanks": "na_values",
        "empty": "is_empty",
        "unit_symbol": "unit_symbol",
        "max_percentage": "max_percentage",
    },
    "category_kind": {
        "vocabulary": "vocabulary",
    },
    "named_category_kind": {
        "vocabulary": "vocabulary",
    },
    "coded_category_kind": {
        "vocabulary": "vocabulary",
    },
    "hashed_category_kind": {
        "vocabulary": "vocabulary",
    },
    "time_kind": {
        "zone": "time_zone",
        "unit": "unit",
        "day_first": "day_first",
        "time_range": "time_range",
    },
    "tags_kind": {
        "vocabulary": "vocabulary",
    },
    "schema": {
        "kinds": "column_types",
        "width": "column_count",
        "named": "has_names",
        "value_ranges": "value_ranges",
        "has_feature_indices": "has_feature_indices",
        "sparse_fill_value": "sparse_fill_value",
    },
    "side_table": {
        "schema": "schema",
        "columns": "columns",
        "size": "row_count",
        "history": "history",
    },
    "attribute_history": {
        "time_column": "time_column",
        "codes": "codes",
        "valid_from_us": "valid_from_us",
        "columns": "columns",
        "given_masks": "given_masks",
        "clock_us": "clock_us",
    },
    "column_histograms": {
        "names": "names",
        "edges": "edges",
        "counts": "counts",
        "row_count": "row_count",
    },
    "data_profile": {
        "columns": "columns",
        "scores": "scores",
        "score_means": "score_means",
        "score_stds": "score_stds",
        "has_in_sample_scores": "has_in_sample_scores",
    },
    "labels": {
        "classes": "classes",
    },
}
