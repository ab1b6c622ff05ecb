"""The training and evaluation data of a booster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quickwood.core.matrix import FeatureMatrix, take_rows
from quickwood.core.remote_matrix import materialize_matrix
from quickwood.objectives import Labels


@dataclass(frozen=True)
class PermutedMatrix:
    """The features of a dataset's rows, with ordered target encoding under another permutation.

    Attributes
    ----------
    matrix : matrix of shape (row_count, feature_count)
        In the row order of the dataset.
    order : ndarray of shape (row_count,), optional
        The permutation as row indices, earliest first. If None, ordered boosting draws one.
    """

    matrix: FeatureMatrix
    order: np.ndarray | None = None


@dataclass(frozen=True)
class Dataset:
    """A feature matrix with its labels.

    Attributes
    ----------
    matrix : matrix of shape (row_count, feature_count)
    target : ndarray of shape (row_count,) or (row_count, target_count)
        For classification, class indices from 0.
    weight : ndarray of shape (row_count,), optional
    offset : ndarray of shape (row_count,) or (row_count, output_count), optional
        Added to the margins.
    group : ndarray of int, shape (row_count,), optional
        Query ids, for ranking.
    permutations : sequence of PermutedMatrix, default=()
        If given, each round chooses its splits on one of these, and `matrix` only determines the
        leaf values.
    """

    matrix: FeatureMatrix
    target: np.ndarray
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    group: np.ndarray | None = None
    permutations: Sequence[PermutedMatrix] = ()

    @property
    def labels(self) -> Labels:
        """The target, weights and groups, without copying."""
        return Labels(
            self.target if self.target.ndim == 2 else self.target[:, None], self.weight, self.group
        )

    def take_rows(self, rows: np.ndarray | slice) -> "Dataset":
        """Return the rows with the indices `rows`, without permutations."""
        return replace(self.take_labels(rows), matrix=take_rows(self.matrix, rows))

    def take_shard(self, rows: slice) -> "Dataset":
        """Return the range `rows` of the dataset and of the matrix of each permutation."""
        permutations = [
            PermutedMatrix(take_rows(permutation.matrix, rows)) for permutation in self.permutations
        ]
        return replace(self.take_rows(rows), permutations=permutations)

    def take_labels(self, rows: np.ndarray | slice) -> "Dataset":
        """Return the rows with the indices `rows`, with `matrix=None` and no permutations."""
        weight, offset, group = (
            None if array is None else array[rows]
            for array in (self.weight, self.offset, self.group)
        )
        return Dataset(None, self.target[rows], weight, offset, group)

    def materialize_matrices(self) -> "Dataset":
        """Return the dataset with every remote matrix fetched into this process."""
        return self.map_matrices(materialize_matrix)

    def map_matrices(self, transform: Callable[[FeatureMatrix], FeatureMatrix]) -> "Dataset":
        """Return the dataset with `transform` applied to its matrix and to each permutation's."""
        permutations = [
            replace(permutation, matrix=transform(permutation.matrix))
            for permutation in self.permutations
        ]
        return replace(self, matrix=transform(self.matrix), permutations=permutations)
