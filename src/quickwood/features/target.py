"""The numeric, centered form of the target that target encoding averages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from quickwood.jit.random import hash_index

_MAX_OUTPUTS = 12
_MAX_TARGETS = 64
_TAIL_FRACTION = 0.001


@dataclass(frozen=True, eq=False)
class CenteredTarget:
    """A target with its weighted mean subtracted.

    Attributes
    ----------
    values : float32 array of shape (row_count, output_count)
    weight : float32 array of shape (row_count,)
        Scaled so that the positive weights have a mean of 1.
    output_names : tuple of str, default=("target",)
    """

    values: np.ndarray
    weight: np.ndarray
    output_names: tuple[str, ...] = ("target",)

    @classmethod
    def from_target(
        cls, target: np.ndarray, class_count: int | None = None, weight: np.ndarray | None = None
    ) -> Self:
        """Center a regression `target`, or class indices if `class_count` is given."""
        weight = np.ones(len(target)) if weight is None else weight / weight[weight > 0].mean()
        output_names: tuple[str, ...] = ("target",)
        if target.ndim > 1:
            values = target if class_count else clip_outliers(target, weight)
            values = compress_targets(values, None if class_count else values)
            prefix = "output" if target.shape[1] <= _MAX_TARGETS else "output set"
            output_names = tuple(f"{prefix} {index}" for index in range(values.shape[1]))
        elif class_count is None:
            values = clip_outliers(np.asarray(target, np.float64), weight)[:, None]
        elif class_count <= 2:
            values = np.asarray(target, np.float64)[:, None]
        else:
            class_codes, output_names = _build_class_codes(class_count)
            values = class_codes[target.astype(np.intp)]
        mean = (values * weight[:, None]).sum(axis=0) / weight.sum()
        return cls((values - mean).astype(np.float32), weight.astype(np.float32), output_names)

    @cached_property
    def kurtosis(self) -> float:
        """The Pearson kurtosis: 3 for a normal target, about 1 / rate for a rare binary one."""
        squares = np.square(self.values, dtype=np.float64).sum(axis=1) * self.weight**2
        total = squares.sum()
        return np.count_nonzero(self.weight) * np.square(squares / total).sum() if total else 1.0

    @cached_property
    def variance(self) -> float:
        """The mean square of one weighted value, which is the unit of a cross's gain."""
        squares = np.square(self.values * self.weight[:, None], dtype=np.float64)
        return float(squares.sum() / self.weight.sum(dtype=np.float64) / self.values.shape[1])

    def take_rows(self, rows: np.ndarray) -> "CenteredTarget":
        """Return the selected `rows`, without centering them again."""
        return CenteredTarget(self.values[rows], self.weight[rows], self.output_names)


def clip_outliers(target: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
    """Clip each target to three times the range between its 0.1% and 99.9% quantiles.

    This keeps one extreme value from dominating means and variances.
    """
    weighted_targets = target if weight is None else target[weight > 0]
    low = np.quantile(weighted_targets, _TAIL_FRACTION, axis=0, method="higher")
    high = np.quantile(weighted_targets, 1 - _TAIL_FRACTION, axis=0, method="lower")
    width = high - low
    if not np.any(width > 0):
        return target
    width = np.where(width > 0, width, np.inf)
    return np.clip(target, low - width, high + width)


def compute_column_scales(targets: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column, or 1 for a constant one."""
    return np.where(np.ptp(targets, axis=0) > 0, targets.std(axis=0), 1.0)


def compress_targets(values: np.ndarray, reference: np.ndarray | None) -> np.ndarray:
    """Return `values`, with one column per target, in the form that encoders average.

    Each column is divided by the standard deviation of that of `reference`, if given. Column i is
    then added to column i modulo `_MAX_TARGETS`, which bounds the number of encoded features.
    """
    scaled = values / (1.0 if reference is None else compute_column_scales(reference))
    column_count = min(values.shape[1], _MAX_TARGETS)
    padded = np.pad(scaled, ((0, 0), (0, -values.shape[1] % column_count)))
    return padded.reshape(len(values), -1, column_count).sum(axis=1)


def _build_class_codes(class_count: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a 0/1 matrix of shape (class_count, output_count), and the names of the outputs.

    The codes are one-hot, or random binary output codes above `_MAX_OUTPUTS` classes.
    """
    if class_count <= _MAX_OUTPUTS:
        names = tuple(f"class {index}" for index in range(class_count))
        return np.eye(class_count, dtype=np.float32), names
    bits = hash_index(0, np.arange(class_count * _MAX_OUTPUTS)) & 1
    names = tuple(f"class set {index}" for index in range(_MAX_OUTPUTS))
    return bits.reshape(class_count, _MAX_OUTPUTS).astype(np.float32), names
