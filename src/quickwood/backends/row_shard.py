"""One worker's range of the training rows, in data-parallel training."""

from dataclasses import dataclass

import numpy as np

from quickwood.collective import AllreduceSum

# Float sums are taken within fixed blocks of this many rows and then in block order, so that they
# do not depend on how the rows are divided among threads or workers.
BLOCK_SIZE = 4096


@dataclass(frozen=True)
class RowShard:
    """The position of this worker's rows among all rows.

    Attributes
    ----------
    first_row : int
        A multiple of BLOCK_SIZE.
    total_row_count : int
    allreduce_sum : callable or None, default=None
        Sums an array over all workers. None if this worker has all the rows.
    """

    first_row: int
    total_row_count: int
    allreduce_sum: AllreduceSum | None = None

    def allgather_rows(self, local_values: np.ndarray) -> np.ndarray:
        """Return the values of all rows, given those of this worker's rows along axis 0."""
        if self.allreduce_sum is None:
            return local_values
        values = np.zeros((self.total_row_count, *local_values.shape[1:]), local_values.dtype)
        values[self.first_row :][: len(local_values)] = local_values
        return self.allreduce_sum(values, 0)
