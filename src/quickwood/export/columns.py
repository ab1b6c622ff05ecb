"""The inputs of a graph, and their conversion to the typed columns of a `Schema`."""

import json
from typing import override

import numpy as np
from numpy.typing import DTypeLike

from quickwood.core.errors import InputError
from quickwood.data import (
    CategoricalType,
    ColumnName,
    EmbeddingType,
    MultiCategoricalType,
    NumericType,
    Schema,
    TimestampType,
)
from quickwood.data.imported_types import HashedCategoricalType, NamedCategoricalType
from quickwood.export.categories import add_category_codes, get_input_dtype
from quickwood.export.graph import INTERNAL_NAME_PREFIX, GraphBuilder, TensorName
from quickwood.export.operations import add_divmod
from quickwood.export.tags import add_tag_codes
from quickwood.export.timestamps import add_epoch_seconds

MAX_INPUT_COUNT = 100_000

_OUTPUT_NAMES = ("prediction", "probabilities", "raw")
_HALF_WORD_RANGE = 2**32


class ColumnSource:
    """The numeric columns of `schema`, as tensors of `graph`."""

    def __init__(self, graph: GraphBuilder, schema: Schema) -> None:
        self.graph, self.schema = graph, schema

    def get_numbers(self, name: ColumnName) -> TensorName:
        """Return `ColumnValue(name).compute_values` as float64, of shape (rows,)."""
        raise NotImplementedError


class MatrixColumns(ColumnSource):
    """The columns of one float64 `matrix`."""

    def __init__(self, graph: GraphBuilder, schema: Schema, matrix: TensorName) -> None:
        super().__init__(graph, schema)
        self.matrix = matrix
        self._indices = {name: index for index, name in enumerate(schema.names)}

    @override
    def get_numbers(self, name: ColumnName) -> TensorName:
        transposed = self.graph.add_node("Transpose", self.matrix)
        return self.graph.add_node("Gather", transposed, self._indices[name])


