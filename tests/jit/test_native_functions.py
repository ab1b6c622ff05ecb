import numpy as np
import pytest
from numba.core.errors import TypingError

from quickwood.jit.compiler import NativeFunction
from quickwood.jit.intrinsics import atomic_add, call_native, read_cycle_counter, scatter_add_bytes
from quickwood.jit.spans import Int64Span, UInt8Span
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool, run_parallel


class CounterJob(Struct):
    counts: Int64Span
    codes: UInt8Span
    total: float
    pool: ThreadPool
    task: "NativeFunction[[CounterJob, int, int]]"
    callback: "NativeFunction[[CounterJob, int, float]]"


class DerivedCounterJob(CounterJob):
    weight: float


@NativeFunction
def increment_count(job: CounterJob, task_index: int, thread_index: int) -> None:
    atomic_add(job.counts, task_index, 1)


@NativeFunction
def add_product(job: CounterJob, count: int, weight: float) -> None:
    job.total += count * weight


@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_thread_pool_runs_each_task_once(thread_count):
    job = CounterJob(counts=np.zeros(40, np.int64))
    with ThreadPool(thread_count) as pool:
        for _ in range(50):
            for task_count in range(41):
                pool.run_parallel(increment_count, job, task_count)
    np.testing.assert_array_equal(job.counts, 50 * np.arange(40, 0, -1))


def test_struct_rejects_array_of_wrong_dtype():
    with pytest.raises(TypeError, match=r"counts must be .* int64, got dtype float64"):
        CounterJob(counts=np.zeros(3))


def test_struct_rejects_function_with_wrong_signature():
    with pytest.raises(TypeError, match=r"callback must be a function\(.*float64\), got"):
        CounterJob(callback=increment_count)


def test_checked_call_casts_scalars_and_accepts_struct_subclass():
    @NativeFunction
    def call_functions(job: DerivedCounterJob) -> None:
        if job.callback != 0:
            call_native(job.callback, job, np.int32(-3), np.float32(job.weight))
            call_native(job.callback, job, True, 10)
        run_parallel(job.pool, job.task, job, 2)

    counts = np.zeros(3, np.int64)
    job = DerivedCounterJob(counts=counts, weight=0.5, pool=ThreadPool(1), task=increment_count)
    call_functions.call(job.address)
    assert job.total == 0
    job.callback = add_product
    call_functions.call(job.address)
    assert job.total == 8.5
    assert counts.tolist() == [2, 2, 0]


def omit_argument(job: CounterJob) -> None:
    call_native(job.callback, job, 1)


def pass_float_as_integer(job: CounterJob) -> None:
    call_native(job.callback, job, 1.5, 1.0)


def pass_wrong_struct(job: CounterJob) -> None:
    call_native(job.callback, job.pool, 1, 1.0)


def dispatch_wrong_job(job: CounterJob) -> None:
    run_parallel(job.pool, job.task, job.pool, 1)


@pytest.mark.parametrize(
    "function", [omit_argument, pass_float_as_integer, pass_wrong_struct, dispatch_wrong_job]
)
def test_checked_call_with_wrong_arguments_fails_to_compile(function):
    with pytest.raises(TypingError, match="cannot call function"):
        _ = NativeFunction(function).address


def test_scatter_add_bytes_adds_value_at_each_code():
    @NativeFunction
    def add_codes(job: CounterJob) -> None:
        scatter_add_bytes(job.counts, job.codes, 7, 6, 256)

    codes = np.array([3, 255, 0, 128, 1, 9], np.uint8)
    job = CounterJob(counts=np.zeros(6 * 256, np.int64), codes=codes)
    add_codes.call(job.address)
    np.testing.assert_array_equal(job.counts.reshape(6, 256), 7 * np.eye(256)[codes])


def test_cycle_counter_increases():
    @NativeFunction
    def record_cycles(job: CounterJob, index: int) -> None:
        job.counts[index] = read_cycle_counter()

    job = CounterJob(counts=np.zeros(1000, np.int64))
    for index in range(1000):
        record_cycles.call(job.address, index)
    assert job.counts[-1] > job.counts[0]
