"""Matching of LightGBM's `pandas_categorical` lists to columns.

A file lists the categories of each pandas categorical column in column order, but not which
columns those are. An ordered one is even stored as numeric. The range of codes that each column
had in training, its entry in `feature_infos`, identifies them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.importing.fields import read_floats

_CATEGORICAL_SCORE = 4  # outweighs the one point for a range that equals the list's
_MAX_COMPARISONS = 1 << 22
_REMEDY = "pass `categories` with every pandas categorical column"


def is_categorical_info(info: str) -> bool:
    """Return whether an entry of `feature_infos` lists codes, instead of "[min:max]" or "none"."""
    return info != "none" and not info.startswith("[")


def assign_category_lists(
    category_lists: list[list[Any]], infos: Sequence[str], declared_columns: Sequence[str]
) -> dict[int, list[Any]]:
    """Return the lists by column, if one order-preserving assignment fits `infos` best.

    `declared_columns` are the indices in the parameter `categorical_feature`.
    """
    declared, max_codes = set(declared_columns), np.array(list(map(_find_max_code, infos)))
    is_categorical = np.array(
        [is_categorical_info(info) or str(index) in declared for index, info in enumerate(infos)]
    )
    columns = np.flatnonzero(np.isfinite(max_codes))
    if len(category_lists) * len(columns) > _MAX_COMPARISONS:
        raise InputError(f"pandas_categorical has too many lists to match: {_REMEDY}")
    last_codes = np.array([len(categories) - 1 for categories in category_lists])[:, None]
    scores = _CATEGORICAL_SCORE * is_categorical[columns] + (max_codes[columns] == last_codes)
    scores = np.where(max_codes[columns] <= last_codes, scores, -np.inf)

    # The best total score of the assignments that include each pair of a list and a column.
    totals = scores + _score_prefixes(scores) + _score_prefixes(scores[::-1, ::-1])[::-1, ::-1]
    best_total = totals.max(initial=-np.inf)
    if best_total == -np.inf:
        raise InputError(f"pandas_categorical does not match feature_infos: {_REMEDY}")
    assignment = {}
    for categories, list_totals in zip(category_lists, totals, strict=True):
        candidates = columns[list_totals == best_total].tolist()
        if len(candidates) > 1:
            raise InputError(
                f"the file does not determine which of the columns {candidates!r:.60} has the "
                f"categories {categories!r:.60}: {_REMEDY}"
            )
        assignment[candidates[0]] = categories
    return assignment


def _find_max_code(info: str) -> float:
    """Return a column's largest code, -1 if it is unknown, or infinity if it holds no codes."""
    if info == "none":
        return -1
    values = read_floats(info.strip("[]").split(":"), "feature_infos")
    holds_codes = is_categorical_info(info) or (values == np.abs(np.floor(values))).all()
    return float(values.max()) if holds_codes else np.inf


def _score_prefixes(scores: np.ndarray) -> np.ndarray:
    """Return, for list i at column j, the best score of the earlier lists at earlier columns."""
    prefixes = np.full(scores.shape, -np.inf)
    prefixes[0] = 0
    for index in range(1, len(scores)):
        prefixes[index, 1:] = np.maximum.accumulate(prefixes[index - 1] + scores[index - 1])[:-1]
    return prefixes
