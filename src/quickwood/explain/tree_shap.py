"""Exact path-dependent TreeSHAP for a booster, attributed to the columns behind its features."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from quickwood.backends.cpu.shap.solver import TreeShapSolver
from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import FeatureMatrix, get_shape
from quickwood.core.spilling import BYTES_PER_GIB, get_memory_limit

# For each feature of a booster, the input columns that it is derived from.
type SourceColumns = Sequence[Sequence[Hashable]]

_MAX_RESULT_MEMORY_FRACTION = 0.5  # the kernel and the caller need memory too


class TreeShapExplainer:
    """Computes the SHAP values of a booster's margins. Safe to call from several threads at once.

    Features with the same set of source columns form one player in the Shapley game, and that
    player's value is divided equally among those columns.

    Parameters
    ----------
    booster : Booster
    source_columns : sequence of length feature_count
        The names of the columns that each feature is derived from.
    columns : sequence of hashable
        All column names, in the order of the result.
    """

    def __init__(
        self, booster: Booster, source_columns: SourceColumns, columns: Sequence[Hashable]
    ) -> None:
        if booster.estimator_weights is not None:
            raise InputError(
                "AdaBoostRegressor has no SHAP values: it predicts the weighted median of its "
                "trees, which is not additive"
            )
        used_features, feature_indices = np.unique(booster.trees.feature, return_inverse=True)
        players: dict[frozenset[Hashable], int] = {}
        feature_players = [
            players.setdefault(frozenset(source_columns[feature]), len(players))
            for feature in used_features
        ]
        column_indices = {column: index for index, column in enumerate(columns)}
        self._output_count, self._column_count = booster.output_count, len(columns)
        self._create_solver = partial(
            TreeShapSolver,
            booster.trees,
            booster.base_score,
            split_players=np.array(feature_players, np.int32)[feature_indices],
            player_columns=[[column_indices[column] for column in player] for player in players],
            column_count=len(columns),
        )

    @cached_property
    def _solver(self) -> TreeShapSolver:
        return self._create_solver()

    @cached_property
    def _interaction_solver(self) -> TreeShapSolver:
        return self._create_solver(has_interactions=True)

    def compute_shap_values(
        self, matrix: FeatureMatrix, context: ExecutionContext = SERIAL_CONTEXT
    ) -> np.ndarray:
        """Return SHAP values that sum to the margins along the last axis.

        The shape is (row_count, column_count + 1) for one output, and otherwise
        (row_count, output_count, column_count + 1). The last column is the base value.
        """
        values = np.zeros((get_shape(matrix)[0], self._output_count, self._column_count + 1))
        values[:, :, -1] = self._solver.base_values
        self._solver.add_values(matrix, values, context)
        return values[:, 0] if self._output_count == 1 else values

    def compute_interaction_values(
        self,
        batches: Iterable[FeatureMatrix],
        row_count: int,
        context: ExecutionContext = SERIAL_CONTEXT,
    ) -> np.ndarray:
        """Return the SHAP interaction values of `batches`, which have `row_count` rows in all.

        The shape is (row_count, column_count, column_count), followed by output_count if there
        are several outputs. Summing over axis 2 gives the SHAP values.
        """
        shape = (row_count, self._output_count, self._column_count, self._column_count)
        _validate_result_size(*shape[:3])
        values, start = np.zeros(shape), 0
        for matrix in batches:
            end = start + get_shape(matrix)[0]
            self._interaction_solver.add_values(matrix, values[start:end], context)
            start = end
        return values[:, 0] if self._output_count == 1 else np.moveaxis(values, 1, -1)


def _validate_result_size(row_count: int, output_count: int, column_count: int) -> None:
    """Raise `InputError` if the interaction values would not fit in memory."""
    row_bytes = output_count * column_count**2 * np.dtype(np.float64).itemsize
    max_bytes = _MAX_RESULT_MEMORY_FRACTION * get_memory_limit()
    if row_count * row_bytes > max_bytes:
        max_row_count = int(max_bytes // row_bytes)
        advice = (
            f"pass at most {max_row_count:,} rows per call" if max_row_count else "use shap_values"
        )
        raise InputError(
            f"the interaction values of {row_count:,} rows and {column_count:,} columns need "
            f"{row_count * row_bytes / BYTES_PER_GIB:,.2f} GiB, but the limit is "
            f"{max_bytes / BYTES_PER_GIB:,.2f} GiB, half of the memory: {advice}"
        )


_EXPLAINER_CACHE: WeakKeyDictionary[Booster, TreeShapExplainer] = WeakKeyDictionary()


def get_cached_explainer(
    booster: Booster, get_columns: Callable[[], tuple[SourceColumns, Sequence[Hashable]]]
) -> TreeShapExplainer:
    """Return the explainer of `booster`, which is cached for the booster's lifetime.

    `get_columns` is called only on a cache miss, and returns (source_columns, columns).
    """
    explainer = _EXPLAINER_CACHE.get(booster)
    if explainer is None:
        explainer = _EXPLAINER_CACHE[booster] = TreeShapExplainer(booster, *get_columns())
    return explainer
