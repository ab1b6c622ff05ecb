"""Features of multi-categorical columns, as ONNX operators.

A row's tags are a row of an int64 matrix: the distinct codes in ascending order, then `PADDING`.
"""

import numpy as np

from quickwood.data import MISSING_CODE, Vocabulary
from quickwood.export.categories import add_category_codes
from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.export.operations import add_shift

PADDING = 2**31 - 1

_LANE_COUNT = 8  # of NumPy's pairwise summation


def add_tag_codes(graph: GraphBuilder, values: TensorName, vocabulary: Vocabulary) -> TensorName:
    """Return the tags of the matrix `values`, in 1 plus a positive multiple of 8 columns."""
    flat_codes = add_category_codes(graph, graph.add_node("Reshape", values, [-1]), vocabulary)
    codes = graph.add_node("Reshape", flat_codes, graph.add_node("Shape", values), allowzero=1)
    width = graph.add_node("Shape", values, start=1)
    extra_width = graph.add_node("Sub", _LANE_COUNT + 1, graph.add_node("Mod", width, _LANE_COUNT))
    codes = graph.add_node("Pad", codes, graph.add_node("Concat", [0, 0, 0], extra_width, axis=0))
    is_known = graph.add_node("Greater", codes, MISSING_CODE)
    codes = _add_row_sort(graph, graph.add_node("Where", is_known, codes, PADDING))
    is_repeated = graph.add_node("Equal", codes, add_shift(graph, codes, MISSING_CODE, axis=1))
    return _add_row_sort(graph, graph.add_node("Where", is_repeated, PADDING, codes))


def add_tag_mask(graph: GraphBuilder, tags: TensorName, vocabulary_size: int | None) -> TensorName:
    """Return which elements of `tags` are codes below `vocabulary_size`; of any code if None."""
    return graph.add_node("Less", tags, PADDING if vocabulary_size is None else vocabulary_size)


def add_row_counts(graph: GraphBuilder, mask: TensorName) -> TensorName:
    """Return the number of true elements in each row of `mask`, as float64."""
    return graph.add_node("ReduceSum", graph.cast_tensor(mask, np.float64), [1], keepdims=0)


def add_tag_aggregates(graph: GraphBuilder, values: TensorName, mask: TensorName) -> TensorName:
    """Return `aggregate_tags`, transposed, of the float32 `values` where `mask` is true.

    `values` has shape (rows, width, value_count), and `mask` is a prefix of each row.
    """
    counts = graph.add_node("Unsqueeze", add_row_counts(graph, mask), [1])
    mask = graph.add_node("Unsqueeze", mask, [2])

    def mask_values(fill: float) -> TensorName:
        return graph.add_node("Where", mask, values, np.float32(fill))

    sums = graph.cast_tensor(_add_row_sums(graph, mask_values(0), counts), np.float64)
    means = graph.cast_tensor(graph.add_node("Div", sums, counts), np.float32)
    maxima = graph.add_node("ReduceMax", mask_values(-np.inf), [1], keepdims=0)
    minima = graph.add_node("ReduceMin", mask_values(np.inf), [1], keepdims=0)
    aggregates = graph.add_node("Concat", means, maxima, minima, axis=1)
    return graph.add_node("Where", graph.add_node("Equal", counts, 0.0), np.float32(0), aggregates)


def _add_row_sums(graph: GraphBuilder, values: TensorName, counts: TensorName) -> TensorName:
    """Sum over axis 1 in the order of `np.add.reduceat`, which is bit-exact up to 129 tags.

    NumPy adds the first value to the sum of the others. Their complete blocks of 8 are summed by
    lane, the lanes pairwise, and then the remainder in order.
    """

    def sum_in_order(tensor: TensorName) -> TensorName:
        return graph.add_node("Gather", graph.add_node("CumSum", tensor, 1), -1, axis=1)

    others = graph.add_node("Slice", values, [1], [PADDING], [1])
    width = graph.add_node("Gather", graph.add_node("Shape", others), 1)
    other_counts = graph.add_node("Sub", graph.cast_tensor(counts, np.int64), 1)
    blocked_counts = graph.add_node(
        "Sub", other_counts, graph.add_node("Mod", other_counts, _LANE_COUNT)
    )
    is_blocked = graph.add_node("Less", graph.add_node("Range", 0, width, 1), blocked_counts)
    is_blocked = graph.add_node("Unsqueeze", is_blocked, [2])
    shape = graph.add_node(
        "Concat",
        graph.add_node("Shape", others, end=1),
        graph.add_node("Div", graph.add_node("Shape", others, start=1, end=2), _LANE_COUNT),
        [_LANE_COUNT],
        graph.add_node("Shape", others, start=2),
        axis=0,
    )
    blocks = graph.add_node("Where", is_blocked, others, np.float32(0))
    lanes = sum_in_order(graph.add_node("Reshape", blocks, shape, allowzero=1))
    for _ in range(_LANE_COUNT.bit_length() - 1):
        even, odd = (graph.add_node("Slice", lanes, [start], [8], [1], [2]) for start in (0, 1))
        lanes = graph.add_node("Add", even, odd)
    remainder = graph.add_node("Where", is_blocked, np.float32(0), others)
    other_sums = sum_in_order(graph.add_node("Concat", lanes, remainder, axis=1))
    return graph.add_node("Add", graph.add_node("Gather", values, 0, axis=1), other_sums)


def _add_row_sort(graph: GraphBuilder, matrix: TensorName) -> TensorName:
    width = graph.add_node("Shape", matrix, start=1)
    return graph.add_multi_output_node("TopK", 2, matrix, width, largest=0)[0]
