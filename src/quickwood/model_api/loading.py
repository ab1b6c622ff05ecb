"""Finding the `FittedModel` implementation for a model file or a public model object."""

from importlib import import_module
from os import PathLike

from quickwood.core.errors import InputError
from quickwood.model_api.protocol import FittedModel, FittedModelFactory
from quickwood.serialization import read_model, wrap_load_errors

# Imported on demand, so that scoring one kind of model does not import the others.
_TABLE_IMPLEMENTATION = ("quickwood.estimators.fitted_factory", "FittedTableModelFactory")
_IMPLEMENTATIONS = {
    "QuickwoodClassifier": _TABLE_IMPLEMENTATION,
    "QuickwoodRegressor": _TABLE_IMPLEMENTATION,
    "QuickwoodRanker": _TABLE_IMPLEMENTATION,
    "AdaBoostClassifier": _TABLE_IMPLEMENTATION,
    "AdaBoostRegressor": _TABLE_IMPLEMENTATION,
    "ClickModel": ("quickwood.clicks.fitted_model", "FittedClickModel"),
    "Recommender": ("quickwood.recommender.fitted_model", "FittedRecommender"),
}


def _import_implementation(kind: str) -> FittedModelFactory:
    module_name, class_name = _IMPLEMENTATIONS[kind]
    return getattr(import_module(module_name), class_name)


def load_fitted_model(path: str | PathLike[str], n_jobs: int | None = None) -> FittedModel:
    """Open a model file of any kind, without importing scikit-learn."""
    kind, record = read_model(path)
    with wrap_load_errors(path):
        return _import_implementation(kind).from_record(kind, record, n_jobs)


def to_fitted_model(model: object) -> FittedModel:
    """Wrap an instance of a public model class. A `FittedModel` is returned unchanged."""
    for model_class in type(model).__mro__:
        if model_class is FittedModel:
            return model  # type: ignore[return-value]
        kind = model_class.__name__
        if kind in _IMPLEMENTATIONS and model_class.__module__.startswith("quickwood."):
            return _import_implementation(kind).from_model(kind, model)
    raise InputError(f"model must be a fitted Quickwood model, got {type(model).__name__}")
