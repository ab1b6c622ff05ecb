"""The supervision of a set of rows: targets, weights and query groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from quickwood.metrics import QueryGroups
from quickwood.metrics.survival import RiskSets


@dataclass(frozen=True, eq=False)
class Labels:
    """What an objective knows about each row.

    Attributes
    ----------
    values : ndarray of shape (row_count, target_count)
        Regression targets, class indices from 0, relevance grades, or durations that are negated
        if censored.
    weight : ndarray of shape (row_count,), optional
        Sample weights. None means equal weights.
    group : ndarray of int, shape (row_count,), optional
        Query ids, for ranking.
    """

    values: np.ndarray
    weight: np.ndarray | None = None
    group: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def target(self) -> np.ndarray:
        """`values`, with shape (row_count,) if there is one target."""
        return self.values[:, 0] if self.target_count == 1 else self.values

    @property
    def target_count(self) -> int:
        return self.values.shape[1]

    @cached_property
    def queries(self) -> QueryGroups:
        """The rows grouped by `group`, with `target` as their relevance."""
        assert self.group is not None
        return QueryGroups(self.group, self.target)

    @cached_property
    def risk_sets(self) -> RiskSets:
        """The rows grouped by event time, with `target` as their signed durations."""
        return RiskSets(self.target, self.weight)

    def take_rows(self, rows: np.ndarray | slice) -> Self:
        """Return the labels of the rows with the indices `rows`."""
        optional_arrays = (self.weight, self.group)
        selected = (None if array is None else array[rows] for array in optional_arrays)
        return type(self)(self.values[rows], *selected)

    def compute_residuals(self, offset: np.ndarray | None, output: int = 0) -> np.ndarray:
        """Return `target` minus column `output` of `offset`, or `target` if `offset` is None."""
        if offset is None:
            return self.target
        return self.target - offset.reshape(len(self), -1)[:, output]

    def compute_quantile(self, values: np.ndarray, level: float) -> float:
        """Return the quantile `level` of per-row `values`, weighted by `weight`."""
        return float(np.quantile(values, level, weights=self.weight, method="inverted_cdf"))
