"""The test that selects a segment of rows, such as those after the training period."""

from dataclasses import dataclass

import numpy as np

from quickwood.core.matrix import FeatureMatrix, get_shape, take_columns
from quickwood.serialization import register_record


@register_record("root_split")
@dataclass(frozen=True)
class RootSplit:
    """A test that no training row passes: `value >= threshold` if `selects_right`, else `<`."""

    feature_index: int
    threshold: float
    selects_right: bool


def find_segments(root_splits: list[RootSplit], matrix: FeatureMatrix) -> np.ndarray:
    """Return the 1-based index of the last of `root_splits` that each row passes, or else 0."""
    segment_indices = np.zeros(get_shape(matrix)[0], np.intp)
    columns = take_columns(matrix, [split.feature_index for split in root_splits])
    for index, (split, values) in enumerate(zip(root_splits, columns, strict=True), 1):
        # A missing value goes left.
        segment_indices[(values >= split.threshold) == split.selects_right] = index
    return segment_indices
