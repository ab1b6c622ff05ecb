"""Complete ONNX models: the inputs, the features, the trees and the outputs."""

import json
from collections.abc import Sequence
from os import PathLike
from typing import Protocol

import numpy as np
import onnx
from numpy.typing import DTypeLike

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.validation import one_of, validate_parameter
from quickwood.data import ColumnName, LabelEncoder, Schema
from quickwood.export.columns import ColumnSource, MatrixColumns, NamedColumns
from quickwood.export.features import add_feature_pipeline
from quickwood.export.graph import COLUMN_OPSETS, MATRIX_OPSETS, GraphBuilder, TensorName
from quickwood.export.outputs import add_classifier_outputs, add_margins, add_prediction_outputs
from quickwood.features import FeaturePipeline
from quickwood.serialization import write_atomically

type _OutputPath = str | PathLike[str] | None
type _BoosterInput = tuple[TensorName, Booster, TensorName | None]
"""A feature matrix, the booster that reads it, and the offset if there is one."""


class ExportableModel(Protocol):
    """A booster together with the steps that convert a table to its features."""

    @property
    def schema(self) -> Schema: ...

    @property
    def pipeline(self) -> FeaturePipeline: ...

    @property
    def booster(self) -> Booster: ...

    @property
    def label_encoder(self) -> LabelEncoder | None: ...

    @property
    def offset_column(self) -> str | None: ...

    @property
    def target_names(self) -> tuple[ColumnName, ...]: ...


def export_table_model(
    model: ExportableModel, path: _OutputPath, dtype: DTypeLike, inputs: str
) -> onnx.ModelProto:
    """Export a classifier, regressor or ranker. The parameters are those of `to_onnx`."""
    validate_parameter("inputs", inputs, one_of(("matrix", "columns")))
    _validate_dtype(dtype)
    add_inputs = _add_column_inputs if inputs == "columns" else _add_matrix_input
    graph = GraphBuilder(COLUMN_OPSETS if inputs == "columns" else MATRIX_OPSETS)
    features, booster, offset = add_inputs(graph, model, dtype)
    if model.label_encoder is None:
        add_prediction_outputs(graph, booster, add_margins(graph, features, booster, offset))
    else:
        classes, is_multi_label = model.label_encoder.classes, bool(model.target_names)
        add_classifier_outputs(graph, booster, features, classes, offset, is_multi_label)
    if model.target_names:
        graph.model.metadata_props.add(key="targets", value=json.dumps(model.target_names))
    return _write_model(graph, path)


def export_booster(
    booster: Booster,
    feature_names: Sequence[str],
    path: _OutputPath,
    dtype: DTypeLike,
    slope: float = 0.0,
    slope_feature: int = 0,
) -> onnx.ModelProto:
    """Export a booster whose input "features" has the columns `feature_names`.

    `slope` times the feature with index `slope_feature` is added to the margin. `path` and `dtype`
    are as in `to_onnx`.
    """
    _validate_dtype(dtype)
    graph = GraphBuilder()
    features = _add_input(graph, "features", feature_names, dtype)
    margins = add_margins(graph, features, booster)
    if slope:
        linear_term = graph.add_node("Mul", graph.select_column(features, slope_feature), slope)
        margins = graph.add_node("Add", margins, linear_term)
    add_prediction_outputs(graph, booster, margins)
    return _write_model(graph, path)


def _validate_dtype(dtype: DTypeLike) -> None:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise InputError(f"dtype must be 'float32' or 'float64', got {dtype!r}")


def _add_column_inputs(
    graph: GraphBuilder, model: ExportableModel, dtype: DTypeLike
) -> _BoosterInput:
    """Declare an input for each raw column, and add the feature pipeline."""
    columns = NamedColumns(graph, model.schema, dtype)
    offset = None if model.offset_column is None else columns.add_offset_input(model.offset_column)
    features, booster = _add_used_features(columns, model)
    graph.model.metadata_props.add(key="columns", value=json.dumps(list(model.schema.names)))
    graph.model.metadata_props.add(key="inputs", value=columns.format_metadata())
    return features, booster, offset


def _add_matrix_input(
    graph: GraphBuilder, model: ExportableModel, dtype: DTypeLike
) -> _BoosterInput:
    """Declare the input "X" if every column is numeric, and otherwise "features"."""
    booster, schema, pipeline = model.booster, model.schema, model.pipeline
    if schema.is_numeric:
        features = _add_input(graph, "X", schema.names, dtype)
        is_passthrough = len(pipeline.numeric_columns) == booster.feature_count
        if not is_passthrough or list(pipeline.numeric_columns) != list(schema.names):
            features, booster = _add_used_features(MatrixColumns(graph, schema, features), model)
    else:
        features = _add_input(graph, "features", pipeline.names, dtype)
    if model.offset_column is None:
        return features, booster, None
    return features, booster, graph.cast_tensor(graph.add_input("offset", dtype, 1), np.float64)


def _add_used_features(columns: ColumnSource, model: ExportableModel) -> tuple[TensorName, Booster]:
    """Return the features that the trees split on, and a booster that reads that matrix."""
    booster = model.booster
    features, indices = add_feature_pipeline(columns, model.pipeline, booster.trees.feature)
    new_indices = np.zeros(booster.feature_count, np.int64)
    new_indices[indices] = np.arange(len(indices))
    return features, booster.renumber_features(new_indices, len(indices))


def _add_input(
    graph: GraphBuilder, name: str, columns: Sequence[ColumnName], dtype: DTypeLike
) -> TensorName:
    """Declare the input matrix, record `columns` in the metadata, and return it as float64."""
    graph.model.metadata_props.add(key="columns", value=json.dumps(list(columns)))
    return graph.cast_tensor(graph.add_input(name, dtype, len(columns)), np.float64)


def _write_model(graph: GraphBuilder, path: _OutputPath) -> onnx.ModelProto:
    """Return the finished model, after writing it to `path` unless that is None."""
    if path is not None:
        with write_atomically(path) as stream:
            stream.write(graph.model.SerializeToString())
    return graph.model
