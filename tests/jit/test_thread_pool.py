"""The thread pool with many short parallel calls, and its life cycle."""

import threading

import numpy as np
import pytest

from quickwood.jit.compiler import NativeFunction
from quickwood.jit.intrinsics import atomic_add
from quickwood.jit.spans import Int64Span
from quickwood.jit.structs import Struct
from quickwood.jit.thread_pool import ThreadPool


class CallCounter(Struct):
    call_counts: Int64Span


@NativeFunction
def count_call(job: CallCounter, task_index: int, thread_index: int) -> None:
    atomic_add(job.call_counts, task_index, 1)


@pytest.mark.parametrize("thread_count", [2, 5, 20])
def test_every_task_runs_once_for_any_task_count(thread_count):
    task_counts = np.random.default_rng(0).integers(3 * thread_count, size=500)
    jobs = [CallCounter(call_counts=np.zeros(count, np.int64)) for count in task_counts]
    with ThreadPool(thread_count) as pool:
        for job in jobs:
            pool.run_parallel(count_call, job, len(job.call_counts))
            assert (job.call_counts == 1).all()


def test_no_thread_outlives_a_pool_that_closes_while_workers_start():
    initial_threads = set(threading.enumerate())
    for _ in range(20):
        with ThreadPool(16):
            pass
        assert set(threading.enumerate()) <= initial_threads
