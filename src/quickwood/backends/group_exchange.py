"""The exchange of margins for objectives whose row groups span several workers."""

import numpy as np

from quickwood.collective import Communicator
from quickwood.objectives import Labels


class GroupExchange:
    """Extends a worker's rows with the other workers' rows of the same groups, such as queries.

    The constructor and `extend_margins` are collective calls.

    Parameters
    ----------
    labels : Labels
        The labels of all workers' rows.
    groups : ndarray of shape (total_row_count,)
        The result of `Objective.get_coupled_groups`.
    shard_rows : slice
        This worker's range of rows.
    communicator : Communicator

    Attributes
    ----------
    labels : Labels
        The labels of the extended rows: every row of a group that has a local row.
    local_rows : slice
        The range of the local rows among the extended rows.
    """

    def __init__(
        self, labels: Labels, groups: np.ndarray, shard_rows: slice, communicator: Communicator
    ) -> None:
        assert communicator.allreduce_sum is not None
        self._allreduce_sum = communicator.allreduce_sum
        local_groups = np.unique(groups[shard_rows])
        group_ids, worker_counts = np.unique(
            np.concatenate(communicator.allgather(local_groups)), return_counts=True
        )
        # Only the groups that span workers are communicated.
        exchanged_rows = np.flatnonzero(np.isin(groups, group_ids[worker_counts > 1]))
        extended_rows = np.flatnonzero(np.isin(groups, local_groups))
        shard_bounds = [shard_rows.start, shard_rows.stop]

        self.labels = labels.take_rows(extended_rows)
        self.local_rows = slice(*extended_rows.searchsorted(shard_bounds))
        self._exchanged_count = len(exchanged_rows)
        self._send_range = slice(*exchanged_rows.searchsorted(shard_bounds))
        self._send_sources = exchanged_rows[self._send_range] - shard_rows.start
        _, self._receive_sources, self._receive_destinations = np.intersect1d(
            exchanged_rows, extended_rows, assume_unique=True, return_indices=True
        )

    def extend_margins(self, local_margins: np.ndarray) -> np.ndarray:
        """Return the margins of the extended rows, given those of the local rows."""
        output_shape = local_margins.shape[1:]
        margins = np.empty((len(self.labels), *output_shape))
        margins[self.local_rows] = local_margins
        if self._exchanged_count:
            exchanged = np.zeros((self._exchanged_count, *output_shape))
            exchanged[self._send_range] = local_margins[self._send_sources]
            exchanged = self._allreduce_sum(exchanged, 0)
            margins[self._receive_destinations] = exchanged[self._receive_sources]
        return margins
