"""The division of a booster's training rows among distributed workers."""

from quickwood.backends.group_exchange import GroupExchange
from quickwood.backends.row_shard import BLOCK_SIZE, RowShard
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.params import BoostingParams
from quickwood.collective import Communicator
from quickwood.core.errors import InputError
from quickwood.core.matrix import get_shape
from quickwood.objectives import Objective

_SINGLE_PROCESS_METHODS = ("ordered", "adaboost")


def shard_dataset(
    dataset: Dataset, params: BoostingParams, objective: Objective, communicator: Communicator
) -> tuple[Dataset, RowShard, GroupExchange | None]:
    """Return this worker's rows, their range, and the margin exchange that `objective` needs.

    Shards consist of whole blocks of rows. A small dataset is not divided: every worker gets all
    of it, which is faster than communicating.
    """
    allreduce_sum = communicator.allreduce_sum
    if allreduce_sum and params.boosting in _SINGLE_PROCESS_METHODS:
        raise InputError(f"ray_workers cannot be combined with boosting={params.boosting!r}")
    row_count, feature_count = get_shape(dataset.matrix)
    block_count = -(-row_count // BLOCK_SIZE)
    if (
        not allreduce_sum
        or block_count < communicator.worker_count
        or row_count * feature_count < communicator.min_distributed_values
    ):
        return dataset.materialize_matrices(), RowShard(0, row_count), None

    blocks = communicator.get_local_range(block_count)
    rows = slice(blocks.start * BLOCK_SIZE, min(blocks.stop * BLOCK_SIZE, row_count))
    groups = objective.get_coupled_groups(dataset.labels)
    exchange = None if groups is None else GroupExchange(dataset.labels, groups, rows, communicator)
    local_dataset = dataset.take_shard(rows).materialize_matrices()
    return local_dataset, RowShard(rows.start, row_count, allreduce_sum), exchange
