"""DART: gradient boosting with dropout of earlier rounds."""

from collections.abc import Sequence
from typing import override

import numpy as np

from quickwood.backends.base import ScoreUpdater
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.gbdt import GradientBoosting
from quickwood.boosting.state import RandomStream, TrainingState

_MAX_EXPECTED_DROPS = 50


class DartBoosting(GradientBoosting):
    """Fits each round with a random subset of the earlier rounds removed from the margins.

    With `k` dropped rounds, the new round is scaled by `learning_rate / (k + c)` and the dropped
    rounds by `k / (k + c)`. XGBoost has `c = learning_rate` and drops rounds uniformly. LightGBM
    has `c = 1` and drops a round in proportion to its current scale.

    Stored leaf values are not rescaled, so that the model after any earlier round can be recovered
    by `get_round_weights`.
    """

    def __init__(self, state: TrainingState, dataset: Dataset) -> None:
        super().__init__(state, dataset)
        # For each round, the rounds that it dropped and the factor that it applied to them.
        self._dropouts: list[tuple[np.ndarray, float]] = []
        self._round_scales = np.empty(0)  # each round's shrinkage times its factors so far
        self._is_lightgbm_variant = self.params.dart_variant == "lightgbm"

    @override
    def add_round(self, round_index: int) -> bool:
        dropped_rounds = self._draw_dropped_rounds(round_index)
        drop_count, learning_rate = len(dropped_rounds), self.params.learning_rate
        denominator = drop_count + (1 if self._is_lightgbm_variant else learning_rate)
        rescale_factor = drop_count / denominator
        shrinkage = learning_rate / denominator if drop_count else learning_rate
        if drop_count:
            weights = self.get_round_weights(round_index)[dropped_rounds]
            training_scores = [learner.scores for learner in self.learners]
            self._add_weighted_rounds(training_scores, dropped_rounds, -weights)
            self._add_trees(round_index, shrinkage)
            self._add_weighted_rounds(training_scores, dropped_rounds, weights * rescale_factor)
            self._add_weighted_rounds(
                self.eval_scores, dropped_rounds, weights * (rescale_factor - 1)
            )
        else:
            self._add_trees(round_index, shrinkage)
        self._dropouts.append((dropped_rounds, rescale_factor))
        self._round_scales[dropped_rounds] *= rescale_factor
        self._round_scales = np.append(self._round_scales, shrinkage)
        return True

    def _draw_dropped_rounds(self, round_index: int) -> np.ndarray:
        rng = np.random.default_rng(self.state.seeds.get_seed(RandomStream.DROPOUT, round_index))
        drop_rate = min(self.params.drop_rate, _MAX_EXPECTED_DROPS / max(round_index, 1))
        relative_rates = np.ones(round_index)
        if self._is_lightgbm_variant and round_index:
            relative_rates = self._round_scales / self._round_scales.mean()
        is_dropped = rng.random(round_index) < drop_rate * relative_rates
        uses_dropout = rng.random() >= self.params.skip_drop
        return np.flatnonzero(is_dropped & uses_dropout)

    def _add_weighted_rounds(
        self, score_updaters: Sequence[ScoreUpdater], round_indices: np.ndarray, factors: np.ndarray
    ) -> None:
        """Add the trees of each of `round_indices`, times its factor, to all `score_updaters`."""
        trees_per_round = len(self.state.tree_outputs)
        for scores in score_updaters:
            for round_index, factor in zip(round_indices.tolist(), factors.tolist(), strict=True):
                first_tree = round_index * trees_per_round
                for tree_index in range(first_tree, first_tree + trees_per_round):
                    scores.route_rows(tree_index)
                    scores.add_tree(factor)
        self.state.timer.record_lap("score_update")

    @override
    def get_round_weights(self, round_count: int) -> np.ndarray:
        weights = np.ones(round_count)
        for dropped_rounds, rescale_factor in self._dropouts[:round_count]:
            weights[dropped_rounds] *= rescale_factor
        return weights
