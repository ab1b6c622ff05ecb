"""The algorithms that can score a block of rows. Each reports which requests it supports."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol, override

import numpy as np

from quickwood.backends.cpu.predictors.binned_ensemble import BinnedEnsemble
from quickwood.backends.cpu.predictors.bitvector import (
    MAX_BITVECTOR_LEAVES,
    BitvectorModel,
    BitvectorWorkspace,
    predict_block,
)
from quickwood.backends.cpu.predictors.bitvector_layout import build_bitvector_model
from quickwood.backends.cpu.predictors.block_scoring import (
    PredictionJob,
    ThreadWorkspace,
    score_row_by_row,
    score_tree_by_tree,
    score_with_bitvectors,
)
from quickwood.backends.cpu.routing import find_leaves

_SPLITS_PER_TRAVERSAL = 40  # this many bitvector splits cost as much as one root-to-leaf traversal
_MAX_TRAVERSED_ROWS = 16
_MAX_CACHED_SPLITS = 1 << 16  # with more, most steps of a traversal are cache misses


class ScoringStrategy(Protocol):
    """A scoring algorithm for one ensemble."""

    def is_compatible(self, row_count: int, needs_leaves: bool) -> bool:
        """Return whether to use it for `row_count` rows: for margins, or for leaf indices."""

    def configure_job(self, job: PredictionJob, workspaces: Sequence[ThreadWorkspace]) -> None:
        """Set `job.score_block` and everything that it needs in `job` and `workspaces`."""


def create_strategies(ensemble: BinnedEnsemble, base_score: np.ndarray) -> list[ScoringStrategy]:
    """Return the strategies in order of preference. The last one supports every request."""
    return [
        RowByRowStrategy(ensemble),
        BitvectorStrategy(ensemble, base_score),
        TreeByTreeStrategy(),
    ]


class RowByRowStrategy(ScoringStrategy):
    """Root-to-leaf traversal: the lowest latency for a few rows."""

    def __init__(self, ensemble: BinnedEnsemble) -> None:
        buffer = ensemble.buffer
        mean_split_count = len(buffer.splits) // max(buffer.tree_count, 1)
        break_even_row_count = 1 + mean_split_count // _SPLITS_PER_TRAVERSAL
        fits_cache = len(buffer.splits) <= _MAX_CACHED_SPLITS
        is_deep = mean_split_count >= MAX_BITVECTOR_LEAVES
        max_row_count = _MAX_TRAVERSED_ROWS if fits_cache or is_deep else 1
        self._max_row_count = min(max_row_count, break_even_row_count)

    @override
    def is_compatible(self, row_count: int, needs_leaves: bool) -> bool:
        return not needs_leaves and row_count <= self._max_row_count

    @override
    def configure_job(self, job: PredictionJob, workspaces: Sequence[ThreadWorkspace]) -> None:
        job.score_block = score_row_by_row


class BitvectorStrategy(ScoringStrategy):
    """The bitvector predictor: the highest throughput, within its limits on the model's size."""

    def __init__(self, ensemble: BinnedEnsemble, base_score: np.ndarray) -> None:
        self._ensemble = ensemble
        self._base_score = base_score

    @cached_property
    def _model(self) -> BitvectorModel | None:
        return build_bitvector_model(self._ensemble, self._base_score)

    @override
    def is_compatible(self, row_count: int, needs_leaves: bool) -> bool:
        return not needs_leaves and self._model is not None

    @override
    def configure_job(self, job: PredictionJob, workspaces: Sequence[ThreadWorkspace]) -> None:
        assert self._model is not None
        job.score_block = score_with_bitvectors
        job.predict_block = predict_block
        job.bitvector_model = self._model
        for workspace in workspaces:
            if "bitvector" not in vars(workspace):
                workspace.bitvector = BitvectorWorkspace(self._model)


class TreeByTreeStrategy(ScoringStrategy):
    """The routing kernel of training: supports trees of any size, and leaf indices."""

    @override
    def is_compatible(self, row_count: int, needs_leaves: bool) -> bool:
        return True

    @override
    def configure_job(self, job: PredictionJob, workspaces: Sequence[ThreadWorkspace]) -> None:
        job.score_block = score_tree_by_tree
        job.find_leaves = find_leaves
