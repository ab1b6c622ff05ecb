"""The CUDA implementation of `GradientComputer`."""

import hashlib
from functools import cached_property

import numpy as np

from quickwood.backends.cuda.device import Device, Launch, get_grid_size
from quickwood.backends.cuda.gradients.buffer import (
    STATISTIC_COUNT,
    GradientBuffer,
    sum_block_statistics,
    sum_statistics,
)
from quickwood.backends.cuda.gradients.pointwise import (
    compute_softmax_gradients,
    get_pointwise_kernel,
)
from quickwood.backends.cuda.gradients.ranking import bind_lambdarank, bind_listwise
from quickwood.backends.cuda.gradients.sampling import SAMPLING_KERNELS
from quickwood.backends.cuda.language import DeviceArray
from quickwood.backends.cuda.score_updater import CudaScoreUpdater
from quickwood.backends.params import SamplingParams
from quickwood.backends.row_shard import BLOCK_SIZE
from quickwood.objectives import Labels, Objective, PointwiseObjective
from quickwood.objectives.log_loss import SoftmaxObjective
from quickwood.objectives.ranking import LambdaRankObjective, ListwiseObjective

_DIGEST_BYTES = 16


def upload_target(device: Device, labels: Labels, objective: Objective) -> DeviceArray:
    """Return the target on the device, as float32 if that is known to be exact."""
    target = device.xp.asarray(labels.target)
    is_class_index = objective.params.classes > 0 and target.dtype.kind != "f"
    fits_float32 = is_class_index or np.can_cast(target.dtype, np.float32)
    return target.astype(np.float32 if fits_float32 else np.float64, copy=False)


class CudaGradientComputer:
    """Fills a `GradientBuffer` from the margins of `scores`.

    Kernels are bound on first use, after a tree learner has completed `buffer` and `scores`.
    """

    def __init__(
        self,
        objective: Objective,
        labels: Labels,
        scores: CudaScoreUpdater,
        sampling: SamplingParams | None,
    ) -> None:
        self.objective = objective
        self.labels = labels
        self.scores = scores
        self.sampling = sampling
        self._device = scores.device
        xp, shape = scores.device.xp, (objective.output_count, len(labels))
        self.target = upload_target(scores.device, labels, objective)
        self.buffer = GradientBuffer(
            gradients=xp.empty(shape, np.float32),
            hessians=xp.empty(shape, np.float32),
            weights=xp.asarray(() if labels.weight is None else labels.weight, np.float32),
            multipliers=xp.ones(len(labels) if sampling else 0, np.float32),
            totals=xp.zeros((objective.output_count, STATISTIC_COUNT), np.float64),
            newton_splits=True,
        )

    @cached_property
    def _gradient_launches(self) -> list[Launch]:
        device, objective, margins = self._device, self.objective, self.scores.margins
        arguments, grid = (self.buffer, margins, self.target), self.scores.grid_size
        if isinstance(objective, PointwiseObjective):
            kernel = get_pointwise_kernel(objective.compute_derivatives)
            parameters = device.xp.asarray(objective.parameters, np.float64)
            grid_shape = grid, objective.output_count
            return [device.bind_kernel(kernel, *arguments, parameters, grid=grid_shape)]
        if isinstance(objective, SoftmaxObjective):
            kernel = compute_softmax_gradients
            return [device.bind_kernel(kernel, *arguments, objective.damping, grid=grid)]
        if isinstance(objective, LambdaRankObjective):
            return bind_lambdarank(device, self.labels, margins[0], self.buffer)
        if isinstance(objective, ListwiseObjective):
            return bind_listwise(device, self.labels, margins[0], self.buffer)
        return [self._upload_host_gradients]

    @cached_property
    def _sample_rows(self) -> Launch:
        assert self.sampling is not None
        method, grid = self.sampling.method, self.scores.grid_size
        arguments: list[object] = [0, float(self.sampling.rate), self.buffer]
        if method in ("goss", "mvs"):
            grid = get_grid_size(self._device, len(self.labels), BLOCK_SIZE)
        if method == "mvs":
            arguments += self.scores.trees.active, float(self.sampling.learning_rate)
        return self._device.bind_kernel(SAMPLING_KERNELS[method], *arguments, grid=grid)

    @cached_property
    def _statistics_launches(self) -> list[Launch]:
        device, totals = self._device, self.buffer.totals
        grid = self.scores.grid_size, len(totals)
        block_sums = device.xp.zeros((*totals.shape, grid[0]), np.float64)
        return [
            device.bind_kernel(sum_block_statistics, self.buffer, block_sums, grid=grid),
            device.bind_kernel(sum_statistics, block_sums, totals, grid=(1, *totals.shape)),
        ]

    def _upload_host_gradients(self) -> None:
        """Fill the buffer for an objective that is a Python function. Synchronizes."""
        buffer = self.buffer
        derivatives = self.objective.compute_gradients(self.labels, self.scores.to_host())
        for target, values in zip((buffer.gradients, buffer.hessians), derivatives, strict=True):
            target[:] = self._device.xp.asarray(values, np.float32).T
            if len(buffer.weights):
                target *= buffer.weights

    def compute_gradients(self, sample_seed: int | None = None) -> None:
        """Update the gradients from the current margins. With `sample_seed`, resample the rows."""
        for launch in self._gradient_launches:
            launch()
        if self.sampling and sample_seed is not None:
            if tree_count := len(self.scores.trees):
                self.scores.trees.activate_tree(tree_count - 1)  # MVS reads its leaf values
            self._sample_rows(sample_seed)
        for launch in self._statistics_launches:
            launch()

    def set_weights(self, weight: np.ndarray) -> None:
        """Replace the sample weights."""
        self.buffer.weights[:] = self._device.xp.asarray(weight, np.float32)

    def compute_digest(self) -> bytes:
        """Return a hash of the gradients and hessians. Synchronizes."""
        digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        for array in (self.buffer.gradients, self.buffer.hessians):
            digest.update(self._device.to_host(array).data)
        return digest.digest()
