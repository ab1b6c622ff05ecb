"""Gradient boosting for click prediction, recommendation and any other table."""

import sys
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from quickwood.core.errors import InputError
from quickwood.core.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from quickwood.clicks import ClickModel as ClickModel
    from quickwood.data.io import read_table as read_table
    from quickwood.estimators.adaboost import AdaBoostClassifier as AdaBoostClassifier
    from quickwood.estimators.adaboost import AdaBoostRegressor as AdaBoostRegressor
    from quickwood.estimators.gradient_boosting import QuickwoodClassifier as QuickwoodClassifier
    from quickwood.estimators.gradient_boosting import QuickwoodRanker as QuickwoodRanker
    from quickwood.estimators.gradient_boosting import QuickwoodRegressor as QuickwoodRegressor
    from quickwood.importing import import_model as import_model
    from quickwood.recommender import Recommender as Recommender

# Imported on first use, so that scoring and `--help` do not import scikit-learn.
_MODULES_BY_EXPORT = {
    "QuickwoodClassifier": "quickwood.estimators.gradient_boosting",
    "QuickwoodRegressor": "quickwood.estimators.gradient_boosting",
    "QuickwoodRanker": "quickwood.estimators.gradient_boosting",
    "AdaBoostClassifier": "quickwood.estimators.adaboost",
    "AdaBoostRegressor": "quickwood.estimators.adaboost",
    "Recommender": "quickwood.recommender",
    "ClickModel": "quickwood.clicks",
    "import_model": "quickwood.importing",
    "compare_models": "quickwood.model_api.comparison",
    "tree_table": "quickwood.report.trees",
    "write_report": "quickwood.report.page",
    "plot_tree": "quickwood.report.tree_diagram",
    "plot_calibration": "quickwood.report.plots",
    "plot_importance": "quickwood.report.plots",
    "plot_learning_curves": "quickwood.report.plots",
    "plot_lift": "quickwood.report.plots",
    "plot_partial_dependence": "quickwood.report.plots",
    "read_table": "quickwood.data.io",
}

__all__ = ["InputError", "load", *_MODULES_BY_EXPORT]


def load(path: str | PathLike[str]) -> Any:
    """Load a model of any kind that `save` wrote. No code from the file is executed.

    Parameters
    ----------
    path : str or path-like
        The model file.

    Returns
    -------
    estimator, ClickModel or Recommender
        A fitted instance of the class that saved the file.

    Raises
    ------
    InputError
        If the file is not a model, is damaged, or has a newer format than this release reads.
    """
    from quickwood.serialization import read_model, wrap_load_errors

    kind, record = read_model(path)
    with wrap_load_errors(path):
        return __getattr__(kind)._from_record(record)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'quickwood' has no attribute {name!r}")
    module_name = _MODULES_BY_EXPORT[name]
    if module_name not in sys.modules:
        with pause_garbage_collection():
            import_module(module_name)
    return getattr(import_module(module_name), name)


def __dir__() -> list[str]:
    return sorted(__all__)
