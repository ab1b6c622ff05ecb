"""A count sketch of many outputs' gradients, on which the splits of a shared tree are searched.

Each tree deals the outputs into a few buckets, with random signs. The square of a bucket's gradient
sum is an unbiased estimate of the sum of its outputs' squares, and so of their split gain. The
search then costs the same for any number of outputs. Leaf values use the original gradients.
See Iosipoi and Vakhrushev (2022), "SketchBoost", for the same idea with dense projections.
"""

import numpy as np

from quickwood.backends.cpu.gradient_buffer import (
    GradientBuffer,
    compute_block_stats,
    get_block_range,
)
from quickwood.backends.cpu.gradient_computer import CpuGradientComputer
from quickwood.backends.params import TreeParams
from quickwood.jit.compiler import CompactFunction, NativeFunction
from quickwood.jit.intrinsics import call_native
from quickwood.jit.random import hash_index
from quickwood.jit.spans import Float32Span, Int64Span
from quickwood.jit.structs import Struct
from quickwood.jit.vectors import LANE_COUNT, broadcast, load, store

_MIN_HESSIAN_RATIO = 1e-4  # of an output to the mean of all


class GradientSketch(Struct):
    """Fills `buffer`, which has `params.sketch_size` outputs, from the buffer of `gradients`."""

    source: GradientBuffer
    buffer: GradientBuffer
    outputs: Int64Span  # entry i belongs to bucket i modulo the number of buckets
    gradient_factors: Float32Span  # of each entry of `outputs`
    stats_kernel: NativeFunction[[GradientBuffer, int, int]]

    def __init__(self, gradients: CpuGradientComputer, params: TreeParams) -> None:
        source = gradients.buffer
        buffer = GradientBuffer(
            source.row_count, params.sketch_size, source.first_row, source.total_row_count
        )
        if gradients.sampling:
            buffer.multipliers = source.multipliers
        if not source.split_stride:
            buffer.split_hessians, buffer.split_stride = source.split_hessians, 0
        super().__init__(
            source=source,
            buffer=buffer,
            outputs=np.arange(source.output_count),
            gradient_factors=np.ones(source.output_count, np.float32),
            stats_kernel=compute_block_stats,
        )
        self._gradients = gradients
        self._indices = np.arange(source.output_count)
        self._params = params

    def update_buffer(self, seed: int) -> None:
        """Sketch the current gradients, with the buckets and signs of `seed`."""
        hashes = hash_index(seed, self._indices)
        self.outputs[:] = hashes.argsort(kind="stable")
        # A gain is divided by its own output's hessian, which is far lower for a rare label.
        block_hessians = self.source.block_stats["hessian_sum"].reshape(-1, len(hashes))
        leaf_hessians = block_hessians.sum(axis=0) / self._params.max_leaves + self._params.l2
        ratios = np.maximum(leaf_hessians / (leaf_hessians.mean() or 1), _MIN_HESSIAN_RATIO)
        self.gradient_factors[:] = ((1 - 2 * (hashes & 1)) / np.sqrt(ratios))[self.outputs]
        self._gradients.process_blocks(_sketch_block, self, self.buffer)


@CompactFunction
def _sketch_block(sketch: GradientSketch, block: int, thread: int) -> None:
    """Write each bucket's signed sum of gradients and its mean hessian, for one block of rows."""
    source, buffer = sketch.source, sketch.buffer
    start, stop = get_block_range(buffer.row_count, block)
    zeros = broadcast(0, np.float32, LANE_COUNT)
    for bucket in range(buffer.output_count):
        gradients = buffer.gradients[bucket * buffer.stride :]
        hessians = buffer.hessians[bucket * buffer.stride :]
        for row in range(start, stop, LANE_COUNT):
            store(gradients, row, zeros)
            store(hessians, row, zeros)
        bucket_size = (source.output_count - bucket - 1) // buffer.output_count + 1
        hessian_factor = np.float32(1 / bucket_size)
        for entry in range(bucket, source.output_count, buffer.output_count):
            offset, factor = sketch.outputs[entry] * source.stride, sketch.gradient_factors[entry]
            for row in range(start, stop, LANE_COUNT):
                gradient = load(source.gradients, offset + row, LANE_COUNT) * factor
                hessian = load(source.hessians, offset + row, LANE_COUNT) * hessian_factor
                store(gradients, row, load(gradients, row, LANE_COUNT) + gradient)
                store(hessians, row, load(hessians, row, LANE_COUNT) + hessian)
    call_native(sketch.stats_kernel, buffer, block, thread)
