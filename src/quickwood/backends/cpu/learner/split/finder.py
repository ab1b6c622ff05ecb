"""`SplitFinder`: the parameters, scratch space and results of `search.find_split`."""

from itertools import pairwise
from typing import Annotated

import numpy as np

from quickwood.backends.cpu.bins.row_matrix import HISTOGRAM_PLANES, FeatureSpan
from quickwood.backends.cpu.learner.records import (
    FALLBACK,
    ON_DEMAND_SLOT,
    SELECTED,
    SPLIT_INFO_DTYPE,
    LeafInfo,
    SplitInfoSpan,
    copy_category_set,
)
from quickwood.backends.cpu.learner.split.categorical import CategoricalSplitter
from quickwood.backends.cpu.learner.split.criterion import (
    GAIN_COUNT,
    SplitCriterion,
    is_better_split,
)
from quickwood.backends.cpu.learner.split.on_demand import OnDemandHistograms
from quickwood.backends.cpu.learner.split.randomization import (
    choose_random_cut,
)
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.spans import Float32Span, Int32Span, RecordSpan, UInt8Span, allocate_aligned
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.tree.buffer import CATEGORY_SET_BYTES

GAIN_STRIDE = GAIN_COUNT + 32  # per thread, with room for the results of `choose_random_cut`

# The feature positions that one call of `find_split` searches, all in one block, and their sums in
# that block's histogram.
_FEATURE_RANGE_DTYPE = create_record_dtype(
    block_index="i8", start="i8", stop="i8", histogram_start="i8", histogram_stop="i8"
)
type _FeatureRangeSpan = Annotated[RecordSpan, _FEATURE_RANGE_DTYPE]


class SplitFinder(Struct):
    """Searches ranges of features in parallel, then reduces their results to one split per leaf.

    Parameters
    ----------
    params : TreeParams
    features, blocks : ndarray
        The tables of a row bin matrix, which give the histogram layout.
    output_count : int
        The number of histograms per leaf. Their gains are summed.
    has_class_outputs : bool
        Whether the outputs are one-hot classes, of which a leaf must have two to split.
    max_search_count : int
        The largest number of leaves, or levels, that are searched at once.
    thread_count : int
    on_demand : OnDemandHistograms, optional
        The histogram source for leaves whose slot is ON_DEMAND_SLOT.
    """

    criterion: SplitCriterion
    features: FeatureSpan
    feature_ranges: _FeatureRangeSpan  # each whole block, then the parts of each block
    block_count: int
    monotone_constraints: Int32Span
    is_categorical: UInt8Span
    output_count: int
    has_class_outputs: bool
    min_priority: int
    random_thresholds: bool
    noise_std: float  # for the current tree

    gains: Float32Span  # shape (thread_count, GAIN_STRIDE)
    candidates: SplitInfoSpan  # shape (max_search_count, len(feature_ranges))
    candidate_sets: UInt8Span  # CATEGORY_SET_BYTES per candidate
    best_splits: SplitInfoSpan  # shape (max_leaves,)
    best_sets: UInt8Span

    # These stay unset, and uncompiled, unless the parameters need them.
    on_demand: OnDemandHistograms
    categorical: CategoricalSplitter
    choose_random_cut: NativeFunction[[Float32Span, int, int, float, float, float, bool, int, int]]

    def __init__(
        self,
        params: TreeParams,
        features: np.ndarray,
        blocks: np.ndarray,
        output_count: int,
        has_class_outputs: bool,
        max_search_count: int,
        thread_count: int,
        on_demand: OnDemandHistograms | None = None,
    ) -> None:
        # The parts occupy all threads even if a step has one search, as the root and a level do.
        part_count = -(-2 * thread_count // max(len(blocks), 1))
        feature_ranges = np.array(
            _divide_blocks(features, blocks, 1) + _divide_blocks(features, blocks, part_count),
            _FEATURE_RANGE_DTYPE,
        )
        candidate_count = max_search_count * len(feature_ranges)
        super().__init__(
            criterion=SplitCriterion(params),
            features=features,
            feature_ranges=feature_ranges,
            block_count=len(blocks),
            monotone_constraints=params.monotone_constraints,
            is_categorical=params.is_categorical,
            output_count=output_count,
            has_class_outputs=has_class_outputs,
            min_priority=FALLBACK if params.colsample_bynode < 1 else SELECTED,
            random_thresholds=params.random_thresholds,
            gains=allocate_aligned(thread_count * GAIN_STRIDE, np.float32),
            candidates=np.zeros(candidate_count, SPLIT_INFO_DTYPE),
            best_splits=np.zeros(params.max_leaves, SPLIT_INFO_DTYPE),
        )
        self.has_categorical_features = bool(np.count_nonzero(params.is_categorical))
        if on_demand is not None:
            self.on_demand = on_demand
        if self.has_categorical_features:
            self.categorical = CategoricalSplitter(params, self.criterion, thread_count)
            self.candidate_sets = np.zeros(candidate_count * CATEGORY_SET_BYTES, np.uint8)
            self.best_sets = np.zeros(params.max_leaves * CATEGORY_SET_BYTES, np.uint8)
        if params.random_strength or params.random_thresholds:
            self.choose_random_cut = choose_random_cut


def _divide_blocks(
    features: np.ndarray, blocks: np.ndarray, max_part_count: int
) -> list[tuple[int, ...]]:
    """Return up to `max_part_count` non-empty `_FEATURE_RANGE_DTYPE` records for each block."""
    offsets, widths = features["histogram_offset"], features["padded_bin_count"]
    ranges: list[tuple[int, ...]] = []
    bounds = zip(blocks["first_feature"].tolist(), blocks["end_feature"].tolist(), strict=True)
    for block_index, (first, end) in enumerate(bounds):
        part_count = min(max_part_count, end - first)
        edges = [first + part * (end - first) // part_count for part in range(part_count + 1)]
        for start, stop in pairwise(edges):
            histogram_stop = offsets[stop - 1] + HISTOGRAM_PLANES * widths[stop - 1]
            ranges.append((block_index, start, stop, offsets[start], histogram_stop))
    return ranges


@inline_function
def select_best_split(finder: SplitFinder, leaf: LeafInfo, leaf_index: int) -> bool:
    """Copy the best of a leaf's candidates to `best_splits`. Returns whether it has a split."""
    candidates = finder.candidates
    best_index = leaf.search_index * len(finder.feature_ranges)
    candidate_count = 1 if leaf.slot == ON_DEMAND_SLOT else finder.block_count
    if leaf.is_search_divided:
        best_index += finder.block_count
        candidate_count = len(finder.feature_ranges) - finder.block_count
    for index in range(best_index + 1, best_index + candidate_count):
        candidate = candidates[index]
        if candidate.priority and is_better_split(
            candidate.priority, candidate.score, candidate.feature, candidates[best_index]
        ):
            best_index = index
    best = candidates[best_index]
    finder.best_splits[leaf_index] = best
    if best.priority and best.last_left_bin < 0:
        source = finder.candidate_sets[best_index * CATEGORY_SET_BYTES :]
        copy_category_set(source, finder.best_sets[leaf_index * CATEGORY_SET_BYTES :])
    return best.priority > 0
