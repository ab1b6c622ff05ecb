"""One pipeline for boosters that each have further transforms and crosses of their own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from quickwood.boosting import Booster
from quickwood.features import FeaturePipeline, RowTransform
from quickwood.features.pipeline import ServingEncoder
from quickwood.features.target_encoding import TargetEncoder


def _get_encoder_key(encoder: ServingEncoder) -> object:
    """Return a key that is equal for the encoders that two members fitted to the same cross."""
    return encoder.cross if isinstance(encoder, TargetEncoder) else encoder


def map_feature_indices(pipeline: FeaturePipeline, extended: FeaturePipeline) -> np.ndarray:
    """Return each feature's index in `extended`, which has further transforms and encoders.

    The features of an encoder that `extended` lacks keep their indices.
    """
    new_indices = np.arange(pipeline.encoder_offsets[-1])
    new_offsets: dict[object, int] = {}
    for encoder, offset in zip(extended.target_encoders, extended.encoder_offsets, strict=False):
        new_offsets[encoder] = new_offsets[_get_encoder_key(encoder)] = offset
    ranges = pairwise(pipeline.encoder_offsets)
    for encoder, (start, end) in zip(pipeline.target_encoders, ranges, strict=True):
        # An entity's counter can have the cross of another encoder, so identity has priority.
        key = encoder if encoder in new_offsets else _get_encoder_key(encoder)
        new_indices[start:end] += new_offsets.get(key, start) - start
    return new_indices


def extend_booster(
    booster: Booster, pipeline: FeaturePipeline, extended: FeaturePipeline
) -> Booster:
    """Return `booster`, which reads the features of `pipeline`, on those of `extended`."""
    new_indices = map_feature_indices(pipeline, extended)
    return booster.renumber_features(new_indices, extended.encoder_offsets[-1])


def merge_features(
    pipeline: FeaturePipeline, models: Sequence[tuple[FeaturePipeline, Booster]]
) -> tuple[FeaturePipeline, list[Booster]]:
    """Return `pipeline` with the features that `models` use, and their boosters on the result.

    Each model's pipeline has the transforms and the encoders of `pipeline`, followed by its own.
    """
    shared_count = pipeline.encoder_offsets[0]
    transforms: dict[object, RowTransform] = {}
    own_encoders: dict[object, ServingEncoder] = {}
    own_keys = []
    for model_pipeline, booster in models:
        used_features = set(np.unique(booster.trees.feature).tolist())
        own_transforms = model_pipeline.transforms[len(pipeline.transforms) :]
        keys = {}
        for index, transform in enumerate(own_transforms, shared_count):
            if index in used_features:
                keys[index] = (transform.name, transform.source_columns)
                transforms[keys[index]] = transform
        own_keys.append(keys)
        encoders, offsets = model_pipeline.target_encoders, model_pipeline.encoder_offsets
        for index in range(len(pipeline.target_encoders), len(encoders)):
            if not used_features.isdisjoint(range(offsets[index], offsets[index + 1])):
                own_encoders[_get_encoder_key(encoders[index])] = encoders[index]
    merged_indices = {key: index for index, key in enumerate(transforms, shared_count)}
    merged = replace(
        pipeline,
        transforms=[*pipeline.transforms, *transforms.values()],
        target_encoders=[*pipeline.target_encoders, *own_encoders.values()],
    )
    boosters = []
    for (model_pipeline, booster), keys in zip(models, own_keys, strict=True):
        new_indices = map_feature_indices(model_pipeline, merged)
        new_indices[list(keys)] = [merged_indices[key] for key in keys.values()]
        boosters.append(booster.renumber_features(new_indices, merged.encoder_offsets[-1]))
    return merged, boosters
