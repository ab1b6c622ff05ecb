"""The CPU implementation of `Backend`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from quickwood.backends.base import Predictor, TrainingSession
from quickwood.backends.cpu.predictors.predictor import CpuPredictor
from quickwood.backends.cpu.session import CpuSession
from quickwood.binning.thresholds import BinThresholds
from quickwood.core.execution import ExecutionContext
from quickwood.jit.thread_pool import ThreadPool
from quickwood.tree.ensemble import TreeEnsemble

_MIN_VALUES_PER_THREAD = 20_000  # with less work, an additional thread slows a fit down


class CpuBackend:
    """Trains and predicts with Numba-compiled SIMD kernels."""

    @contextmanager
    def open_session(
        self,
        context: ExecutionContext,
        thresholds: BinThresholds,
        shape: tuple[int, int],
        values_per_leaf: int,
    ) -> Iterator[TrainingSession]:
        """Start a thread pool, sized for a matrix of `shape`, for the duration of one fit."""
        row_count, feature_count = shape
        max_thread_count = row_count * feature_count * values_per_leaf // _MIN_VALUES_PER_THREAD
        with ThreadPool(max(1, min(context.thread_count, max_thread_count))) as pool:
            session = CpuSession(thresholds, values_per_leaf, pool, context.timer)
            yield session
            session.report_timings()

    def create_predictor(
        self, ensemble: TreeEnsemble, base_score: np.ndarray, feature_count: int
    ) -> Predictor:
        """Return a predictor for matrices with `feature_count` columns."""
        return CpuPredictor(ensemble, base_score, feature_count)
