"""Stored field names of feature pipelines, with their Python names."""

FIELDS: dict[str, dict[str, str]] = {
    "column_value": {
        "column": "column",
    },
    "masked_value": {
        "column": "column",
        "low": "low",
        "high": "high",
    },
    "calendar_part": {
        "column": "column",
        "period": "field",
    },
    "arithmetic": {
        "left": "left",
        "operator": "operator",
        "right": "right",
        "scale": "scale",
    },
    "group_deviation": {
        "value": "value",
        "group_mean": "group_mean",
    },
    "recoded": {
        "column": "column",
        "numbers": "lookup_table",
        "label": "label",
        "partitioned": "is_categorical",
    },
    "tag_count": {
        "vocabulary_size": "vocabulary_size",
        "column": "column",
    },
    "has_tag": {
        "column": "column",
        "code": "code",
        "label": "label",
    },
    "levels": {
        "column": "column",
        "size": "cardinality",
    },
    "bins": {
        "number": "transform",
        "cuts": "cuts",
    },
    "statistics": {
        "keys": "keys",
        "values": "values",
        "cross": "cross",
        "is_residual": "is_residual",
    },
    "tag_statistics": {
        "keys": "keys",
        "values": "values",
        "column": "column",
        "is_residual": "is_residual",
        "vocabulary_size": "vocabulary_size",
    },
    "term_vectorizer": {
        "terms": "terms",
        "words_only": "words_only",
    },
    "embedding_vectorizer": {
        "mean": "mean",
        "scale": "scale",
    },
    "content_encoder": {
        "column": "column",
        "vectorizer": "vectorizer",
        "coefficients": "coefficients",
        "projection_count": "projection_count",
        "correlation": "correlation",
        "is_residual": "is_residual",
    },
    "content_projection": {
        "column": "column",
        "name": "name",
        "vectorizer": "vectorizer",
        "coefficients": "coefficients",
    },
    "features": {
        "numbers": "numeric_columns",
        "formulas": "transforms",
        "statistics": "target_encoders",
        "labels": "output_names",
    },
}
