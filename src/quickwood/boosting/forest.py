"""Random forests: the mean of trees that are each fitted to the target."""

from typing import override

from quickwood.backends.base import ScoreUpdater
from quickwood.boosting.gbdt import GradientBoosting
from quickwood.boosting.learner import LeafLearner


class RandomForest(GradientBoosting):
    """Never updates the learners' margins, so every round sees the same gradients."""

    @override
    def track_training_scores(self) -> ScoreUpdater:
        state = self.state
        scores = state.session.create_score_updater(
            self.bins, state.base_score, self.dataset.offset
        )
        self.eval_scores.append(scores)
        return scores

    @override
    def _fit_tree(self, learner: LeafLearner, shrinkage: float) -> None:
        learner.leaf_fitter.fit_leaves()
        self.state.timer.record_lap("leaf_values")

    @override
    def get_ensemble_scale(self, round_count: int) -> float:
        return 1 / round_count
