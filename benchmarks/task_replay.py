"""Records the tasks of a fit on one core, and replays them on simulated threads.

A fit is a chain of steps, each of which waits for all tasks of the previous one. The replay keeps
the serial time between steps, and schedules each step's measured tasks as the thread pool would.
It omits memory bandwidth, cache coherence, locks and the GIL, so its speedup is an upper bound.
Durations are CPU time, so other processes on the machine barely affect them.

Recording replaces the dispatcher from outside, so the library contains no code for it.
"""

import ctypes
import heapq
from collections import deque
from contextlib import contextmanager
from time import CLOCK_THREAD_CPUTIME_ID, thread_time
from unittest.mock import patch

import numpy as np

from quickwood.core.execution import ExecutionContext
from quickwood.jit.compiler import NativeFunction, inline_function
from quickwood.jit.intrinsics import call_native
from quickwood.jit.thread_pool import ThreadPool

DISPATCH_SECONDS = 2e-6  # assumed cost of starting and joining one parallel step
TRACE_CAPACITY = 1 << 26
# The header of a trace, which starts with a `timespec`. Each step follows as its task count and
# the nanoseconds of each task.
SECONDS, NANOSECONDS, TRACE_ADDRESS, CLOCK_ADDRESS, TRACE_LENGTH, HEADER_SIZE = range(6)


def create_trace():
    trace = np.zeros(TRACE_CAPACITY, np.int64)
    trace[TRACE_ADDRESS] = trace.ctypes.data
    trace[CLOCK_ADDRESS] = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
    return trace


@inline_function
def read_cpu_nanoseconds(trace):
    call_native(trace[CLOCK_ADDRESS], CLOCK_THREAD_CPUTIME_ID, trace[TRACE_ADDRESS])
    return trace[SECONDS] * 1_000_000_000 + trace[NANOSECONDS]


@NativeFunction
def run_and_record(pool: ThreadPool, task_address: int, job_address: int, task_count: int) -> None:
    """Run the tasks in order, and append their durations to the trace in `pool.work_queue`."""
    trace = pool.work_queue
    start = HEADER_SIZE + trace[TRACE_LENGTH]
    if task_count < 2 or start + task_count >= len(trace):  # counts as serial time
        for task_index in range(task_count):
            call_native(task_address, job_address, task_index, 0)
        return
    start_time = read_cpu_nanoseconds(trace)
    for task_index in range(task_count):
        call_native(task_address, job_address, task_index, 0)
        end_time = read_cpu_nanoseconds(trace)
        trace[start + 1 + task_index], start_time = end_time - start_time, end_time
    trace[start] = task_count
    trace[TRACE_LENGTH] += task_count + 1


@contextmanager
def record_steps():
    """Run parallel work serially. Yield a list that gets `(thread_count, durations)` per step."""
    steps, pools = [], []

    def open_pool(pool):
        if pool.thread_count > 1:
            pool.work_queue = create_trace()
            pool.dispatch_tasks = run_and_record
            pools.append(pool)
        return pool

    def run_parallel(pool, task, job, task_count):
        pool.dispatch_tasks.call(pool.address, task.address, job.address, task_count)

    def map_threads(context, function, items):
        results, times = [], [thread_time()]
        for item in items:
            results.append(function(item))
            times.append(thread_time())
        steps.append((context.thread_count, np.diff(times)))
        return results

    _ = run_and_record.address  # compiled before the caller starts its timer
    with (
        patch.multiple(
            ThreadPool,
            __enter__=open_pool,
            __exit__=lambda *_: None,
            wake_workers=lambda _: None,
            run_parallel=run_parallel,
        ),
        patch.object(ExecutionContext, "map_threads", map_threads),
    ):
        yield steps
    for pool in pools:
        trace, start = pool.work_queue, HEADER_SIZE
        while start < HEADER_SIZE + trace[TRACE_LENGTH]:
            end = start + 1 + trace[start]
            steps.append((pool.thread_count, trace[start + 1 : end] / 1e9))
            start = end


def simulate_step(thread_count, durations):
    """Return the seconds until work-stealing threads finish tasks of the given `durations`."""
    thread_count = min(thread_count, len(durations))
    if thread_count <= 1:
        return durations.sum()
    queues = [deque(part.tolist()) for part in np.array_split(durations, thread_count)]
    threads = [(0.0, index) for index in range(thread_count)]  # (busy until, current queue)
    for _ in durations:
        seconds, index = threads[0]
        while not queues[index]:
            index = (index + 1) % thread_count
        heapq.heapreplace(threads, (seconds + queues[index].popleft(), index))
    return max(threads)[0] + DISPATCH_SECONDS


def simulate_job(job):
    """Call `job` on one core. Return its serial seconds and its simulated steps' seconds."""
    with record_steps() as steps:
        start_time = thread_time()
        job()
        total_seconds = thread_time() - start_time
    serial_seconds = total_seconds - sum(durations.sum() for _, durations in steps)
    return serial_seconds, sum(simulate_step(*step) for step in steps)
