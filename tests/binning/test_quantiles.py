"""Equal-frequency cuts."""

import numpy as np

from quickwood.binning.quantiles import compute_quantile_cuts


def test_quantile_cuts_give_equal_frequency_bins():
    values = np.arange(100)
    assert compute_quantile_cuts(values, 4).tolist() == [25, 50, 75]
    assert compute_quantile_cuts(values, 4, include_minimum=True).tolist() == [0, 25, 50, 75]


def test_quantile_cuts_omit_duplicates():
    values = np.repeat([1.5, 2.5], [90, 10])
    assert compute_quantile_cuts(values, 10).tolist() == [1.5, 2.5]
