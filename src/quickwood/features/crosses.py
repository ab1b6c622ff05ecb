"""Feature crosses: combinations of categorical and binned numeric columns, as int64 keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from quickwood.core.spilling import spill_if_needed
from quickwood.data import ColumnName, Table
from quickwood.features.content_projection import ContentProjection
from quickwood.features.transforms import CalendarFeature, ColumnValue
from quickwood.jit.compiler import kernel
from quickwood.serialization import register_record

_SEARCH_BLOCK_ROWS = 512
_MAX_KEY = 2**63 - 1


@register_record("levels")
@dataclass(frozen=True)
class CategoricalComponent:
    """A categorical column in a cross. `cardinality` is its number of codes in training."""

    column: ColumnName
    cardinality: int

    @property
    def name(self) -> str:
        return str(self.column)

    def compute_codes(self, table: Table) -> NDArray[np.int32]:
        # One memory layout means that the kernels are compiled for one signature.
        return np.require(table[self.column].codes, np.int32, ["C", "W"])


@register_record("bins")
@dataclass(frozen=True, eq=False)
class BinnedComponent:
    """A binned numeric feature in a cross.

    A value's code is the number of sorted `cuts` below it. NaN has the code `len(cuts) + 1`.
    """

    transform: ColumnValue | CalendarFeature | ContentProjection
    cuts: NDArray[np.float64]

    @property
    def column(self) -> ColumnName:
        return self.transform.column

    @property
    def cardinality(self) -> int:
        return len(self.cuts) + 2

    @property
    def name(self) -> str:
        return f"{self.transform.name} in {len(self.cuts) + 1} bins"

    def compute_codes(self, table: Table) -> NDArray[np.int32]:
        codes = np.empty(table.row_count, np.int32)
        _assign_bins(np.array(self.transform.compute_values(table), np.float64), self.cuts, codes)
        return codes


type CrossComponent = CategoricalComponent | BinnedComponent
# A single categorical column is a cross of one component.
type FeatureCross = tuple[CrossComponent, ...]


class CrossKeyBuilder:
    """Computes the keys of crosses over one table, and caches the codes of their components."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._codes: dict[CrossComponent, np.ndarray] = {}

    def compute_keys(self, cross: FeatureCross) -> NDArray[np.int64]:
        """Return each row's codes as one mixed-radix number, or -1 if any code is unseen."""
        keys = np.zeros(self._table.row_count, np.int64)
        for component in cross:
            if component not in self._codes:
                self._codes[component] = spill_if_needed(component.compute_codes(self._table))
            _append_digit(keys, self._codes[component], component.cardinality)
        return keys


class CrossBatch:
    """Computes the keys of many crosses as one matrix product, which is faster for a few rows."""

    def __init__(self, crosses: Sequence[FeatureCross]) -> None:
        self._components = list(dict.fromkeys(chain.from_iterable(crosses)))
        self._cardinalities = np.array([[item.cardinality] for item in self._components])
        self._multipliers = np.zeros((len(crosses), len(self._components)), np.int64)
        self._is_used = np.zeros(self._multipliers.shape, bool)
        for multipliers, is_used, cross in zip(
            self._multipliers, self._is_used, crosses, strict=True
        ):
            for component in cross:  # as in `_append_digit`, modulo 2**64
                index = self._components.index(component)
                multipliers *= component.cardinality | 1
                multipliers[index : index + 1] += 1
                is_used[index] = True

    def compute_keys(self, table: Table) -> NDArray[np.int64]:
        """Return `CrossKeyBuilder.compute_keys` of each cross, of shape (crosses, rows)."""
        codes = np.array([item.compute_codes(table) for item in self._components], np.int64)
        keys = (self._multipliers @ codes) & _MAX_KEY
        keys[self._is_used @ ((codes < 0) | (codes >= self._cardinalities))] = -1
        return keys


@kernel
def _assign_bins(values: np.ndarray, cuts: np.ndarray, codes: np.ndarray) -> None:
    """Write the bin of each value to `codes`, by branchless binary search.

    A block of rows takes each search step together, so that their memory accesses overlap.
    """
    for start in range(0, len(values), _SEARCH_BLOCK_ROWS):
        block_values = values[start : start + _SEARCH_BLOCK_ROWS]
        block_codes = codes[start:]
        for row in range(len(block_values)):
            block_codes[row] = 0
        length = len(cuts) + 1
        while length > 1:
            half = length >> 1
            for row in range(len(block_values)):
                cut = cuts[np.uint64(block_codes[row] + half - 1)]
                block_codes[row] += half * (cut < block_values[row])
            length -= half
        for row in range(len(block_values)):
            block_codes[row] = len(cuts) + 1 if np.isnan(block_values[row]) else block_codes[row]


@kernel
def _append_digit(keys: np.ndarray, codes: np.ndarray, cardinality: int) -> None:
    # With an odd radix, a key that overflows 63 bits still depends on its leading digits.
    radix = cardinality | 1
    for row in range(len(keys)):
        is_known = (keys[row] >= 0) & (codes[row] >= 0) & (codes[row] < cardinality)
        keys[row] = (keys[row] * radix + codes[row]) & _MAX_KEY if is_known else -1
