"""Preparing an ensemble for the TreeSHAP kernel, and running the kernel on batches of rows."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from quickwood.backends.cpu.shap.interactions import (
    ATTRIBUTION_DTYPE,
    attribute_interactions,
    find_player_pairs,
)
from quickwood.backends.cpu.shap.kernel import (
    BATCH_LANES,
    SHAP_KERNELS,
    SMALL_BATCH_LANES,
    TRAVERSAL_DTYPE,
    ShapJob,
    ShapModel,
)
from quickwood.backends.cpu.shap.paths import compute_tree_paths
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import FeatureMatrix, is_sparse, to_host
from quickwood.core.ragged import compute_offsets
from quickwood.jit.spans import allocate_aligned, round_up
from quickwood.jit.thread_pool import ThreadPool
from quickwood.tree.ensemble import TreeEnsemble

# The unit of work is one quadrature point at one split, for one vector of rows.
_MIN_WORK_PER_THREAD = 1 << 16
_MAX_WORK_PER_CALL = 1 << 25  # return to Python this often, to handle KeyboardInterrupt
_MAX_INPUTS_PER_CALL = 1 << 21  # bounds the memory of the transposed input
_LEVEL_ALIGNMENT = 8  # keeps the stacks of different threads in different cache lines


class TreeShapSolver:
    """Computes exact path-dependent Shapley values. Safe to call from several threads at once.

    Parameters
    ----------
    ensemble : TreeEnsemble
    base_score : ndarray of shape (output_count,)
    split_players : ndarray of shape (split_count,)
        The player that each split's feature belongs to.
    player_columns : sequence of sequence of int
        The result columns among which each player's value is divided equally.
    column_count : int
        Number of result columns, excluding the base value.
    has_interactions : bool, default=False
        Whether the result of a row and output is the flat matrix of its interaction values,
        instead of its Shapley values and the base value.

    Attributes
    ----------
    base_values : ndarray of shape (output_count,)
        The expected margins.
    """

    def __init__(
        self,
        ensemble: TreeEnsemble,
        base_score: np.ndarray,
        split_players: np.ndarray,
        player_columns: Sequence[Sequence[int]],
        column_count: int,
        has_interactions: bool = False,
    ) -> None:
        self._used_features, split_features = np.unique(ensemble.feature, return_inverse=True)
        nodes, leaf_probabilities = compute_tree_paths(ensemble, split_features, split_players)
        traversals, points, weights = _plan_traversals(ensemble, nodes)
        if has_interactions:
            pairs, pair_indices = find_player_pairs(nodes, len(player_columns))
            attributions = attribute_interactions(player_columns, pairs, column_count)
        else:
            pairs, pair_indices = np.empty((2, 0)), np.empty(0, np.int32)
            attributions = _attribute_players(player_columns)
        max_point_count = int(traversals["point_count"].max(initial=0))
        self.base_values = base_score + _compute_expected_margins(
            ensemble, leaf_probabilities, len(base_score)
        )
        self._work_per_vector = len(nodes) * ensemble.values_per_leaf * max_point_count + 1
        self._work_per_vector += pairs.size * len(base_score)
        self._idle_jobs: dict[int, list[ShapJob]] = {lanes: [] for lanes in SHAP_KERNELS}
        self._model = ShapModel(
            nodes=nodes,
            traversals=traversals,
            attributions=attributions,
            pair_indices=pair_indices,
            category_sets=np.ascontiguousarray(ensemble.category_sets),
            leaf_values=np.ascontiguousarray(ensemble.values),
            quadrature_points=points,
            quadrature_weights=weights,
            values_per_leaf=ensemble.values_per_leaf,
            feature_count=len(self._used_features),
            player_count=len(player_columns),
            accumulator_count=len(player_columns) + pairs.shape[1],
            output_count=len(base_score),
            column_count=column_count**2 if has_interactions else column_count + 1,
            level_count=round_up(nodes["level"].max(initial=0) + 2, _LEVEL_ALIGNMENT),
            max_point_count=max_point_count,
        )

    def add_values(
        self, matrix: FeatureMatrix, results: np.ndarray, context: ExecutionContext
    ) -> None:
        """Add the values of each row and output to `results`, which must be C-contiguous."""
        matrix = to_host(matrix)
        if is_sparse(matrix):
            matrix = matrix.tocsr()[:, self._used_features]
        if 0 < len(results) <= BATCH_LANES:
            self._explain_small_batch(matrix, results)
        else:
            self._explain_in_parallel(matrix, results, context)

    def _explain_small_batch(self, matrix: FeatureMatrix, results: np.ndarray) -> None:
        """Explain one vector of rows with a reused job: setup would dominate for small trees."""
        row_count = len(results)
        lanes = SMALL_BATCH_LANES if row_count <= SMALL_BATCH_LANES else BATCH_LANES
        try:
            job = self._idle_jobs[lanes].pop()
        except IndexError:
            job = ShapJob(self._model, 1, lanes)
        job.results = results
        job.row_count = row_count
        job.inputs = self._transpose_inputs(matrix, 0, row_count, lanes)
        SHAP_KERNELS[lanes].call(job.address, 0, 0)
        self._idle_jobs[lanes].append(job)

    def _explain_in_parallel(
        self, matrix: FeatureMatrix, results: np.ndarray, context: ExecutionContext
    ) -> None:
        vector_count = -(-len(results) // BATCH_LANES)
        max_useful_threads = vector_count * self._work_per_vector // _MIN_WORK_PER_THREAD
        thread_count = max(1, min(context.thread_count, vector_count, max_useful_threads))
        vectors_per_call = min(
            _MAX_WORK_PER_CALL // self._work_per_vector,
            _MAX_INPUTS_PER_CALL // (BATCH_LANES * self._model.feature_count + 1),
        )
        rows_per_call = BATCH_LANES * round_up(vectors_per_call + 1, thread_count)
        with ThreadPool(thread_count) as pool:
            job = ShapJob(self._model, thread_count)
            for first_row in range(0, len(results), rows_per_call):
                job.results = results[first_row : first_row + rows_per_call]
                job.row_count = len(job.results)
                job.inputs = self._transpose_inputs(matrix, first_row, job.row_count, BATCH_LANES)
                pool.run_parallel(SHAP_KERNELS[BATCH_LANES], job, len(job.inputs))

    def _transpose_inputs(
        self, matrix: FeatureMatrix, first_row: int, row_count: int, lanes: int
    ) -> np.ndarray:
        """Return the used features of a range of rows, as (vector_count, feature_count, lanes).

        A sparse `matrix` must already be restricted to the used features.
        """
        rows = slice(first_row, first_row + row_count)
        feature_count = len(self._used_features)
        padded = np.zeros((round_up(row_count, lanes), feature_count))
        if isinstance(matrix, list):
            for index, feature in enumerate(self._used_features):
                padded[:row_count, index] = matrix[feature][rows]
        elif is_sparse(matrix):
            padded[:row_count] = matrix[rows].toarray()
        else:
            padded[:row_count] = matrix[rows, self._used_features]
        vector_count = len(padded) // lanes
        inputs = allocate_aligned(padded.size, np.float64)
        inputs = inputs.reshape(vector_count, feature_count, lanes)
        inputs[:] = padded.reshape(vector_count, lanes, feature_count).transpose(0, 2, 1)
        return inputs


def _attribute_players(player_columns: Sequence[Sequence[int]]) -> np.ndarray:
    """Return attributions that divide each player's value equally among its columns."""
    attributions = [
        (player, column, 1 / len(columns))
        for player, columns in enumerate(player_columns)
        for column in columns
    ]
    return np.array(attributions, ATTRIBUTION_DTYPE)


