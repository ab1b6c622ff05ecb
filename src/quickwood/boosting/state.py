"""The objects that are constant during the fit of one booster."""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from time import perf_counter

import numpy as np

from quickwood.backends.base import TrainingSession
from quickwood.backends.group_exchange import GroupExchange
from quickwood.backends.params import TreeParams
from quickwood.backends.row_shard import RowShard
from quickwood.boosting.params import BoostingParams
from quickwood.core.timing import StageTimer
from quickwood.jit.random import hash_index
from quickwood.objectives import Objective


class RandomStream(IntEnum):
    """The independent uses of `random_state`. Changing a value changes the models."""

    ROW_SAMPLE = 0
    TREE = 1
    PERMUTATION_CHOICE = 2
    DROPOUT = 3
    ROW_ORDER = 4


class SeedGenerator:
    """Derives seeds by hashing, so that they do not depend on the order of the calls."""

    def __init__(self, random_state: int) -> None:
        self._stream_seeds = [hash_index(random_state, stream.value) for stream in RandomStream]

    def get_seed(self, stream: RandomStream, index: int) -> int:
        """Return the seed of `stream` for the round or tree with this `index`."""
        return hash_index(self._stream_seeds[stream], index)


class LapTimer:
    """Times consecutive stages with one clock reading each.

    A round can take less than 100 microseconds, which makes `StageTimer.measure` too slow. On an
    asynchronous device, the time of a stage is recorded by the next stage that synchronizes.
    """

    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)
        self._lap_start = perf_counter()

    def start_lap(self) -> None:
        """Start a lap, discarding the time since the last one."""
        self._lap_start = perf_counter()

    def record_lap(self, stage: str) -> None:
        """Add the current lap to the total of `stage`, and start the next lap."""
        now = perf_counter()
        self._seconds[stage] += now - self._lap_start
        self._lap_start = now

    def report_timings(self, timer: StageTimer) -> None:
        """Add the totals to `timer`."""
        for stage, seconds in self._seconds.items():
            timer.add(stage, seconds)


@dataclass(frozen=True, eq=False)
class TrainingState:
    """What the boosting method and its learners share.

    Attributes
    ----------
    base_score : ndarray of shape (output_count,)
        The initial margins, before offsets.
    tree_outputs : range
        The first output of each tree of a round. With vector leaves, a round has one tree.
    shard : RowShard
        This worker's range of the training rows.
    group_exchange : GroupExchange or None
        Present if the rows are sharded and the objective couples rows.
    """

    params: BoostingParams
    tree_params: TreeParams
    objective: Objective
    base_score: np.ndarray
    tree_outputs: range
    session: TrainingSession
    shard: RowShard
    group_exchange: GroupExchange | None
    seeds: SeedGenerator
    timer: LapTimer
