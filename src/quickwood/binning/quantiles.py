"""Equal-frequency cuts of unweighted values, for feature crosses and sliced metrics."""

import numpy as np

from quickwood.binning.rounding import merge_equal_values, place_threshold
from quickwood.jit.compiler import kernel


def compute_quantile_cuts(
    sorted_values: np.ndarray, bin_count: int, include_minimum: bool = False
) -> np.ndarray:
    """Return the distinct values at the quantiles 1 / `bin_count`, 2 / `bin_count`, and so on.

    Parameters
    ----------
    sorted_values : ndarray of shape (value_count,)
        Ascending, not empty, and without NaN.
    bin_count : int
        Number of equal-frequency bins. Repeated values give fewer.
    include_minimum : bool, default=False
        Whether to start at quantile 0, so that the result is the lower bound of every bin.

    Returns
    -------
    ndarray
        Ascending elements of `sorted_values`, without interpolation.
    """
    first_bin = 0 if include_minimum else 1
    indices = np.arange(first_bin, bin_count) * len(sorted_values) // bin_count
    return np.unique(sorted_values[indices])


def compute_quantile_boundaries(sorted_values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return equal-frequency bin boundaries that rounding errors do not cross.

    Each of `compute_quantile_cuts` is moved up into the gap before the next distinct value, by
    the rule of `binning.rounding`. A cut at the maximum is dropped, so the result may be empty.

    Returns
    -------
    ndarray of float64
        Ascending. A value's bin is the number of boundaries strictly below it.
    """
    values = np.array(sorted_values, np.float64)
    thresholds = compute_quantile_cuts(values, bin_count)
    _replace_cuts_with_thresholds(values, np.ones(len(values)), thresholds)
    return np.nextafter(np.unique(thresholds[~np.isnan(thresholds)]), -np.inf)


@kernel
def _replace_cuts_with_thresholds(
    values: np.ndarray, weights: np.ndarray, cuts: np.ndarray
) -> None:
    """Replace each cut by the threshold above it, or by NaN. Overwrites all arguments."""
    distinct_count, _ = merge_equal_values(values, weights)
    upper_index = 0
    for index in range(len(cuts)):
        while upper_index < distinct_count and values[upper_index] <= cuts[index]:
            upper_index += 1
        cuts[index] = np.nan
        if upper_index < distinct_count:
            cuts[index] = place_threshold(values[upper_index - 1], values[upper_index], 0.0)
