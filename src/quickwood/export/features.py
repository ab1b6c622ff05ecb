"""A feature pipeline, as ONNX operators."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from quickwood.export.columns import ColumnSource
from quickwood.export.graph import TensorName
from quickwood.export.transforms import (
    convert_arithmetic_features,
    convert_encoder,
    convert_transform,
)
from quickwood.features import ArithmeticFeature, ColumnValue, FeaturePipeline


def add_feature_pipeline(
    columns: ColumnSource, pipeline: FeaturePipeline, selected_features: np.ndarray
) -> tuple[TensorName, list[int]]:
    """Return a float64 matrix that contains the `selected_features` of `pipeline`.

    Also return the feature index of each of its columns. They are not in the pipeline's order,
    because arithmetic features with one operator are computed together.
    """
    graph, selected = columns.graph, set(selected_features.tolist())
    transforms = [*map(ColumnValue, pipeline.numeric_columns), *pipeline.transforms]
    # Blocks have shape (feature_count, rows), so that concatenation copies contiguous memory.
    blocks: list[TensorName] = []
    feature_indices: list[int] = []
    arithmetic_features = defaultdict[str, dict[int, ArithmeticFeature]](dict)
    for index, transform in enumerate(transforms):
        if index not in selected:
            continue
        if isinstance(transform, ArithmeticFeature):
            arithmetic_features[transform.operator][index] = transform
        else:
            blocks.append(graph.add_node("Unsqueeze", convert_transform(transform, columns), [0]))
            feature_indices.append(index)
    for group in arithmetic_features.values():
        blocks.append(convert_arithmetic_features(list(group.values()), columns))
        feature_indices += group
    index_ranges = (range(*bounds) for bounds in pairwise(pipeline.encoder_offsets))
    for encoder, indices in zip(pipeline.target_encoders, index_ranges, strict=True):
        if not selected.isdisjoint(indices):
            values = graph.add_node("Transpose", convert_encoder(encoder, columns))
            blocks.append(graph.cast_tensor(values, np.float64))
            feature_indices += indices
    if not blocks:  # trees without splits still need the number of rows
        return graph.fill_rows(graph.model.graph.input[0].name, [0.0]), []
    return graph.add_node("Transpose", graph.add_node("Concat", *blocks, axis=0)), feature_indices
