"""Import of LightGBM, XGBoost and CatBoost models. None of those libraries is imported."""

from quickwood.importing.dispatch import import_model

__all__ = ["import_model"]
