"""Array operations that ONNX has no single operator for."""

import numpy as np

from quickwood.export.graph import GraphBuilder, TensorName

_SEARCH_RADIX = 32
_KEY_ATTRIBUTES = {"i": "keys_int64s", "f": "keys_tensor", "O": "keys_strings"}


def add_lookup(
    graph: GraphBuilder, queries: TensorName, keys: np.ndarray, values: np.ndarray, default: int
) -> TensorName:
    """Return the int64 value of each of `queries`, or `default` if it is not among `keys`.

    `keys` are int64, float64 or `str` objects, like `queries`.
    """
    if not len(keys):  # the operator needs a key
        keys = np.array(["" if keys.dtype.kind == "O" else 0], keys.dtype)
        values = np.array([default])
    if keys.dtype.kind == "O":
        keys = np.array([key.encode() for key in keys], object)
    return graph.add_node(
        "LabelEncoder",
        queries,
        **{_KEY_ATTRIBUTES[keys.dtype.kind]: keys},
        values_int64s=values,
        default_int64=default,
    )


def add_search(graph: GraphBuilder, values: TensorName, cuts: np.ndarray) -> TensorName:
    """Return the number of the sorted `cuts` that are below each of the 1-D `values`; 0 for NaN.

    Each step of the search compares a value with a group of cuts, and selects the next group.
    """
    column = graph.add_node("Unsqueeze", values, [1])

    def count_lower_cuts(groups: TensorName | np.ndarray) -> TensorName:
        is_above = graph.cast_tensor(graph.add_node("Greater", column, groups), np.int64)
        return graph.add_node("ReduceSum", is_above, [1], keepdims=0)

    max_value = np.inf if cuts.dtype.kind == "f" else np.iinfo(cuts.dtype).max
    if len(cuts) < _SEARCH_RADIX:
        return count_lower_cuts(np.append(cuts, max_value))
    padding = np.full(_SEARCH_RADIX - len(cuts) % _SEARCH_RADIX, max_value)
    groups = np.append(cuts, padding).reshape(-1, _SEARCH_RADIX)
    group_indices = add_search(graph, values, groups[:-1, -1])
    counts = count_lower_cuts(graph.add_node("Gather", groups, group_indices))
    return graph.add_node("Add", graph.add_node("Mul", group_indices, _SEARCH_RADIX), counts)


def add_divmod(
    graph: GraphBuilder, integers: TensorName, divisor: int
) -> tuple[TensorName, TensorName]:
    """Return Python's `divmod(integers, divisor)`. The operator `Div` rounds toward zero."""
    remainders = graph.add_node("Mod", integers, divisor)
    return graph.add_node("Div", graph.add_node("Sub", integers, remainders), divisor), remainders


def add_shift(graph: GraphBuilder, values: TensorName, fill: int, axis: int = 0) -> TensorName:
    """Shift `values` by one along `axis`, which must be the last, and put `fill` first."""
    padded = graph.add_node("Pad", values, [0] * axis + [1] + [0] * (axis + 1), fill)
    return graph.add_node("Slice", padded, [0], [-1], [axis])


def add_not_equal(graph: GraphBuilder, left: TensorName, right: TensorName | int) -> TensorName:
    """Return `left != right`."""
    return graph.add_node("Not", graph.add_node("Equal", left, right))


def add_flat_nonzero(graph: GraphBuilder, mask: TensorName) -> TensorName:
    """Return the indices of the true elements of the 1-D `mask`."""
    return graph.add_node("Squeeze", graph.add_node("NonZero", mask), [0])
