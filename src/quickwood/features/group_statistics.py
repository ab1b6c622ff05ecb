"""Per-group target sums, and the smoothing of group means that minimizes leave-one-out error.

Each row is predicted by the smoothed mean of the other rows in its group. The reduction in squared
error has a closed form in a few sums per group, so one pass over the groups evaluates all
candidate smoothing values.
"""

import numpy as np

from quickwood.features.target import CenteredTarget
from quickwood.jit.compiler import kernel

_SMOOTHING_CANDIDATES = 2.0 ** np.arange(-3, 13)
_DEFAULT_SMOOTHING_INDEX = 5  # used when no group has two rows

# The columns of `totals`. The weighted target sums, one per output, start at `_FIRST_SUM`.
_ROW_COUNT, _SUM_OF_SQUARES, _WEIGHT, _FIRST_SUM = range(4)


class GroupStatistics:
    """The target sums of groups of rows, and how well the groups predict the target.

    Parameters
    ----------
    group_indices : int32 array of shape (row_count,)
    group_count : int
    target : CenteredTarget

    Attributes
    ----------
    totals : array of shape (group_count, 3 + output_count)
    smoothing : float
        The best weight of the prior, in rows.
    gain : float
        The reduction in leave-one-out squared error at `smoothing`.
    """

    def __init__(self, group_indices: np.ndarray, group_count: int, target: CenteredTarget) -> None:
        self.totals = compute_group_totals(group_indices, group_count, target)
        gains = _compute_gains(self.totals)
        best_index = int(gains.argmax()) if gains.any() else _DEFAULT_SMOOTHING_INDEX
        self.gain = float(gains[best_index])
        self.smoothing = float(_SMOOTHING_CANDIDATES[best_index])

    @property
    def row_counts(self) -> np.ndarray:
        """The number of rows with positive weight in each group."""
        return self.totals[:, _ROW_COUNT]

    def compute_pair_gain(self) -> float:
        """Return the part of `gain` from groups of two, where one row predicts the other."""
        gains = _compute_gains(self.totals[self.row_counts == 2])
        return float(gains[_SMOOTHING_CANDIDATES.searchsorted(self.smoothing)])

    def predict_leave_one_out(
        self, group_indices: np.ndarray, target: CenteredTarget
    ) -> np.ndarray:
        """Return, for each row, the smoothed mean of the other rows in its group."""
        totals = self.totals[group_indices]
        weight = target.weight[:, None]
        denominator = np.maximum(totals[:, _WEIGHT, None] - weight, 0) + self.smoothing
        return ((totals[:, _FIRST_SUM:] - weight * target.values) / denominator).astype(np.float32)


def compute_group_totals(
    group_indices: np.ndarray, group_count: int, target: CenteredTarget
) -> np.ndarray:
    """Return each group's row count, sum of squares, weight and weighted target sums."""
    totals = np.zeros((group_count, _FIRST_SUM + target.values.shape[1]))
    _accumulate_totals(group_indices, target.values, target.weight, totals)
    return totals


def compute_lifts(totals: np.ndarray, smoothing: float) -> np.ndarray:
    """Return each group's lift: its smoothed target mean minus the global mean."""
    return totals[:, _FIRST_SUM:] / (totals[:, _WEIGHT, None] + smoothing)


def _compute_gains(totals: np.ndarray) -> np.ndarray:
    gains = np.zeros(len(_SMOOTHING_CANDIDATES))
    _accumulate_gains(totals, _SMOOTHING_CANDIDATES, gains)
    return gains


@kernel
def _accumulate_totals(
    group_indices: np.ndarray, values: np.ndarray, weight: np.ndarray, totals: np.ndarray
) -> None:
    for row in range(len(group_indices)):
        group = np.uint32(group_indices[row])  # an unsigned index needs no wraparound check
        totals[group, _ROW_COUNT] += weight[row] > 0
        totals[group, _WEIGHT] += weight[row]
        for output in range(values.shape[1]):
            weighted_value = np.float64(weight[row]) * values[row, output]
            totals[group, _SUM_OF_SQUARES] += weighted_value * weighted_value
            totals[group, np.uint32(_FIRST_SUM + output)] += weighted_value


@kernel
def _accumulate_gains(totals: np.ndarray, smoothings: np.ndarray, gains: np.ndarray) -> None:
    """Add to `gains[i]` each group's reduction in leave-one-out error at `smoothings[i]`."""
    for group in range(len(totals)):
        row_count = totals[group, _ROW_COUNT]
        if row_count < 2:
            continue
        squared_sum = 0.0
        for column in range(_FIRST_SUM, totals.shape[1]):
            squared_sum += totals[group, column] * totals[group, column]
        # The formula is exact if the group's weights are equal.
        mean_weight = totals[group, _WEIGHT] / row_count
        # The gain is a quadratic function of the shrinkage factor.
        linear_term = 2 * (squared_sum - totals[group, _SUM_OF_SQUARES])
        quadratic_term = mean_weight * (
            (row_count - 2) * squared_sum + totals[group, _SUM_OF_SQUARES]
        )
        for index in range(len(gains)):
            shrinkage = 1 / (mean_weight * (row_count - 1) + smoothings[index])
            gains[index] += shrinkage * (linear_term - quadratic_term * shrinkage)
