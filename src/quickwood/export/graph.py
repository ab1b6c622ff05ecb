"""A builder for ONNX graphs."""

from collections.abc import Callable, Sequence
from hashlib import blake2b

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

type TensorName = str
type Operand = TensorName | ArrayLike
type Opsets = tuple[int, int]
"""The versions of the default domain and of `ai.onnx.ml`."""
type _AttributeValue = int | str | np.ndarray | onnx.GraphProto

# The tree operator of `ai.onnx.ml` 5 has one value per leaf, and fewer runtimes support it.
MATRIX_OPSETS = (17, 3)
COLUMN_OPSETS = (20, 4)  # the first with StringSplit, and with float64 keys in LabelEncoder
INTERNAL_NAME_PREFIX = "quickwood/"

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("LabelEncoder", "TreeEnsembleRegressor")


class GraphBuilder:
    """Appends nodes to `model`. The first axis of every input and output is the batch axis.

    Equal constants, and equal nodes without array attributes, are added once.
    """

    def __init__(self, opsets: Opsets = MATRIX_OPSETS, prefix: str = INTERNAL_NAME_PREFIX) -> None:
        imports = list(map(helper.make_opsetid, ("", _ML_DOMAIN), opsets))
        self.model = helper.make_model(
            helper.make_graph([], "quickwood", [], []),
            opset_imports=imports,
            ir_version=helper.find_min_ir_version_for(imports),
            producer_name="quickwood",
        )
        self._graph, self._prefix = self.model.graph, prefix
        self._constants: dict[object, TensorName] = {}
        self._node_outputs: dict[object, list[TensorName]] = {}

    def add_input(self, name: str, dtype: DTypeLike, *row_shape: int | str) -> TensorName:
        """Declare an input of shape (rows, *row_shape). A string names a variable length."""
        self._graph.input.append(_create_value_info(name, dtype, ["rows", *row_shape]))
        return name

    def add_output(self, name: str, tensor: TensorName, dtype: DTypeLike, *row_shape: int) -> None:
        """Expose `tensor` as the output `name`, of shape (rows, *row_shape)."""
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_create_value_info(name, dtype, ["rows", *row_shape]))

    def add_node(self, operator: str, *operands: Operand, **attributes: _AttributeValue) -> str:
        """Apply `operator` and return its output. Non-string operands become constants."""
        return self.add_multi_output_node(operator, 1, *operands, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *operands: Operand, **attributes: _AttributeValue
    ) -> list[TensorName]:
        """Like `add_node`, but return the first `output_count` outputs."""
        inputs = [item if isinstance(item, str) else self._add_constant(item) for item in operands]
        is_reusable = all(isinstance(value, int | str) for value in attributes.values())
        key = (operator, output_count, *inputs, *attributes.items()) if is_reusable else None
        if key in self._node_outputs:
            return self._node_outputs[key]
        name = f"{self._prefix}{operator}_{len(self._graph.node)}"
        outputs = [f"{name}_{index}" for index in range(output_count)]
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else None
        node = self._graph.node.add(op_type=operator, input=inputs, output=outputs, domain=domain)
        for attribute_name, value in attributes.items():
            _set_attribute(node.attribute.add(name=attribute_name), value)
        if is_reusable:
            self._node_outputs[key] = outputs
        return outputs

    def add_scan(
        self,
        add_step: Callable[..., TensorName],
        initial_state: TensorName,
        sequences: Sequence[Operand],
        dtype: DTypeLike,
        keeps_states: bool = False,
    ) -> TensorName:
        """Fold `add_step(body, state, *elements)` over the first axis of `sequences`, in order.

        All tensors have type `dtype`. Return the last state or, if `keeps_states`, all of them.
        """
        body = GraphBuilder(prefix=f"{self._prefix}Scan_{len(self._graph.node)}/")
        arguments = [f"{body._prefix}argument_{index}" for index in range(1 + len(sequences))]
        results = [add_step(body, *arguments)]
        if keeps_states:
            results.append(body.add_node("Identity", results[0]))
        body._graph.input.extend(_create_value_info(name, dtype) for name in arguments)
        body._graph.output.extend(_create_value_info(name, dtype) for name in results)
        return self.add_multi_output_node(
            "Scan",
            len(results),
            initial_state,
            *sequences,
            body=body._graph,
            num_scan_inputs=len(sequences),
        )[-1]

    def cast_tensor(self, tensor: TensorName, dtype: DTypeLike) -> TensorName:
        """Return `tensor` converted to `dtype`."""
        return self.add_node("Cast", tensor, to=_to_element_type(dtype))

    def select_column(self, matrix: TensorName, index: int) -> TensorName:
        """Return column `index` of `matrix`, with shape (rows, 1)."""
        return self.add_node("Gather", matrix, [index], axis=1)

    def fill_rows(self, tensor: TensorName, row: ArrayLike) -> TensorName:
        """Return the constant `row` repeated for each row of `tensor`."""
        shape = self.add_node("Shape", tensor, end=1)
        if np.ndim(row):
            shape = self.add_node("Concat", shape, np.shape(row), axis=0)
        return self.add_node("Expand", row, shape)

    def _add_constant(self, value: ArrayLike) -> TensorName:
        tensor = numpy_helper.from_array(np.asarray(value))
        key = blake2b(tensor.SerializeToString()).digest()
        if key not in self._constants:
            tensor.name = self._constants[key] = f"{self._prefix}constant_{len(self._constants)}"
            self._graph.initializer.append(tensor)
        return self._constants[key]


def _to_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _create_value_info(
    name: str, dtype: DTypeLike, shape: list[int | str] | None = None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _to_element_type(dtype), shape)


def _set_attribute(attribute: onnx.AttributeProto, value: _AttributeValue) -> None:
    """Set `attribute` to `value`.

    Arrays bypass `helper.make_attribute`, whose per-element checks take minutes on a large model.
    """
    if not isinstance(value, np.ndarray):
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))
    elif value.dtype.kind == "f":
        attribute.type = attribute.TENSOR
        attribute.t.CopyFrom(numpy_helper.from_array(value))
    elif value.dtype.kind == "O":
        attribute.type = attribute.STRINGS
        attribute.strings.extend(value.tolist())
    else:
        attribute.type = attribute.INTS
        attribute.ints.extend(value.tolist())