class NamedColumns(ColumnSource):
    """Declares an input for each column of `schema`. Numbers have the type `dtype`."""

    def __init__(self, graph: GraphBuilder, schema: Schema, dtype: DTypeLike) -> None:
        super().__init__(graph, schema)
        if len(schema.names) > MAX_INPUT_COUNT:
            raise InputError(
                f"inputs='columns' supports {MAX_INPUT_COUNT:,} columns, got "
                f"{len(schema.names):,}: export with inputs='matrix'"
            )
        self._dtype = dtype
        self._column_names = set(schema.names)
        self._descriptions: dict[str, dict[str, ColumnName]] = {}
        self._inputs = {name: self._declare_column(name) for name in schema.names}
        self._codes: dict[ColumnName, TensorName] = {}
        self._code_points: dict[ColumnName, TensorName] = {}

    def get_input(self, name: ColumnName) -> TensorName:
        """Return the input of a column, without conversion."""
        return self._inputs[name]

    @override
    def get_numbers(self, name: ColumnName) -> TensorName:
        graph, column_type, values = self.graph, self.schema[name], self._inputs[name]
        if isinstance(column_type, TimestampType):
            return add_epoch_seconds(graph, values)
        if column_type.is_empty:
            return graph.fill_rows(values, np.nan)
        if column_type.origin:
            return _add_distance_from_origin(graph, values, column_type.origin)
        return graph.cast_tensor(values, np.float64)

    def get_codes(self, name: ColumnName) -> TensorName:
        """Return the codes of a categorical column, or the tags of a multi-categorical one."""
        if name not in self._codes:
            is_multi_categorical = isinstance(self.schema[name], MultiCategoricalType)
            add_codes = add_tag_codes if is_multi_categorical else add_category_codes
            vocabulary = self.schema.get_vocabulary(name)
            self._codes[name] = add_codes(self.graph, self._inputs[name], vocabulary)
        return self._codes[name]

    def get_code_points(self, name: ColumnName) -> TensorName:
        """Return the second input of a text column, which the first call declares."""
        if name not in self._code_points:
            input_name = self._reserve_name(
                f"{self._inputs[name]}_code_points", name, "code_points"
            )
            self._code_points[name] = self.graph.add_input(
                input_name, np.int32, f"{input_name}_length"
            )
        return self._code_points[name]

    def add_offset_input(self, name: str) -> TensorName:
        """Return the offset column as float64, of shape (rows, 1)."""
        values = self.graph.add_input(self._reserve_name(name, name, "number"), self._dtype)
        return self.graph.add_node("Unsqueeze", self.graph.cast_tensor(values, np.float64), [1])

    def format_metadata(self) -> str:
        """Return the column and the kind of each input, as JSON."""
        return json.dumps(self._descriptions)

    def _declare_column(self, name: ColumnName) -> TensorName:
        column_type = self.schema[name]
        preferred_name = name if isinstance(name, str) else f"x{name}"
        input_name = self._reserve_name(preferred_name, name, column_type.type_name)
        match column_type:
            case NumericType(origin=origin):
                dtype = _get_integer_dtype(origin) if origin else self._dtype
                return self.graph.add_input(input_name, dtype)
            case TimestampType():
                return self.graph.add_input(input_name, np.int64)
            case HashedCategoricalType():
                raise InputError(
                    f"column {name!r} has only CatBoost's hashes of its categories, which ONNX "
                    "cannot compute: import the model again with `categories`"
                )
            case NamedCategoricalType(vocabulary=vocabulary) if "" in vocabulary.keys.to_pylist():
                raise InputError(
                    f"column {name!r} has the category '', which means a missing value in an ONNX "
                    "input: export with inputs='matrix'"
                )
            case CategoricalType(vocabulary=vocabulary):
                return self.graph.add_input(input_name, get_input_dtype(vocabulary))
            case MultiCategoricalType(vocabulary=vocabulary):
                dtype = get_input_dtype(vocabulary)
                return self.graph.add_input(input_name, dtype, f"{input_name}_length")
            case EmbeddingType(dimension=dimension):
                return self.graph.add_input(input_name, np.float32, dimension)
        raise InputError(
            f"column {name!r} has type {column_type}, which has no ONNX input: "
            "export with inputs='matrix'"
        )

    def _reserve_name(self, name: str, column: ColumnName, kind: str) -> str:
        """Return `name`, with underscores in front until no other tensor or column has it."""
        while (
            not name
            or name in _OUTPUT_NAMES
            or name in self._descriptions
            or name.startswith(INTERNAL_NAME_PREFIX)
            or (name != column and name in self._column_names)
        ):
            name = f"_{name}"
        self._descriptions[name] = {"column": column, "kind": kind}
        return name


def _get_integer_dtype(origin: int) -> type[np.integer]:
    return np.uint64 if origin > np.iinfo(np.int64).max else np.int64


def _add_distance_from_origin(graph: GraphBuilder, values: TensorName, origin: int) -> TensorName:
    """Return `read_numbers(values, origin)`. The minimum of the integer type is missing."""
    dtype = _get_integer_dtype(origin)
    integers = graph.cast_tensor(values, np.int64)
    high, low = add_divmod(graph, integers, _HALF_WORD_RANGE)
    if dtype is np.uint64:
        high = graph.add_node("Mod", high, _HALF_WORD_RANGE)
    high, low = (
        graph.cast_tensor(graph.add_node("Sub", half, origin_half), np.float64)
        for half, origin_half in zip((high, low), divmod(origin, _HALF_WORD_RANGE), strict=True)
    )
    distances = graph.add_node("Add", graph.add_node("Mul", high, float(_HALF_WORD_RANGE)), low)
    is_missing = graph.add_node("Equal", integers, np.iinfo(dtype).min)
    return graph.add_node("Where", is_missing, np.nan, distances)
