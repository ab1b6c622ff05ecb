"""The features of the new trees, and their merge with the features of `init_model`."""

from dataclasses import replace

import numpy as np

from quickwood.boosting import Booster
from quickwood.data import Schema
from quickwood.estimators.continuation.scope import create_new_level_indicators
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.presets import plan_column_features
from quickwood.estimators.table_model import TableModel
from quickwood.features import CategoricalComponent, FeatureCross, FeaturePipeline, FeaturePlan
from quickwood.features.target_encoding import TagTargetEncoder, TargetEncoder
from quickwood.features.transforms import OrdinalEncoder, RowTransform, TagCount


def freeze_pipeline(model: TableModel) -> FeaturePipeline:
    """Return the model's pipeline, made to ignore tags that are added to its vocabularies.

    Features of categorical columns already treat an added code as unseen.
    """

    def freeze_feature[T](feature: T) -> T:
        if isinstance(feature, TagCount | TagTargetEncoder) and feature.vocabulary_size is None:
            size = model.schema.get_vocabulary(feature.column).size
            return replace(feature, vocabulary_size=size)
        return feature

    return replace(
        model.pipeline,
        transforms=list(map(freeze_feature, model.pipeline.transforms)),
        target_encoders=list(map(freeze_feature, model.pipeline.target_encoders)),
    )


def plan_new_features(
    fit_context: FitContext, config: ParamOverrides, init_model: TableModel
) -> FeaturePlan:
    """Return all earlier transforms, then features for new levels, and crosses to encode again.

    The target encoders of `init_model` are excluded, because they may include the labels of
    the new rows.
    """
    plan = plan_column_features(fit_context, config)
    init_pipeline = init_model.pipeline
    old_transforms = init_pipeline.transforms
    new_transforms: list[RowTransform] = [
        *create_new_level_indicators(fit_context.schema, init_model.schema)
    ]
    new_transforms += [
        item for item in plan.transforms if not _is_redundant_transform(item, old_transforms)
    ]
    old_crosses = [
        _update_cardinalities(encoder.cross, fit_context.schema)
        for encoder in init_pipeline.target_encoders
        if isinstance(encoder, TargetEncoder)
    ]
    return FeaturePlan(
        init_pipeline.numeric_columns,
        old_transforms + new_transforms,
        plan.tag_columns,
        list(dict.fromkeys(plan.crosses + old_crosses)),
        plan.content_columns,
    )


def _is_redundant_transform(transform: RowTransform, old_transforms: list[RowTransform]) -> bool:
    """Return whether one of `old_transforms` has all the information of `transform`."""
    if not isinstance(transform, OrdinalEncoder):
        return transform in old_transforms
    indices = np.flatnonzero(~np.isnan(transform.lookup_table))
    for encoder in old_transforms:
        if isinstance(encoder, OrdinalEncoder) and encoder.column == transform.column:
            values = encoder.lookup_table.take(indices, mode="clip")
            if len(np.unique(values[~np.isnan(values)])) == len(indices):
                return True
    return False


def _update_cardinalities(cross: FeatureCross, schema: Schema) -> FeatureCross:
    return tuple(
        replace(component, cardinality=schema.get_vocabulary(component.column).size)
        if isinstance(component, CategoricalComponent)
        else component
        for component in cross
    )


def merge_models(
    init_pipeline: FeaturePipeline,
    init_booster: Booster,
    pipeline: FeaturePipeline,
    booster: Booster,
) -> tuple[FeaturePipeline, Booster]:
    """Return the union of two pipelines, and the sum of their boosters on its features.

    The transforms of `pipeline` start with those of `init_pipeline`. Its other features are kept
    only if `booster` uses them, which bounds the growth of a model that is continued many times.
    """
    is_used = np.bincount(booster.trees.feature, minlength=booster.feature_count) > 0
    shared_count, offsets = init_pipeline.encoder_offsets[0], pipeline.encoder_offsets
    transform_indices = [index for index in range(shared_count, offsets[0]) if is_used[index]]
    transforms = [
        pipeline.transforms[index - len(pipeline.numeric_columns)] for index in transform_indices
    ]
    encoders, encoder_indices = [], list[int]()
    for index, encoder in enumerate(pipeline.target_encoders):
        if is_used[offsets[index] : offsets[index + 1]].any():
            encoders.append(encoder)
            encoder_indices += range(offsets[index], offsets[index + 1])
    merged_pipeline = FeaturePipeline(
        init_pipeline.numeric_columns,
        init_pipeline.transforms + transforms,
        init_pipeline.target_encoders + encoders,
        pipeline.output_names,
    )

    feature_count = merged_pipeline.encoder_offsets[-1]
    old_indices = np.arange(init_booster.feature_count)
    old_indices[shared_count:] += len(transforms)
    new_indices = np.arange(booster.feature_count)
    new_indices[transform_indices] = range(shared_count, merged_pipeline.encoder_offsets[0])
    new_indices[encoder_indices] = range(feature_count - len(encoder_indices), feature_count)
    merged_booster = Booster.sum_boosters(
        [
            init_booster.renumber_features(old_indices, feature_count),
            booster.renumber_features(new_indices, feature_count),
        ]
    )
    return merged_pipeline, merged_booster.with_history(booster)
