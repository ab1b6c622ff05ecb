"""Reading of fitted objects, through each library's own serialization."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data.targets import fit_label_encoder
from quickwood.importing.catboost_binary import read_catboost_binary
from quickwood.importing.lightgbm_text import read_lightgbm_text
from quickwood.importing.source_model import SourceModel
from quickwood.importing.ubjson import decode_ubjson
from quickwood.importing.xgboost_document import read_xgboost_document


def read_fitted_object(model: Any, user_categories: Sequence[list[Any]]) -> SourceModel:
    """Convert a booster or a scikit-learn wrapper."""
    # A wrapper's classes are named, for example, ("xgboost", "XGBClassifier").
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(model).__mro__}
    names = [name.lower() for package, name in classes if package in ("lightgbm", "xgboost")]
    estimator_type = next(
        (task for task in ("classifier", "regressor") if any(task in name for name in names)), ""
    )
    if ("lightgbm", "Booster") in classes:
        return read_lightgbm_text(model.model_to_string(), user_categories)
    if ("lightgbm", "LGBMModel") in classes:
        source = read_lightgbm_text(model.booster_.model_to_string(), user_categories)
        source.objective = source.objective.with_task(estimator_type, source.objective_name)
    elif ("xgboost", "Booster") in classes:
        return _read_xgboost_booster(model, None, np.nan)
    elif ("xgboost", "XGBModel") in classes:
        missing = np.nan if model.missing is None else float(model.missing)
        source = _read_xgboost_booster(model.get_booster(), estimator_type, missing)
    elif ("catboost", "CatBoost") in classes:
        with TemporaryDirectory() as directory:
            path = Path(directory, "model.cbm")
            model.save_model(str(path))
            return read_catboost_binary(path.read_bytes())
    else:
        raise InputError("expected a path, or a fitted LightGBM, XGBoost or CatBoost model")
    if estimator_type == "classifier" and not source.has_several_targets:
        encoder, codes = fit_label_encoder(model.classes_)
        source.classes = encoder.classes[codes]
    return source


def _read_xgboost_booster(booster: Any, estimator_type: str | None, missing: float) -> SourceModel:
    """Convert `booster`, with the training parameters that a file would lack."""
    document = decode_ubjson(bytes(booster.save_raw("ubj")))
    # A Booster predicts with all trees, even if it was loaded from the file of a wrapper.
    document["learner"]["attributes"].pop("scikit_learn", None)
    source = read_xgboost_document(document, estimator_type, missing)
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]
    parameters = config.get("gbtree", config).get("tree_train_param", {})
    for name in (
        "learning_rate",
        "min_child_weight",
        "reg_lambda",
        "reg_alpha",
        "colsample_bytree",
    ):
        if name in parameters:
            source.settings[name] = float(str(np.float32(parameters[name])))
    for name in parameters.keys() & {"max_depth", "max_leaves"}:
        source.settings[name] = int(parameters[name])
    if parameters.get("grow_policy") == "lossguide":
        source.settings["growth"] = "leafwise"
    directions = parameters.get("monotone_constraints", "").strip("()").split(",")
    source.settings["monotonic_cst"] = dict(enumerate(map(int, filter(None, directions))))
    return source
