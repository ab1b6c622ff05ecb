"""Assigning features to the bytes of a row. Histogram construction costs one update per byte."""

from dataclasses import dataclass, field

import numpy as np

from quickwood.backends.cpu.bins.column_matrix import ColumnBinMatrix
from quickwood.binning.bundling import CODES_PER_BYTE, find_exclusive_bundles

_MAX_SPARSE_DENSITY = 1 / 8  # a feature is sparse if fewer rows are outside its default bin
_DENSITY_SAMPLE_ROWS = 1024
_MIN_SPARSE_BUNDLES = 32  # fewer sparse bundles cost less as bytes than as per-row entry lists
_MAX_OPEN_BUNDLES = 8  # bounds the first-fit search for a joint bundle


@dataclass
class BundleMember:
    """A feature in a bundle. It adds `(bin - min_bin) * stride` to the code of a row."""

    feature: int
    bin_count: int
    min_bin: int = 0
    stride: int = 1


@dataclass
class FeatureBundle:
    """The features that share one byte.

    In an exclusive bundle, each member has its own range of codes. In a joint bundle, every
    combination of the members' bins has a code, as in a mixed-radix number.
    """

    members: list[BundleMember] = field(default_factory=list)
    code_count: int = 1
    is_exclusive: bool = False

    @property
    def is_single_feature(self) -> bool:
        """Whether the byte is the unmodified bin of one feature."""
        return len(self.members) == 1 and not self.is_exclusive


def pack_features(
    columns: ColumnBinMatrix, bin_counts: np.ndarray, rows_per_leaf: int
) -> tuple[list[FeatureBundle], list[int]]:
    """Return one bundle per byte of a row, and the features to store in sparse form instead.

    `bin_counts` includes the bin of missing values. Unpacking a joint bundle costs time per leaf
    and per code, so a small `rows_per_leaf` (the typical leaf size) gives smaller bundles.
    """
    bundles, sparse_features = _pack_sparse_features(columns, bin_counts)
    assigned = {member.feature for bundle in bundles for member in bundle.members}
    assigned.update(sparse_features)
    splittable = np.flatnonzero(bin_counts > 1).tolist()
    remaining = [feature for feature in splittable if feature not in assigned]
    max_code_count = min(CODES_PER_BYTE, rows_per_leaf // 2)
    bundles += _create_joint_bundles(columns, remaining, bin_counts, max_code_count)
    return bundles, sorted(sparse_features)


def _pack_sparse_features(
    columns: ColumnBinMatrix, bin_counts: np.ndarray
) -> tuple[list[FeatureBundle], list[int]]:
    """Return exclusive bundles, and the features whose bundles would still be sparse."""
    candidates = np.flatnonzero(_detect_sparse_columns(columns) & (bin_counts > 1))
    entry_rows = [columns.get_entries(feature)[0] for feature in candidates.tolist()]
    groups = find_exclusive_bundles(entry_rows, bin_counts[candidates], columns.row_count)
    max_entry_count = _MAX_SPARSE_DENSITY * columns.row_count
    sparse_flags = [
        sum(len(entry_rows[index]) for index in group) < max_entry_count for group in groups
    ]
    uses_sparse_storage = sum(sparse_flags) >= _MIN_SPARSE_BUNDLES

    bundles, sparse_features = [], []
    for group, is_sparse_group in zip(groups, sparse_flags, strict=True):
        features = [int(candidates[index]) for index in group]
        if is_sparse_group and uses_sparse_storage:
            sparse_features += features
        elif len(features) > 1 or columns.dense_offsets[features[0]] < 0:
            bundles.append(_create_exclusive_bundle(features, bin_counts))
    return bundles, sparse_features


def _detect_sparse_columns(columns: ColumnBinMatrix) -> np.ndarray:
    """Return a mask of the columns that are stored sparse, or are sparse in a sample of rows."""
    sparse_mask = columns.dense_offsets < 0
    dense_columns = np.flatnonzero(~sparse_mask)
    if len(dense_columns):
        step = max(1, columns.row_count // _DENSITY_SAMPLE_ROWS)
        sample = columns.dense.reshape(len(dense_columns), -1)[:, : columns.row_count : step]
        densities = (sample != columns.default_bins[dense_columns, None]).mean(axis=1)
        sparse_mask[dense_columns] = densities < _MAX_SPARSE_DENSITY
    return sparse_mask


def _create_exclusive_bundle(features: list[int], bin_counts: np.ndarray) -> FeatureBundle:
    """Give each feature a range of codes. Rows with none set get the first one's default code."""
    bundle = FeatureBundle(code_count=0, is_exclusive=True)
    for feature in features:
        bin_count = int(bin_counts[feature])
        bundle.members.append(BundleMember(feature, bin_count, min_bin=-bundle.code_count))
        bundle.code_count += bin_count
    return bundle


def _create_joint_bundles(
    columns: ColumnBinMatrix, features: list[int], bin_counts: np.ndarray, max_code_count: int
) -> list[FeatureBundle]:
    """Pack `features` into bundles of at most `max_code_count` codes, by first fit decreasing."""
    bundles: list[FeatureBundle] = []
    open_bundles: list[FeatureBundle] = []
    for feature in sorted(features, key=lambda feature: -bin_counts[feature]):
        member = BundleMember(feature, int(bin_counts[feature]))
        if 2 * (member.bin_count - 1) <= max_code_count:
            # A feature without missing values needs no code for bin 0.
            member.min_bin = min(1, int(columns.get_dense_column(feature).min()))
        radix = member.bin_count - member.min_bin
        open_bundles = [
            bundle
            for bundle in open_bundles[-_MAX_OPEN_BUNDLES:]
            if 2 * bundle.code_count <= max_code_count
        ]
        for bundle in open_bundles:
            if bundle.code_count * radix <= max_code_count:
                break
        else:
            bundle = FeatureBundle()
            bundles.append(bundle)
            open_bundles.append(bundle)
        member.stride = bundle.code_count
        bundle.members.append(member)
        bundle.code_count *= radix
    for bundle in bundles:
        if bundle.is_single_feature:
            bundle.members[0].min_bin = 0
    return bundles
