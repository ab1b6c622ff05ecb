"""Assembly of a fitted estimator from a source model."""

from dataclasses import replace
from typing import Any

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.parameters import get_parameter_specs
from quickwood.data import LabelEncoder
from quickwood.estimators.base import TableEstimator
from quickwood.estimators.gradient_boosting import (
    LOSS_BY_PARAMETER,
    QuickwoodClassifier,
    QuickwoodRanker,
    QuickwoodRegressor,
)
from quickwood.estimators.table_model import TableModel
from quickwood.importing.columns import build_features
from quickwood.importing.source_model import MULTICLASS, ONE_VS_ALL, SourceModel, reject_feature
from quickwood.importing.trees import order_trees
from quickwood.serialization import serialize_parameters, to_serializable

_ESTIMATOR_CLASSES = {
    "classifier": QuickwoodClassifier,
    "regressor": QuickwoodRegressor,
    "ranker": QuickwoodRanker,
}


def build_estimator(source: SourceModel) -> TableEstimator:
    """Return an estimator that predicts as `source` does."""
    objective, ordered = source.objective, order_trees(source.trees, source.column_count)
    schema, pipeline, trees = build_features(source, ordered)
    trees.validate_fields()
    booster = Booster(trees, source.base_score, objective.link, pipeline.encoder_offsets[-1])
    booster.validate_fields()
    label_encoder = _create_label_encoder(source) if objective.task == "classifier" else None
    if booster.output_count > 1 and not source.has_several_targets:
        if objective not in (MULTICLASS, ONE_VS_ALL) and objective.loss != "quantile":
            reject_feature(f"the objective {source.objective_name!r} with several outputs")
        if label_encoder is not None and booster.output_count == 2:
            booster = _to_binary_booster(booster, source.objective_name)

    estimator_class = _ESTIMATOR_CLASSES[objective.task]
    settings = _select_valid_settings(source)
    estimator = estimator_class(preset=source.library.lower(), loss=objective.loss, **settings)
    model = TableModel(
        schema,
        pipeline,
        booster,
        label_encoder,
        target_column=None,
        group_column=None,
        parameters=serialize_parameters(estimator.get_params(deep=False)),
        settings=to_serializable(
            {"imported_from": source.library, "source_objective": source.objective_name}
            | {"loss": objective.loss, "category_splits": "partition"}
            | settings
        ),
        row_count=_estimate_row_count(source),
        target_names=tuple(range(booster.output_count)) if source.has_several_targets else (),
    )
    if model.survival_loss or model.target_names:
        model.validate_fields()
    return estimator_class._from_record(model)


def _create_label_encoder(source: SourceModel) -> LabelEncoder:
    class_count = 2 if source.has_several_targets else max(len(source.base_score), 2)
    encoder = LabelEncoder(np.arange(class_count) if source.classes is None else source.classes)
    encoder.validate_fields()
    if len(encoder.classes) != class_count:
        raise InputError(f"expected {class_count:,} class labels, got {len(encoder.classes):,}")
    return encoder


def _to_binary_booster(booster: Booster, objective_name: str) -> Booster:
    """Replace a softmax over two classes by the logistic function of their difference."""
    if booster.link != "softmax":
        reject_feature(f"the objective {objective_name!r} with 2 classes")
    signs, trees = np.array([-1.0, 1.0]), booster.trees.to_vector_leaves(2)
    booster = replace(
        booster,
        trees=replace(trees, values=(trees.values @ signs)[:, None]),
        base_score=np.array([booster.base_score @ signs]),
        link="logistic",
    )
    booster.trees.validate_fields()
    booster.validate_fields()
    return booster


def _select_valid_settings(source: SourceModel) -> dict[str, Any]:
    """Return the settings that continued training accepts. They do not affect predictions."""
    specs, loss = get_parameter_specs(QuickwoodRegressor), source.objective.loss
    settings = {}
    for name, value in source.settings.items():
        constraint = specs[name].constraint
        is_applicable = value is not None and LOSS_BY_PARAMETER.get(name, loss) == loss
        if is_applicable and (constraint is None or constraint.predicate(value)):
            settings[name] = value
    if source.categorical_columns and settings.get("growth") == "symmetric":
        settings["growth"] = "depthwise"  # symmetric growth has no categorical splits
    constraints = {
        source.get_column_name(column): int(direction)
        for column, direction in settings.pop("monotonic_cst", {}).items()
        if direction in (-1, 1) and 0 <= column < source.column_count
    }
    if constraints and len(source.base_score) == 1:
        settings["monotonic_cst"] = constraints
    return settings


def _estimate_row_count(source: SourceModel) -> int:
    """Return the cover of the first tree, which is the row count if rows have no weights."""
    tree = source.trees[0]
    return int(np.nan_to_num(tree.cover[tree.left < 0].sum()).clip(1, 2**53))
