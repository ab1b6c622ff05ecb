import numpy as np

from quickwood.jit.compiler import NativeFunction
from quickwood.jit.cross_lane import prefix_sum
from quickwood.jit.random import draw_uniform
from quickwood.jit.spans import Float32Span, Int64Span
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool
from quickwood.jit.vector_math import exp
from quickwood.jit.vectors import LANE_COUNT, load, store


class VectorJob(Struct):
    inputs: Float32Span
    exponentials: Float32Span
    samples: Float32Span
    counts: Int64Span


@NativeFunction
def apply_vector_functions(job: VectorJob, task_index: int, thread_index: int) -> None:
    start = task_index * LANE_COUNT
    store(job.exponentials, start, exp(load(job.inputs, start, LANE_COUNT)))
    store(job.samples, start, draw_uniform(7, start))
    store(job.counts[start:], 0, prefix_sum(load(job.counts, start, LANE_COUNT)))


def test_vector_functions_match_numpy():
    inputs = np.linspace(-70, 70, 1 << 16, dtype=np.float32)
    counts = np.arange(len(inputs))
    outputs = {name: np.empty_like(inputs) for name in ("exponentials", "samples")}
    job = VectorJob(inputs=inputs, counts=counts.copy(), **outputs)
    with ThreadPool(2) as pool:
        pool.run_parallel(apply_vector_functions, job, len(inputs) // LANE_COUNT)
    np.testing.assert_allclose(job.exponentials, np.exp(inputs), rtol=1e-5)
    np.testing.assert_array_equal(job.counts, counts.reshape(-1, LANE_COUNT).cumsum(axis=1).ravel())
    assert np.abs(np.sort(job.samples) - np.linspace(0, 1, len(inputs))).max() < 0.01
    assert abs(np.corrcoef(job.samples[1:], job.samples[:-1])[0, 1]) < 0.02
