"""The saved form of trained trees: splits on feature values, independent of the training bins."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quickwood.binning.thresholds import BinThresholds
from quickwood.serialization import Array2D, register_record, require_indices, require_valid
from quickwood.tree.buffer import CATEGORY_SET_BYTES, TreeBuffer
from quickwood.tree.topology import TreeTopology

_PER_SPLIT_FIELDS = ("leaf", "feature", "threshold", "missing_right", "gain")


@register_record("trees")
@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """A sequence of trees, stored as concatenated arrays.

    A tree starts as leaf 0. Its split i moves the right-going rows of `leaf[i]` to the new leaf
    i + 1, so a tree has one more leaf than splits.

    Attributes
    ----------
    split_counts : ndarray of shape (tree_count,)
        Number of splits in each tree.
    first_output : ndarray of shape (tree_count,)
        A tree's leaf values are added to consecutive outputs from this one.
    leaf : ndarray of shape (split_count,)
        The leaf that each split divides.
    feature : ndarray of shape (split_count,)
        The feature that each split tests.
    threshold : ndarray of shape (split_count,)
        Values at or above the threshold go right. NaN marks a categorical split.
    missing_right : ndarray of shape (split_count,)
        Whether missing values go right at a numerical split.
    gain : ndarray of shape (split_count,)
        The loss reduction of each split.
    category_sets : ndarray of shape (categorical_split_count, 32)
        One bitset per categorical split, least significant bit first. Bit c + 1 sends code c
        right, and bit 0 sends missing values right.
    values : ndarray of shape (leaf_count, values_per_leaf)
        The leaf values.
    leaf_row_counts : ndarray of shape (leaf_count,)
        Number of training rows in each leaf.
    leaf_fit_counts : ndarray of shape (leaf_count,) or None, default=None
        Number of rows that each leaf was fitted on, if that differs from `leaf_row_counts`. It
        gives the branch fractions within a subtree that no training row reaches.
    """

    split_counts: NDArray[np.int32]
    first_output: NDArray[np.int32]
    leaf: NDArray[np.int32]
    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    gain: NDArray[np.float32]
    category_sets: Array2D[np.uint8]
    values: Array2D[np.float64]
    leaf_row_counts: NDArray[np.int64]
    leaf_fit_counts: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.split_counts)

    @property
    def values_per_leaf(self) -> int:
        """1, or the number of outputs for vector leaves."""
        return self.values.shape[1]

    @cached_property
    def split_offsets(self) -> np.ndarray:
        """The index of each tree's first split, followed by the total number of splits."""
        return np.concatenate([[0], np.cumsum(self.split_counts, dtype=np.int64)])

    @cached_property
    def leaf_offsets(self) -> np.ndarray:
        """The index of each tree's first leaf, followed by the total number of leaves."""
        return self.split_offsets + np.arange(len(self) + 1)

    def get_fit_counts(self) -> np.ndarray:
        """Return the number of rows that each leaf was fitted on."""
        return self.leaf_row_counts if self.leaf_fit_counts is None else self.leaf_fit_counts

    def validate_fields(self) -> None:
        """Raise `InputError` unless the arrays describe valid trees."""
        split_count = len(self.leaf)
        require_indices(self.split_counts, split_count + 1, "split_counts is")
        expected_shapes = {
            **dict.fromkeys(_PER_SPLIT_FIELDS, (int(self.split_offsets[-1]),)),
            "first_output": (len(self),),
            "values": (int(self.leaf_offsets[-1]), max(self.values_per_leaf, 1)),
            "leaf_row_counts": (int(self.leaf_offsets[-1]),),
            "category_sets": (int(np.isnan(self.threshold).sum()), CATEGORY_SET_BYTES),
        }
        for name, expected in expected_shapes.items():
            shape = getattr(self, name).shape
            require_valid(
                shape == expected, f"tree array {name} must have shape {expected}, got {shape}"
            )
        max_leaves = np.arange(split_count) - np.repeat(self.split_offsets[:-1], self.split_counts)
        require_valid(
            ((self.leaf >= 0) & (self.leaf <= max_leaves)).all(),
            "a split refers to a leaf that does not exist",
        )
        require_valid(np.isfinite(self.values).all(), "leaf values must be finite")
        require_valid((self.leaf_row_counts >= 0).all(), "leaf_row_counts must be non-negative")
        fit_counts = self.get_fit_counts()
        require_valid(
            fit_counts.shape == self.leaf_row_counts.shape and (fit_counts >= 0).all(),
            "leaf_fit_counts must have one non-negative value per leaf",
        )

    @classmethod
    def from_buffer(
        cls, buffer: TreeBuffer, thresholds: BinThresholds, weights: np.ndarray
    ) -> Self:
        """Copy the first `len(weights)` trees of `buffer`, scaling each one by its weight.

        `thresholds` are those of the bins that the trees were grown on.
        """
        trees = buffer.trees[: len(weights)]
        split_counts = trees["split_count"]
        splits = buffer.splits[: split_counts.sum()]
        leaf_count = len(splits) + len(trees)
        is_categorical = splits["category_set"] >= 0
        threshold_indices = (
            thresholds.offsets[splits["column"]] + splits["threshold_bin"] + splits["missing_shift"]
        )
        category_sets = buffer.category_sets.reshape(-1, CATEGORY_SET_BYTES)
        values = buffer.values.reshape(-1, buffer.values_per_leaf)[:leaf_count]
        return cls(
            split_counts=split_counts.astype(np.int32),
            first_output=trees["first_output"].copy(),
            leaf=splits["leaf"].copy(),
            feature=splits["column"].copy(),
            threshold=np.where(is_categorical, np.nan, thresholds.values[threshold_indices]),
            missing_right=(splits["missing_shift"] == 1) | is_categorical,
            gain=splits["gain"].copy(),
            category_sets=category_sets[: is_categorical.sum()].copy(),
            values=values * np.repeat(weights, split_counts + 1)[:, None],
            leaf_row_counts=buffer.leaf_row_counts[:leaf_count].copy(),
        )

    @classmethod
    def from_ensembles(cls, ensembles: Sequence["TreeEnsemble"]) -> Self:
        """Concatenate `ensembles`, which must have the same `values_per_leaf`."""
        arrays = {
            field.name: np.concatenate([getattr(ensemble, field.name) for ensemble in ensembles])
            for field in fields(cls)
            if field.name != "leaf_fit_counts"
        }
        if any(ensemble.leaf_fit_counts is not None for ensemble in ensembles):
            fit_counts = [ensemble.get_fit_counts() for ensemble in ensembles]
            arrays["leaf_fit_counts"] = np.concatenate(fit_counts)
        return cls(**arrays)

    def compute_topology(self) -> TreeTopology:
        """Return the child links, parent, depth and training row count of every split."""
        topology = TreeTopology.from_splits(self.leaf, self.split_offsets, self.leaf_row_counts)
        if self.leaf_fit_counts is not None:
            fitted = TreeTopology.from_splits(self.leaf, self.split_offsets, self.leaf_fit_counts)
            is_unreached = topology.nodes["row_count"] == 0
            fractions = topology.nodes["right_fraction"]
            fractions[is_unreached] = fitted.nodes["right_fraction"][is_unreached]
        return topology

    def compute_category_set_indices(self) -> np.ndarray:
        """Return each split's row in `category_sets`, or -1 for a numerical split."""
        is_categorical = np.isnan(self.threshold)
        return np.where(is_categorical, np.cumsum(is_categorical) - 1, -1)

    def reorder_trees(self, order: np.ndarray) -> "TreeEnsemble":
        """Return the ensemble whose tree i is tree `order[i]`. `order` is a permutation."""
        new_indices = np.argsort(order)
        split_order = np.argsort(np.repeat(new_indices, self.split_counts), kind="stable")
        leaf_order = np.argsort(np.repeat(new_indices, self.split_counts + 1), kind="stable")
        set_order = self.compute_category_set_indices()[split_order]
        fit_counts = self.leaf_fit_counts
        return TreeEnsemble(
            split_counts=self.split_counts[order],
            first_output=self.first_output[order],
            **{name: getattr(self, name)[split_order] for name in _PER_SPLIT_FIELDS},
            category_sets=self.category_sets[set_order[set_order >= 0]],
            values=self.values[leaf_order],
            leaf_row_counts=self.leaf_row_counts[leaf_order],
            leaf_fit_counts=None if fit_counts is None else fit_counts[leaf_order],
        )

    def to_vector_leaves(self, output_count: int) -> Self:
        """Return equivalent trees whose leaves have a value for each of `output_count` outputs."""
        if self.values_per_leaf == output_count:
            return self
        leaf_outputs = np.repeat(self.first_output, self.split_counts + 1)
        values = np.zeros((len(self.values), output_count))
        values[np.arange(len(values)), leaf_outputs] = self.values[:, 0]
        return replace(self, values=values, first_output=np.zeros_like(self.first_output))
