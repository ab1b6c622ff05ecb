"""Time per stage of the tree learner, measured in compiled code with the CPU's cycle counter."""

import numpy as np

from quickwood.core.timing import StageTimer
from quickwood.jit.compiler import inline_function
from quickwood.jit.intrinsics import read_cycle_counter
from quickwood.jit.spans import Int64Span, allocate_aligned

# A clock is an int64 array: the ticks of each stage, the current stage, and the tick it began at.
IDLE, SAMPLING, QUANTIZATION, HISTOGRAM, SPLIT_SEARCH, PARTITION, GROW_POLICY, ALLREDUCE = range(8)
_STAGE_NAMES = {
    SAMPLING: "tree.sampling",
    QUANTIZATION: "tree.quantization",
    HISTOGRAM: "tree.histogram",
    SPLIT_SEARCH: "tree.split_search",
    PARTITION: "tree.partition",
    GROW_POLICY: "tree.grow_policy",
    ALLREDUCE: "tree.allreduce",
}
_CURRENT_STAGE, _START_TICK = 8, 9
_CLOCK_SIZE = 16  # whole cache lines, so that other threads' data is not invalidated


def create_clock() -> np.ndarray:
    """Return a clock in the IDLE stage."""
    return allocate_aligned(_CLOCK_SIZE, np.int64)


@inline_function
def enter_stage(clock: Int64Span, stage: int) -> None:
    """Charge the time from now on to `stage`. Only the thread that drives the tree may call it."""
    if stage != clock[_CURRENT_STAGE]:
        tick = read_cycle_counter()
        clock[clock[_CURRENT_STAGE]] += tick - clock[_START_TICK]
        clock[_CURRENT_STAGE] = stage
        clock[_START_TICK] = tick


def report_stage_seconds(clocks: list[np.ndarray], seconds: float, timer: StageTimer) -> None:
    """Divide `seconds` among the stages in proportion to their ticks, and reset `clocks`."""
    ticks = {stage: sum(int(clock[stage]) for clock in clocks) for stage in _STAGE_NAMES}
    total_ticks = sum(ticks.values())
    for stage, name in _STAGE_NAMES.items():
        if ticks[stage] > 0 and total_ticks > 0:
            timer.add(name, seconds * ticks[stage] / total_ticks)
    for clock in clocks:
        clock[:] = 0
