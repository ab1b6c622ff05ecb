"""The CUDA implementation of `Backend`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from quickwood.backends.base import Predictor, TrainingSession
from quickwood.backends.cuda import gpu
from quickwood.backends.cuda.bin_matrix import ColumnLayout
from quickwood.backends.cuda.limits import validate_fit
from quickwood.backends.cuda.predictor import CudaPredictor
from quickwood.backends.cuda.session import CudaSession
from quickwood.binning.thresholds import BinThresholds
from quickwood.core.execution import ExecutionContext
from quickwood.tree.ensemble import TreeEnsemble


class CudaBackend:
    """Trains and predicts on the current CUDA device. Raises InputError if there is none."""

    def __init__(self) -> None:
        gpu.import_cupy()

    @contextmanager
    def open_session(
        self,
        context: ExecutionContext,
        thresholds: BinThresholds,
        shape: tuple[int, int],
        values_per_leaf: int,
    ) -> Iterator[TrainingSession]:
        """Acquire a stream for the duration of one fit on a matrix of `shape`."""
        layout = ColumnLayout(thresholds)
        with gpu.open_gpu() as device:
            validate_fit(device, context, layout, shape[0], values_per_leaf)
            yield CudaSession(device, context, layout, values_per_leaf)

    def create_predictor(
        self, ensemble: TreeEnsemble, base_score: np.ndarray, feature_count: int
    ) -> Predictor:
        """Return a predictor for matrices with `feature_count` columns."""
        return CudaPredictor(gpu.open_gpu, ensemble, base_score)
