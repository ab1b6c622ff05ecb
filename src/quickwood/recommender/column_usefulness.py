"""Feature selection for side-table columns, by how well each one predicts the interactions."""

import warnings
from collections.abc import Mapping

import numpy as np

from quickwood.data import CategoricalColumn, MultiCategoricalColumn

_MAX_EVENT_COUNT = 500_000
_ACTIVITY_WEIGHT = 0.1  # the ranker also has the event counts, so predicting them adds little
_MAX_NAMES_IN_MESSAGE = 20

type SideColumn = np.ndarray | CategoricalColumn | MultiCategoricalColumn


def select_useful_columns[T: SideColumn](
    columns: Mapping[str, T],
    max_count: int,
    event_codes: np.ndarray,
    partner_codes: np.ndarray,
    description: str,
) -> dict[str, T]:
    """Return the `max_count` top-scoring `columns` in input order, and warn if any are dropped.

    `event_codes` holds each event's row in `columns`, and `partner_codes` its other id: for the
    items table, the item and the user. A column is useful if its values correlate between the items
    of one user, or with an item's event count, and likewise for the users table. `description`
    names the columns in the warning.
    """
    if len(columns) <= max_count:
        return dict(columns)
    codes, partners = event_codes[-_MAX_EVENT_COUNT:], partner_codes[-_MAX_EVENT_COUNT:]
    order = np.argsort(partners, kind="stable")
    codes, partners = codes[order], partners[order]
    is_pair = (partners[1:] == partners[:-1]) & (codes[1:] != codes[:-1])
    first_codes, second_codes = codes[:-1][is_pair], codes[1:][is_pair]
    log_event_counts = np.log1p(np.bincount(codes))

    def score_column(name: str) -> float:
        values = _project_column(columns[name])
        values = np.pad(values, (0, max(len(log_event_counts) - len(values), 0)))
        affinity = _compute_r_squared(values[first_codes], values[second_codes])
        activity = _compute_r_squared(values[: len(log_event_counts)], log_event_counts)
        return affinity + _ACTIVITY_WEIGHT * activity

    selected_names = set(sorted(columns, key=score_column, reverse=True)[:max_count])
    unused_names = [name for name in columns if name not in selected_names]
    warnings.warn(
        f"Only the {max_count} most predictive of the {len(columns):,} {description} are used. "
        f"Unused: {', '.join(unused_names[:_MAX_NAMES_IN_MESSAGE])}"
        + (", ..." if len(unused_names) > _MAX_NAMES_IN_MESSAGE else ""),
        stacklevel=2,
    )
    return {name: column for name, column in columns.items() if name in selected_names}


def _project_column(column: SideColumn) -> np.ndarray:
    """Return per row of `column` a centered rank, or a random projection of its categories."""
    if isinstance(column, np.ndarray):
        sorted_values = np.sort(column[~np.isnan(column)])
        rank_sums = sorted_values.searchsorted(column) + sorted_values.searchsorted(column, "right")
        return np.where(np.isnan(column), 0.0, rank_sums - len(sorted_values))
    weights = np.random.default_rng(0).normal(size=column.vocabulary_size)
    if isinstance(column, CategoricalColumn):
        return weights[column.codes]
    return np.diff(np.append(0, weights[column.codes].cumsum())[column.offsets])


def _compute_r_squared(first: np.ndarray, second: np.ndarray) -> float:
    """Return the squared correlation of `first` and `second`; 0 if either is empty or constant."""
    if not len(first) or not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1] ** 2)
