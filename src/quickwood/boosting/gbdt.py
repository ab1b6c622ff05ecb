"""Plain gradient boosting (GBDT), which is also the base class of the other methods."""

import numpy as np

from quickwood.backends.base import ScoreUpdater
from quickwood.boosting.checkpoints import CheckpointLog
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.learner import LeafLearner, StructureLearner, create_training_scores
from quickwood.boosting.state import RandomStream, TrainingState


class GradientBoosting:
    """Adds trees that are fitted to the gradients of the current margins.

    If the dataset has permutations, a randomly chosen one grows each round's trees, and every
    permutation refits the leaves to update its own margins.

    Attributes
    ----------
    primary_learner : LeafLearner
        The learner of `dataset.matrix`, whose leaf values are kept.
    structure_learners : list of StructureLearner
        One per permutation, or just `primary_learner` if there are none.
    eval_scores : list of ScoreUpdater
        Further margins to keep equal to the unscaled sum of the trees.
    checkpoint : CheckpointLog or None
    """

    def __init__(self, state: TrainingState, dataset: Dataset) -> None:
        self.state = state
        self.params = state.params
        self.dataset = dataset
        self.eval_scores: list[ScoreUpdater] = []
        self.checkpoint: CheckpointLog | None = None
        self.bins = state.session.build_bin_matrix(dataset.matrix)
        self.primary_learner: LeafLearner
        if dataset.permutations:
            is_exclusive = len(dataset.permutations) == 1
            self.structure_learners = [
                StructureLearner(
                    state, dataset, state.session.build_bin_matrix(permutation.matrix), is_exclusive
                )
                for permutation in dataset.permutations
            ]
            scores = create_training_scores(state, dataset, self.bins)
            self.primary_learner = LeafLearner(state, dataset, scores)
            # Each learner overwrites the leaf values, so the primary one must be last.
            self.learners = [*self.structure_learners, self.primary_learner]
        else:
            self.primary_learner = StructureLearner(state, dataset, self.bins, is_exclusive=True)
            self.structure_learners = [self.primary_learner]
            self.learners = [self.primary_learner]

    def track_training_scores(self) -> ScoreUpdater:
        """Return margins of the training rows that are updated like `eval_scores`."""
        return self.primary_learner.scores

    def add_round(self, round_index: int) -> bool:
        """Add one round of trees. Return False, without adding any, if training has converged."""
        self._add_trees(round_index, self.params.learning_rate)
        return True

    def _add_trees(self, round_index: int, shrinkage: float) -> None:
        timer, rates = self.state.timer, self.params.target_rates
        structure_learner = self._choose_structure_learner(round_index)
        for learner in self.learners:
            learner.compute_gradients(round_index)
        timer.record_lap("gradients")
        for output in self.state.tree_outputs:
            tree_index = structure_learner.grow_tree(round_index, output, self.checkpoint)
            timer.start_lap()  # the tree learner times its own stages
            for learner in self.learners:
                learner.scores.route_rows(tree_index)
                timer.record_lap("score_update")
                self._fit_tree(learner, shrinkage * rates[output] if rates else shrinkage)
            self._update_eval_scores(tree_index, 1.0)

    def _choose_structure_learner(self, round_index: int) -> StructureLearner:
        if len(self.structure_learners) == 1:
            return self.structure_learners[0]
        seed = self.state.seeds.get_seed(RandomStream.PERMUTATION_CHOICE, round_index)
        return self.structure_learners[seed % len(self.structure_learners)]

    def _fit_tree(self, learner: LeafLearner, shrinkage: float) -> None:
        """Fit the current tree's leaves to the rows of `learner`, and update their margins."""
        # Further Newton steps are not worth their cost for margins that only choose splits.
        newton_steps = self.params.newton_steps if learner is self.primary_learner else 1
        learner.leaf_fitter.fit_leaves(newton_steps, shrinkage)
        self.state.timer.record_lap("leaf_values")
        learner.scores.add_tree()

    def _update_eval_scores(self, tree_index: int, factor: float) -> None:
        for scores in self.eval_scores:
            scores.route_rows(tree_index)
            scores.add_tree(factor)
        self.state.timer.record_lap("score_update")

    def get_ensemble_scale(self, round_count: int) -> float:
        """Return the factor that turns `eval_scores` into the model after `round_count` rounds."""
        return 1.0

    def get_round_weights(self, round_count: int) -> np.ndarray:
        """Return the factor on each round's leaf values in the model after `round_count` rounds."""
        return np.full(round_count, self.get_ensemble_scale(round_count))

    def get_estimator_weights(self, round_count: int) -> np.ndarray | None:
        """Return the tree weights if the model is a weighted median of trees, and else None."""
        return None