@cache
def _compute_quadrature_rule(point_count: int) -> np.ndarray:
    """Return the Gauss-Legendre points in (0, 1) and their weights, as (2, point_count)."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return np.array([(points + 1) / 2, weights / 2])


def _plan_traversals(
    ensemble: TreeEnsemble, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one traversal per tree and nonzero output, and the quadrature points and weights."""
    has_nonzero_values = np.logical_or.reduceat(ensemble.values != 0, ensemble.leaf_offsets[:-1])
    trees, value_indices = np.nonzero(has_nonzero_values & (ensemble.split_counts > 0)[:, None])
    max_player_counts = np.maximum.reduceat(
        np.append(nodes["player_count"], 0), ensemble.split_offsets[:-1]
    )
    point_counts, rule_indices = np.unique((max_player_counts[trees] + 1) // 2, return_inverse=True)
    traversals = np.zeros(len(trees), TRAVERSAL_DTYPE)
    traversals["first_split"] = ensemble.split_offsets[trees]
    first_values = ensemble.leaf_offsets[trees] * ensemble.values_per_leaf
    traversals["first_value"] = first_values + value_indices
    traversals["output"] = ensemble.first_output[trees] + value_indices
    traversals["point_count"] = point_counts[rule_indices]
    traversals["first_point"] = compute_offsets(point_counts)[rule_indices]
    rules = map(_compute_quadrature_rule, point_counts.tolist())
    points, weights = np.hstack([np.empty((2, 0)), *rules])
    return traversals, points, weights


def _compute_expected_margins(
    ensemble: TreeEnsemble, leaf_probabilities: np.ndarray, output_count: int
) -> np.ndarray:
    """Return the expected sum of the trees when no feature is known, for each output."""
    weighted_values = ensemble.values * leaf_probabilities[:, None]
    tree_means = np.add.reduceat(weighted_values, ensemble.leaf_offsets[:-1])
    outputs = ensemble.first_output[:, None] + np.arange(ensemble.values_per_leaf)
    return np.bincount(outputs.ravel(), tree_means.ravel(), output_count)
