"""Reductions over the threads of a block, in a fixed order.

Every thread of the block must make the call, which is also a barrier. `scratch` is shared memory
with one element per thread, and its dtype is that of the result.
"""

from typing import Any

from quickwood.backends.cuda.language import DeviceArray, cuda


def compute_block_sum(value: Any, scratch: DeviceArray) -> Any:
    """Return the sum of every thread's `value`."""
    return _reduce_block(value, scratch, False)


def compute_block_max(value: Any, scratch: DeviceArray) -> Any:
    """Return the maximum of every thread's `value`."""
    return _reduce_block(value, scratch, True)


def _reduce_block(value: Any, scratch: DeviceArray, is_maximum: bool) -> Any:
    thread = cuda.threadIdx.x
    scratch[thread] = value
    cuda.syncthreads()
    width = cuda.blockDim.x >> 1
    while width > 0:
        if thread < width:
            first, second = scratch[thread], scratch[thread + width]
            scratch[thread] = max(first, second) if is_maximum else first + second
        cuda.syncthreads()
        width >>= 1
    result = scratch[0]
    cuda.syncthreads()
    return result


def compute_block_offset(value: int, scratch: DeviceArray) -> int:
    """Return the sum of the `value` of all lower threads: an exclusive prefix sum."""
    thread = cuda.threadIdx.x
    total = value
    distance = 1
    while distance < cuda.blockDim.x:
        scratch[thread] = total
        cuda.syncthreads()
        if thread >= distance:
            total += int(scratch[thread - distance])
        cuda.syncthreads()
        distance <<= 1
    return total - value
