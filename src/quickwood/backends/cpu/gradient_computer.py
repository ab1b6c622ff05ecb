"""The CPU implementation of `GradientComputer`."""

import hashlib
from collections.abc import Callable

import numpy as np

from quickwood.backends.cpu.gradient_buffer import GradientBuffer, compute_block_stats
from quickwood.backends.cpu.gradient_kernels import (
    GradientKernel,
    GradientKernelArgs,
    compute_softmax_gradients,
    get_pointwise_kernel,
)
from quickwood.backends.cpu.lambdarank import LambdaRankKernel
from quickwood.backends.cpu.listwise import ListwiseKernel
from quickwood.backends.cpu.sampling import SAMPLING_KERNELS, SamplingKernelArgs
from quickwood.backends.cpu.score_updater import CpuScoreUpdater, to_row_major
from quickwood.backends.group_exchange import GroupExchange
from quickwood.backends.params import SamplingParams
from quickwood.backends.row_shard import BLOCK_SIZE, RowShard
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.intrinsics import call_native
from quickwood.jit.spans import allocate_aligned
from quickwood.jit.structs import Struct
from quickwood.objectives import Labels, Objective, PointwiseObjective
from quickwood.objectives.log_loss import SoftmaxObjective
from quickwood.objectives.multi_target import MultiTargetObjective
from quickwood.objectives.ranking import LambdaRankObjective, ListwiseObjective

_DIGEST_BYTES = 16

# Takes the margins of all rows, and writes unweighted gradients and hessians of the same shape.
type _GradientWriter = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class GradientPipeline(Struct):
    """The kernels that run on a block of rows before a tree, while the block is in cache."""

    buffer: GradientBuffer
    gradient_kernel: GradientKernel  # unset without a block kernel
    gradient_args: GradientKernelArgs
    should_sample: bool
    sampling_kernel: NativeFunction[[SamplingKernelArgs, int, int]]
    sampling_args: SamplingKernelArgs
    stats_kernel: NativeFunction[[GradientBuffer, int, int]]
    process_block: "NativeFunction[[GradientPipeline, int, int]]"  # used by `draw_sample`


@NativeFunction
def _process_block(pipeline: GradientPipeline, block: int, thread: int) -> None:
    if pipeline.gradient_kernel != 0:
        call_native(pipeline.gradient_kernel, pipeline.gradient_args, block, thread)
    if pipeline.should_sample:
        call_native(pipeline.sampling_kernel, pipeline.sampling_args, block, thread)
    call_native(pipeline.stats_kernel, pipeline.buffer, block, thread)


