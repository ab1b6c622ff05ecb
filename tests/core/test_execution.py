import pickle

import numpy as np
import pytest

from quickwood import InputError
from quickwood.collective import LOCAL_COMMUNICATOR, Communicator
from quickwood.core.execution import ExecutionContext, count_usable_cores
from quickwood.core.timing import StageTimer


def test_from_n_jobs_follows_scikit_learn_convention():
    core_count = count_usable_cores()
    expected = {None: core_count, -1: core_count, -core_count - 5: 1, np.int64(3): 3}
    for n_jobs, thread_count in expected.items():
        assert ExecutionContext.from_n_jobs(n_jobs).thread_count == thread_count


@pytest.mark.parametrize("n_jobs", [0, 1.0, "2", [1]])
def test_from_n_jobs_rejects_invalid_value(n_jobs):
    with pytest.raises(InputError, match="n_jobs must be"):
        ExecutionContext.from_n_jobs(n_jobs)


@pytest.mark.parametrize("method", ["map_threads", "map_prefetched", "map_workers"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_methods_preserve_order(method, thread_count):
    map_items = getattr(ExecutionContext(thread_count), method)
    assert list(map_items(str, range(20))) == list(map(str, range(20)))


def test_to_local_keeps_threads_and_timer():
    context = ExecutionContext(3, communicator=Communicator(1, 2))
    local_context = context.to_local()
    assert local_context.communicator is LOCAL_COMMUNICATOR
    assert local_context.thread_count == 3
    assert local_context.timer is context.timer


def test_cached_context_records_times_only_with_new_timer():
    cached_context = ExecutionContext.from_n_jobs(2)
    timed_context = cached_context.with_new_timer()
    for context in (cached_context, timed_context):
        with context.timer.measure("binning"):
            pass
    assert cached_context.timer.seconds_by_stage == {}
    assert list(timed_context.timer.seconds_by_stage) == ["binning"]


def test_timer_accumulates_across_threads_and_pickling():
    context = ExecutionContext(4, timer=StageTimer({"binning": 1.0}))
    context.map_threads(lambda _: context.timer.add("binning", 0.5), range(1000))
    assert pickle.loads(pickle.dumps(context)).timer.seconds_by_stage == {"binning": 501.0}
