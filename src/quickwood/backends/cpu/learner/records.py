"""The records and constants that the stages of the tree learner exchange."""

from typing import Annotated, Protocol

import numpy as np

from quickwood.backends.constants import MAX_HISTOGRAM_SUM as MAX_HISTOGRAM_SUM
from quickwood.jit.compiler import inline_function
from quickwood.jit.spans import RecordSpan, UInt8Span
from quickwood.jit.structs import create_record_dtype
from quickwood.jit.vectors import load, store
from quickwood.tree.buffer import CATEGORY_SET_BYTES

MAX_FLOAT32 = float(np.finfo(np.float32).max)
MAX_BIN_COUNT = 256
PREFETCH_ROWS = 64  # histogram kernels read an array of row indices this far past the current row

# Values of `LeafInfo.slot` for a leaf that has no slot in the histogram pool.
NO_SLOT = -1  # its histogram, if any, is in the scratch space of the thread that builds it
ON_DEMAND_SLOT = -2  # the split finder computes each feature's histogram from the leaf's rows

# A leaf with fewer rows is cheaper to rebuild than to cache a histogram for.
MIN_CACHED_ROWS = 256

# The target number of histogram tasks per thread and step. It also bounds the partial histograms.
BUILD_TASKS_PER_THREAD = 4

# Feature priorities. A FALLBACK feature is searched only if no SELECTED feature has a split.
EXCLUDED, FALLBACK, SELECTED = range(3)


class LeafInfo(Protocol):
    """A leaf of the tree that is being grown."""

    row_count: int
    depth: int
    slot: int  # of its histogram in the pool, or NO_SLOT or ON_DEMAND_SLOT
    search_index: int  # among the leaves searched in the current step; negative if not searched
    is_search_divided: int  # 1 if it is searched by parts of blocks, and 0 if by whole blocks
    seed: int
    lower_bound: float  # of the leaf value, in quantized units
    upper_bound: float
    center: float  # the gradient / hessian ratio subtracted from its rows before quantization
    gradient_ratio: float  # sum of gradients / sum of hessians, as of its last search


class SplitInfo(Protocol):
    """A candidate split of a leaf."""

    score: float  # compares features: the gain, or its noisy version with random_strength
    gain: float  # in quantized units
    priority: int  # of the feature; 0 if no split was found
    feature: int
    last_left_bin: int  # negative for a categorical split
    missing_right: int  # 1 if missing values go right
    midpoint: float  # of the two child values; set for a monotone feature only
    left_row_count: int
    extra_l2: float  # added to the L2 penalty of both children
    feature_position: int  # index in the feature table of the row bin matrix
    block_index: int


LEAF_INFO_DTYPE = create_record_dtype(
    row_count="i8",
    depth="i4",
    search_index="i4",
    slot="i4",
    is_search_divided="i4",
    seed="i8",
    lower_bound="f4",
    upper_bound="f4",
    center="f4",
    gradient_ratio="f4",
)
SPLIT_INFO_DTYPE = create_record_dtype(
    score="f4",
    gain="f4",
    priority="i4",
    feature="i4",
    last_left_bin="i2",
    missing_right="i2",
    midpoint="f4",
    left_row_count="i8",
    extra_l2="f4",
    feature_position="i4",
    block_index="i4",
)
# A half-open range in an array of row indices.
ROW_RANGE_DTYPE = create_record_dtype(start="i4", stop="i4")

type LeafInfoSpan = Annotated[RecordSpan, LEAF_INFO_DTYPE]
type SplitInfoSpan = Annotated[RecordSpan, SPLIT_INFO_DTYPE]
type RowRangeSpan = Annotated[RecordSpan, ROW_RANGE_DTYPE]


@inline_function
def get_hessian_bits(count_bits: int) -> int:
    """Return the width of the hessian field of a packed gradient.

    From the most significant bit, a packed int64 holds a signed gradient, an unsigned hessian and
    a row count of `count_bits` bits.
    """
    return (64 - count_bits) // 2


@inline_function
def copy_category_set(source: UInt8Span, target: UInt8Span) -> None:
    """Copy the bit set of a categorical split from the start of `source` to that of `target`."""
    store(target, 0, load(source, 0, CATEGORY_SET_BYTES))
