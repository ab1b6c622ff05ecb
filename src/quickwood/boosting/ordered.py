"""Ordered boosting, as in CatBoost: splits are chosen from gradients without target leakage."""

from dataclasses import replace
from typing import override

import numpy as np

from quickwood.backends.row_shard import RowShard
from quickwood.boosting.dataset import Dataset, PermutedMatrix
from quickwood.boosting.gbdt import GradientBoosting
from quickwood.boosting.learner import LeafLearner
from quickwood.boosting.state import RandomStream, TrainingState

# The first body has 1 row in a small dataset, and otherwise 1/50 of the rows, up to 100.
_MAX_SMALL_DATASET_ROWS = 500
_FIRST_BODY_DIVISOR = 50
_MAX_FIRST_BODY_SIZE = 100


class _SupportingModels:
    """Models on prefixes of a permutation, each twice as long as the previous one.

    A model's leaves are fitted to the first half of its prefix (the body). It supplies the margins
    of the second half (the tail), which therefore do not depend on the tail's targets.
    """

    def __init__(self, learner: LeafLearner, dataset: Dataset, order: np.ndarray) -> None:
        self._permuted_scores = learner.scores.permute_rows(order)
        self._models: list[tuple[LeafLearner, slice]] = []  # each with its tail
        body_size = 1
        if len(order) > _MAX_SMALL_DATASET_ROWS:
            body_size = min(_MAX_FIRST_BODY_SIZE, len(order) // _FIRST_BODY_DIVISOR)
        while body_size < len(order):
            prefix = dataset.take_labels(order[: 2 * body_size])
            model = self._create_model(learner.state, prefix, body_size)
            self._models.append((model, slice(body_size, 2 * body_size)))
            body_size *= 2

    def _create_model(self, state: TrainingState, prefix: Dataset, body_size: int) -> LeafLearner:
        """Return a learner of `prefix` in which the rows after `body_size` have zero weight."""
        row_count = len(prefix.target)
        weight = np.ones(row_count) if prefix.weight is None else prefix.weight.copy()
        weight[body_size:] = 0
        scores = self._permuted_scores.create_prefix(row_count, state.base_score, prefix.offset)
        prefix_state = replace(state, shard=RowShard(0, row_count))
        return LeafLearner(prefix_state, replace(prefix, weight=weight), scores)

    def fit_tree(self, shrinkage: float) -> None:
        """Add the learner's current tree to every model, and update the learner's margins."""
        self._permuted_scores.gather_leaves()
        for model, tail in self._models:
            model.gradients.compute_gradients()
            model.leaf_fitter.fit_leaves()
            model.scores.add_tree(shrinkage)
            self._permuted_scores.scatter_margins(model.scores, tail)


class OrderedBoosting(GradientBoosting):
    """Gives each structure learner margins from supporting models that exclude the row itself."""

    def __init__(self, state: TrainingState, dataset: Dataset) -> None:
        permutations = dataset.permutations or [PermutedMatrix(dataset.matrix)]
        super().__init__(state, replace(dataset, permutations=permutations))
        rng = np.random.default_rng(state.seeds.get_seed(RandomStream.ROW_ORDER, 0))
        self._supporting_models: dict[LeafLearner, _SupportingModels] = {}
        for learner, permutation in zip(self.structure_learners, permutations, strict=True):
            order = permutation.order
            if order is None:
                order = rng.permutation(len(dataset.target))
            self._supporting_models[learner] = _SupportingModels(learner, dataset, order)

    @override
    def _fit_tree(self, learner: LeafLearner, shrinkage: float) -> None:
        if learner is self.primary_learner:
            super()._fit_tree(learner, shrinkage)
        else:
            self._supporting_models[learner].fit_tree(shrinkage)
            self.state.timer.record_lap("leaf_values")
