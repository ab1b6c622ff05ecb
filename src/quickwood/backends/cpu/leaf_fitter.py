"""The CPU implementation of `LeafFitter` and `LeafSolver`."""

from functools import cached_property

import numpy as np

from quickwood.backends.constants import NEWTON_TOLERANCE
from quickwood.backends.cpu.gradient_computer import CpuGradientComputer
from quickwood.backends.cpu.leaf_kernels import enforce_monotonicity
from quickwood.backends.cpu.leaf_quantiles import LeafQuantileSolver
from quickwood.backends.cpu.newton_solver import NewtonSolver
from quickwood.backends.params import TreeParams


class CpuLeafFitter:
    """Sets the leaf values of the current tree of `gradients.scores`.

    `leaf_extra_l2` is the tree learner's additional L2 penalty by leaf, or empty.
    """

    def __init__(
        self, gradients: CpuGradientComputer, params: TreeParams, leaf_extra_l2: np.ndarray
    ) -> None:
        self._gradients = gradients
        self._scores = gradients.scores
        self._params = params
        self._is_monotone = params.is_monotone
        self._pending_shrinkage = 1.0
        self._multipliers = np.empty(0, np.float32)
        if gradients.sampling and gradients.sampling.applies_to_leaf_values:
            self._multipliers = gradients.buffer.multipliers
        self._newton_solver = NewtonSolver(
            self._scores, gradients.buffer, params, leaf_extra_l2, self._multipliers
        )

    def fit_leaves(self, newton_steps: int = 1, shrinkage: float = 1.0) -> None:
        """Fit the current tree's leaves, enforce monotone constraints, and apply `shrinkage`."""
        self._pending_shrinkage = shrinkage
        self._gradients.objective.update_leaf_values(self, newton_steps)
        if self._is_monotone:
            self._enforce_monotonicity(self._get_leaf_values())
        if self._pending_shrinkage != 1:
            self._get_leaf_values()[:] *= self._pending_shrinkage

    def _get_leaf_values(self) -> np.ndarray:
        """Return a view of the current tree's values, with shape (leaf_count, values_per_leaf)."""
        return self._scores.trees.get_leaf_values(self._scores.tree_index)

    def solve_newton(self, step_count: int) -> None:
        """Take up to `step_count` regularized Newton steps from zero."""
        if step_count == 1 and not self._is_monotone:
            # The values are final, so the kernel shrinks them, which saves microseconds per tree.
            self._solve_step(self._pending_shrinkage)
            self._pending_shrinkage = 1.0
            return
        self._solve_step()
        if step_count > 1:
            self._refine_values(step_count - 1)

    def _solve_step(self, shrinkage: float = 1.0) -> None:
        self._newton_solver.solve_step(self._gradients.shard, shrinkage)
        if self._gradients.step_scales is not None:
            self._get_leaf_values()[:] *= self._get_step_scales()

    def _get_step_scales(self) -> np.ndarray | float:
        """Return the unit of the Newton steps of each of the current tree's outputs."""
        step_scales, trees = self._gradients.step_scales, self._scores.trees
        if step_scales is None:
            return 1.0
        first_output = trees.trees[self._scores.tree_index]["first_output"]
        return step_scales[first_output : first_output + trees.values_per_leaf]

    def _refine_values(self, step_count: int) -> None:
        """Take more Newton steps, each bounded by the previous step, or half of it on reversal.

        Each step is added to the margins temporarily, to get the gradients for the next one.
        """
        values = self._get_leaf_values()
        step = values.copy()
        applied_steps = np.zeros_like(values)
        step_scales = self._get_step_scales()
        tolerance = NEWTON_TOLERANCE * np.abs(step / step_scales).sum()
        for _ in range(step_count):
            self._scores.add_tree()
            applied_steps += step
            self._gradients.compute_gradients()
            self._solve_step()
            step_limit = np.abs(step) / (1 + (values * step < 0))
            values[:] = step = np.minimum(np.maximum(values, -step_limit), step_limit)
            if np.abs(step / step_scales).sum() <= tolerance:
                break
        values[:] = applied_steps
        self._scores.add_tree(-1.0)
        if values.shape[1] < self._gradients.buffer.output_count:
            # The round's next tree needs the gradients of the restored margins.
            self._gradients.compute_gradients()
        max_step = self._params.max_delta_step * step_scales
        values[:] = np.clip(applied_steps + step, -max_step, max_step)

    @cached_property
    def _target_columns(self) -> np.ndarray:
        # Quantiles of shards cannot be combined, so every worker gathers all rows.
        values = self._gradients.shard.allgather_rows(self._gradients.labels.values)
        return np.ascontiguousarray(values.T, np.float64)

    @cached_property
    def _quantile_solver(self) -> LeafQuantileSolver:
        return LeafQuantileSolver(self._target_columns[0], self._scores.pool)

    def solve_quantiles(self, levels: np.ndarray) -> None:
        """Set each leaf to the weighted quantile `levels[output]` of its rows' residuals."""
        scores, allgather_rows = self._scores, self._gradients.shard.allgather_rows
        solver, weights = self._quantile_solver, self._gradients.weight
        if weights is not None:
            solver.weights = allgather_rows(weights)
        if len(self._multipliers):
            solver.multipliers = allgather_rows(self._multipliers[: scores.row_count])
        leaf_indices = allgather_rows(scores.get_leaf_indices())
        first_output = scores.trees.trees[scores.tree_index]["first_output"]
        max_step = self._params.max_delta_step
        for output, values in enumerate(self._get_leaf_values().T, first_output):
            if len(self._target_columns) > 1:
                solver.target = self._target_columns[output]
            margins = allgather_rows(scores.output_margins[output])
            quantiles = solver.compute_quantiles(leaf_indices, len(values), margins, levels[output])
            values[:] = np.clip(quantiles, -max_step, max_step)

    def _enforce_monotonicity(self, values: np.ndarray) -> None:
        trees, tree_index = self._scores.trees, self._scores.tree_index
        splits = trees.splits[trees.trees[tree_index]["first_split"] :][: len(values) - 1]
        directions = self._params.monotone_constraints[splits["column"]]
        row_counts = trees.leaf_row_counts[trees.get_leaf_slice(tree_index)]
        for output_values in values.T:
            # Contiguous copies avoid compiling the kernel for a second array layout.
            clipped = output_values.copy()
            enforce_monotonicity(splits["leaf"].copy(), directions, row_counts, clipped)
            output_values[:] = clipped
