"""A converter for each class of the feature pipeline.

`convert_transform` returns a float64 tensor of shape (rows,), and `convert_encoder` a float32 one
of shape (rows, feature_count). A class without a converter is refused by name.
"""

from collections.abc import Sequence
from functools import reduce, singledispatch
from math import prod
from typing import NoReturn

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import UNSEEN_CODE
from quickwood.export.columns import ColumnSource, NamedColumns
from quickwood.export.content import add_embedding_margins, add_text_margins
from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.export.operations import add_lookup, add_search
from quickwood.export.tags import add_row_counts, add_tag_aggregates, add_tag_mask
from quickwood.export.timestamps import add_calendar_field
from quickwood.features.content_encoding import ContentEncoder
from quickwood.features.crosses import BinnedComponent, CategoricalComponent
from quickwood.features.target_encoding import TagTargetEncoder, TargetEncoder
from quickwood.features.transforms import (
    ArithmeticFeature,
    CalendarFeature,
    ColumnValue,
    GroupDeviation,
    MaskedValue,
    OrdinalEncoder,
    TagCount,
    TagIndicator,
)
from quickwood.features.vectorizers import EmbeddingVectorizer

_ONNX_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
_MIN_INT64 = np.iinfo(np.int64).min


def _refuse_feature(feature: object) -> NoReturn:
    columns = list(getattr(feature, "source_columns", ()))
    raise InputError(
        f"the {type(feature).__name__} of columns {columns} has no exact ONNX form: export with "
        "inputs='matrix' and pass the output of transform, or fit without these columns"
    )


@singledispatch
def convert_transform(transform: object, columns: ColumnSource) -> TensorName:
    """Return `transform.compute_values` of `columns`."""
    _refuse_feature(transform)


@singledispatch
def convert_encoder(encoder: object, columns: ColumnSource) -> TensorName:
    """Return `encoder.encode_rows` of `columns`, transposed."""
    _refuse_feature(encoder)


@singledispatch
def convert_component(component: object, columns: ColumnSource) -> TensorName:
    """Return the int64 `component.compute_codes`, or UNSEEN_CODE if beyond its cardinality."""
    _refuse_feature(component)


@convert_transform.register
def _convert_column_value(transform: ColumnValue, columns: ColumnSource) -> TensorName:
    return columns.get_numbers(transform.column)


@convert_transform.register
def _convert_masked_value(transform: MaskedValue, columns: ColumnSource) -> TensorName:
    graph, values = columns.graph, columns.get_numbers(transform.column)
    is_masked = graph.add_node(
        "And",
        graph.add_node("GreaterOrEqual", values, float(transform.low)),
        graph.add_node("LessOrEqual", values, float(transform.high)),
    )
    return graph.add_node("Where", is_masked, np.nan, values)


@convert_transform.register
def _convert_calendar_feature(transform: CalendarFeature, columns: NamedColumns) -> TensorName:
    name = transform.column
    time_zone = columns.schema[name].time_zone
    return add_calendar_field(columns.graph, columns.get_input(name), time_zone, transform.field)


@convert_transform.register
def _convert_ordinal_encoder(transform: OrdinalEncoder, columns: NamedColumns) -> TensorName:
    # UNSEEN_CODE, as a negative index, selects the last element.
    codes = np.append(np.arange(columns.schema.get_vocabulary(transform.column).size), UNSEEN_CODE)
    table = transform.lookup_table.take(codes + 1, mode="clip")
    values = columns.graph.add_node("Gather", table, columns.get_codes(transform.column))
    return columns.graph.cast_tensor(values, np.float64)


@convert_transform.register
def _convert_group_deviation(transform: GroupDeviation, columns: NamedColumns) -> TensorName:
    values = convert_transform(transform.value, columns)
    return columns.graph.add_node("Sub", values, convert_transform(transform.group_mean, columns))


@convert_transform.register
def _convert_tag_count(transform: TagCount, columns: NamedColumns) -> TensorName:
    graph, tags = columns.graph, columns.get_codes(transform.column)
    return add_row_counts(graph, add_tag_mask(graph, tags, transform.vocabulary_size))


@convert_transform.register
def _convert_tag_indicator(transform: TagIndicator, columns: NamedColumns) -> TensorName:
    graph, tags = columns.graph, columns.get_codes(transform.column)
    return add_row_counts(graph, graph.add_node("Equal", tags, int(transform.code)))


