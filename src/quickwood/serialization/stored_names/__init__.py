"""The map from the names in model files to the names in Python.

Record tags and stored field names are part of the file format and never change. To rename a field
of a saved dataclass, change the right-hand side of its entry.
"""

from quickwood.serialization.stored_names import (
    clicks,
    data,
    engine,
    estimators,
    features,
    recommender,
)

STORED_NAMES: dict[str, dict[str, str]] = {
    tag: python_names
    for module in (clicks, data, engine, estimators, features, recommender)
    for tag, python_names in module.FIELDS.items()
}
