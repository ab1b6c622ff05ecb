import numpy as np
import pytest

from quickwood.core.ragged import compute_offsets, compute_row_indices, select_rows

LENGTHS = np.array([0, 2, 0, 3, 1])


def test_compute_row_indices_skips_empty_rows():
    assert compute_row_indices(compute_offsets(LENGTHS)).tolist() == [1, 1, 3, 3, 3, 4]


@pytest.mark.parametrize("rows", [np.array([3, 0, 1, 3]), slice(1, 4), slice(0), LENGTHS > 1])
def test_select_rows_matches_list_of_lists(rows):
    offsets = compute_offsets(LENGTHS)
    expected = [list(range(offsets[row], offsets[row + 1])) for row in np.arange(5)[rows]]
    new_offsets, indices = select_rows(offsets, rows)
    assert [part.tolist() for part in np.split(indices, new_offsets)[1:-1]] == expected