def convert_arithmetic_features(
    features: Sequence[ArithmeticFeature], columns: ColumnSource
) -> TensorName:
    """Return `features`, which have one operator, as float64 of shape (feature_count, rows)."""
    graph, operator = columns.graph, features[0].operator

    def stack_operands(operands: list[ColumnValue]) -> TensorName:
        vectors = (convert_transform(operand, columns) for operand in operands)
        return graph.add_node(
            "Concat", *(graph.add_node("Unsqueeze", vector, [0]) for vector in vectors), axis=0
        )

    left = stack_operands([feature.left for feature in features])
    right = stack_operands([feature.right for feature in features])
    right = graph.add_node("Mul", right, [[float(feature.scale)] for feature in features])
    if operator == "/":
        # Replace -0.0 by 0.0. Adding zero would do so too, but runtimes optimize that away.
        right = graph.add_node("Where", graph.add_node("Equal", right, 0.0), 0.0, right)
    result = graph.add_node(_ONNX_OPERATORS[operator], left, right)
    return graph.cast_tensor(graph.cast_tensor(result, np.float32), np.float64)


@convert_component.register
def _convert_categorical_component(
    component: CategoricalComponent, columns: NamedColumns
) -> TensorName:
    graph, codes = columns.graph, columns.get_codes(component.column)
    if component.cardinality >= columns.schema.get_vocabulary(component.column).size:
        return codes
    is_known = graph.add_node("Less", codes, int(component.cardinality))
    return graph.add_node("Where", is_known, codes, UNSEEN_CODE)


@convert_component.register
def _convert_binned_component(component: BinnedComponent, columns: ColumnSource) -> TensorName:
    graph, values = columns.graph, convert_transform(component.transform, columns)
    codes = add_search(graph, values, component.cuts)
    is_missing = graph.add_node("IsNaN", graph.cast_tensor(values, np.float32))
    return graph.add_node("Where", is_missing, component.cardinality - 1, codes)


@convert_encoder.register
def _convert_target_encoder(encoder: TargetEncoder, columns: ColumnSource) -> TensorName:
    graph = columns.graph
    digits = [convert_component(component, columns) for component in encoder.cross]
    radices = [int(component.cardinality) | 1 for component in encoder.cross]
    keys = digits[0]
    for codes, radix in zip(digits[1:], radices[1:], strict=True):
        keys = graph.add_node("Add", graph.add_node("Mul", keys, radix), codes)
    if prod(radices) > -_MIN_INT64:  # clear the sign bit, as `CrossKeyBuilder` does
        is_negative = graph.add_node("Less", keys, 0)
        keys = graph.add_node("Where", is_negative, graph.add_node("Sub", keys, _MIN_INT64), keys)
    unseen_masks = [
        graph.add_node("Less", codes, 0)
        for codes, component in zip(digits, encoder.cross, strict=True)
        if isinstance(component, CategoricalComponent)
    ]
    if unseen_masks and len(digits) > 1:
        is_unseen = reduce(lambda first, second: graph.add_node("Or", first, second), unseen_masks)
        keys = graph.add_node("Where", is_unseen, UNSEEN_CODE, keys)
    return _add_key_values(graph, keys, encoder)


@convert_encoder.register
def _convert_tag_target_encoder(encoder: TagTargetEncoder, columns: NamedColumns) -> TensorName:
    graph, tags = columns.graph, columns.get_codes(encoder.column)
    mask = add_tag_mask(graph, tags, encoder.vocabulary_size)
    return add_tag_aggregates(graph, _add_key_values(graph, tags, encoder), mask)


@convert_encoder.register
def _convert_content_encoder(encoder: ContentEncoder, columns: NamedColumns) -> TensorName:
    graph, name, vectorizer = columns.graph, encoder.column, encoder.vectorizer
    if isinstance(vectorizer, EmbeddingVectorizer):
        vectors = columns.get_input(name)
        return add_embedding_margins(graph, vectors, vectorizer, encoder.coefficients)
    return add_text_margins(graph, columns.get_code_points(name), vectorizer, encoder.coefficients)


def _add_key_values(
    graph: GraphBuilder, keys: TensorName, encoder: TargetEncoder | TagTargetEncoder
) -> TensorName:
    """Return the row of `encoder.values` of each of `keys`, or zeros for an unseen key."""
    key_count = len(encoder.keys)
    key_indices = add_lookup(graph, keys, encoder.keys, np.arange(key_count), key_count)
    return graph.add_node("Gather", np.pad(encoder.values, ((0, 1), (0, 0))), key_indices)