@NativeFunction
def draw_sample(pipeline: GradientPipeline, seed: int) -> None:
    """Run a pipeline from `create_thread_sampler` over all rows, on the calling thread."""
    pipeline.sampling_args.seed = seed
    for block in range((pipeline.buffer.row_count + BLOCK_SIZE - 1) // BLOCK_SIZE):
        call_native(pipeline.process_block, pipeline, block, 0)


class CpuGradientComputer:
    """Fills a `GradientBuffer` with gradients, hessians, sample multipliers and block statistics.

    Objectives with independent rows use a block kernel that is fused with sampling. For all
    others, the gradients of all rows are written first.
    """

    def __init__(
        self,
        objective: Objective,
        labels: Labels,
        scores: CpuScoreUpdater,
        shard: RowShard,
        sampling: SamplingParams | None,
        group_exchange: GroupExchange | None,
    ) -> None:
        self.objective = objective
        self.labels = labels
        self.scores = scores
        self.shard = shard
        self.sampling = sampling
        self._group_exchange = group_exchange
        self.buffer = GradientBuffer(
            len(labels), objective.gradient_count, shard.first_row, shard.total_row_count
        )
        self._pipeline = GradientPipeline(buffer=self.buffer, stats_kernel=compute_block_stats)

        self.weight: np.ndarray | None = None  # a float32 view without padding
        self._padded_weight = np.empty(0, np.float32)
        if labels.weight is not None:
            self._padded_weight = self._pad_rows(labels.weight, np.float32)
            self.weight = self._padded_weight[: len(labels)]

        self.step_scales: np.ndarray | None = None  # as in `MultiTargetObjective`
        self._write_gradients: _GradientWriter | None = None
        if isinstance(objective, PointwiseObjective):
            kernel = get_pointwise_kernel(objective.compute_derivatives)
            self._set_block_kernel(kernel, objective.parameters)
        elif isinstance(objective, SoftmaxObjective):
            self._set_block_kernel(compute_softmax_gradients, np.array([objective.damping]))
        else:
            self._write_gradients = self._create_gradient_writer()

        if sampling:
            self.buffer.multipliers = self._pad_rows(1, np.float32)
            self._pipeline.sampling_kernel = SAMPLING_KERNELS[sampling.method]
            self._pipeline.sampling_args = SamplingKernelArgs(
                buffer=self.buffer, rate=sampling.rate
            )

    def _pad_rows(self, values: np.ndarray | float, dtype: type[np.generic]) -> np.ndarray:
        """Return each column of `values` zero-padded to the stride, in one aligned array."""
        columns, stride = np.atleast_2d(np.transpose(values)), self.buffer.stride
        padded = allocate_aligned(len(columns) * stride, dtype)
        padded.reshape(-1, stride)[:, : self.buffer.row_count] = columns
        return padded

    def _set_block_kernel(self, kernel: GradientKernel, parameters: np.ndarray) -> None:
        target: np.ndarray | float = self.labels.target
        if self.objective.gradient_count < self.objective.output_count:
            # The stored gradient is that of the row's own class. The kernel computes it as
            # output 0 of a row of class 0, and `class_labels` says which output it belongs to.
            self.buffer.class_labels = self._pad_rows(target, np.int32)
            target = 0
        scales = np.ones((2, self.buffer.output_count), np.float32)
        if isinstance(self.objective, MultiTargetObjective):
            scales[:] = self.objective.gradient_scales, self.objective.hessian_scales
            self.step_scales = self.objective.step_scales
        self._pipeline.gradient_kernel = kernel
        self._pipeline.gradient_args = GradientKernelArgs(
            buffer=self.buffer,
            margins=self.scores.margins,
            target=self._pad_rows(target, np.float64),
            target_stride=self.buffer.stride if self.labels.target_count > 1 else 0,
            weight=self._padded_weight,
            parameters=np.ascontiguousarray(parameters, np.float64),
            gradient_scales=scales[0],
            hessian_scales=scales[1],
        )

    def _create_gradient_writer(self) -> _GradientWriter:
        objective = self.objective
        labels = self._group_exchange.labels if self._group_exchange else self.labels
        if isinstance(objective, LambdaRankObjective):
            return LambdaRankKernel(labels, self.scores.pool).write_gradients
        if isinstance(objective, ListwiseObjective):
            return ListwiseKernel(labels, self.scores.pool).write_gradients

        def write_host_gradients(
            margins: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
        ) -> None:
            gradients[:], hessians[:] = objective.compute_gradients(labels, margins)

        return write_host_gradients

    def use_weights_as_split_hessians(self) -> None:
        """Make the split search first-order, for `newton_splits=False`."""
        has_weights = self.weight is not None
        weights = self._padded_weight if has_weights else self._pad_rows(1, np.float32)
        self.buffer.split_hessians = weights
        self.buffer.split_stride = 0

    def create_thread_sampler(self) -> GradientPipeline:
        """Return a pipeline for `draw_sample` that shares the gradients but has its own sample."""
        assert self.sampling is not None
        buffer = self.buffer.copy_for_sampling()
        return GradientPipeline(
            buffer=buffer,
            should_sample=True,
            sampling_kernel=self._pipeline.sampling_kernel,
            sampling_args=SamplingKernelArgs(buffer=buffer, rate=self.sampling.rate),
            stats_kernel=compute_block_stats,
            process_block=_process_block,
        )

    def compute_gradients(self, sample_seed: int | None = None) -> None:
        """Update the gradients from the current margins. With `sample_seed`, resample the rows."""
        if self._write_gradients:
            self._compute_coupled_gradients(self._write_gradients)
        self._pipeline.should_sample = False
        if self.sampling and sample_seed is not None:
            self._enable_sampling(self.sampling, sample_seed)
        self.process_blocks(_process_block, self._pipeline, self.buffer)

    def process_blocks(self, kernel: NativeFunction, args: Struct, buffer: GradientBuffer) -> None:
        """Run `kernel`, which fills `buffer`, on every block, and share the block statistics."""
        allreduce_sum = self.shard.allreduce_sum
        if allreduce_sum is None:
            self.scores.pool.run_parallel(kernel, args, buffer.block_count)
            return
        # Each worker writes only the statistics of its own blocks, so the sum concatenates them.
        block_stats = buffer.block_stats.view(np.float64)
        block_stats[:] = 0
        self.scores.pool.run_parallel(kernel, args, buffer.block_count)
        block_stats[:] = allreduce_sum(block_stats, self.scores.trees.tree_count)

    def _compute_coupled_gradients(self, write_gradients: _GradientWriter) -> None:
        """Fill the buffer for an objective that has no block kernel."""
        buffer, margins = self.buffer, self.scores.to_host()
        gradients = buffer.gradients.reshape(-1, buffer.stride)[:, : buffer.row_count]
        hessians = buffer.hessians.reshape(-1, buffer.stride)[:, : buffer.row_count]
        if self._group_exchange:
            margins = self._group_exchange.extend_margins(margins)
            derivatives = np.empty((2, *margins.shape), np.float32)
            write_gradients(margins, derivatives[0], derivatives[1])
            to_row_major(gradients)[:] = derivatives[0, self._group_exchange.local_rows]
            to_row_major(hessians)[:] = derivatives[1, self._group_exchange.local_rows]
        else:
            write_gradients(margins, to_row_major(gradients), to_row_major(hessians))
        if self.weight is not None:
            gradients *= self.weight
            hessians *= self.weight

    def _enable_sampling(self, sampling: SamplingParams, seed: int) -> None:
        self._pipeline.should_sample = True
        args, trees = self._pipeline.sampling_args, self.scores.trees
        args.seed = seed
        if sampling.method == "mvs" and trees.tree_count:
            last_values = trees.get_leaf_values(trees.tree_count - 1)
            if self.step_scales is not None:
                last_values = last_values / self.step_scales[-last_values.shape[1] :]
            args.mean_leaf_magnitude = np.abs(last_values).mean() / sampling.learning_rate

    def set_weights(self, weight: np.ndarray) -> None:
        """Replace the sample weights."""
        assert self.weight is not None
        self.weight[:] = weight

    def compute_digest(self) -> bytes:
        """Return a hash of the block statistics, which cover the rows of all workers."""
        block_stats = self.buffer.block_stats.tobytes()
        return hashlib.blake2b(block_stats, digest_size=_DIGEST_BYTES).digest()
