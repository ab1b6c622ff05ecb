"""AdaBoost: SAMME for classification and AdaBoost.R2 for regression."""

import math
from dataclasses import replace
from typing import override

import numpy as np

from quickwood.boosting.dataset import Dataset
from quickwood.boosting.forest import RandomForest
from quickwood.boosting.state import TrainingState

_MIN_SAMPLE_WEIGHT = 1e-30  # relative to a mean of 1; avoids slow or zero float32 subnormals


class AdaBoost(RandomForest):
    """Fits every tree to the target, as a forest does, but reweights the rows after each one.

    The sample weights are updated on the host, so each round synchronizes with the device.
    """

    def __init__(self, state: TrainingState, dataset: Dataset) -> None:
        if dataset.weight is None:
            self._sample_weights = np.ones(len(dataset.target))
        else:
            self._sample_weights = dataset.weight / dataset.weight.mean()
        super().__init__(state, replace(dataset, weight=self._sample_weights, permutations=()))
        self._estimator_weights: list[float] = []
        self._has_converged = False

    @override
    def add_round(self, round_index: int) -> bool:
        if self._has_converged:
            return False
        session, class_count = self.state.session, self.params.classes
        tree_index = self._add_weighted_tree(round_index)
        values = session.get_leaf_values(tree_index)
        leaf_indices = self.primary_learner.scores.get_leaf_indices()
        if class_count:
            leaf_classes = values.argmax(axis=1) if class_count > 2 else values[:, 0] > 0.5
            sample_errors = leaf_classes.take(leaf_indices) != self.dataset.target
        else:
            sample_errors = self._compute_regression_errors(values[:, 0].take(leaf_indices))

        error = (self._sample_weights * sample_errors).mean()
        odds = (1 - error) * max(class_count - 1, 1) / error if error > 0 else math.inf
        if odds <= 1 and round_index > 0:  # the tree is no better than random guessing
            return False
        self._has_converged = not 1 < odds < math.inf
        estimator_weight = (
            1.0 if self._has_converged else self.params.learning_rate * math.log(odds)
        )
        self._estimator_weights.append(estimator_weight)
        self._sample_weights *= np.exp(estimator_weight * (sample_errors - 1.0))
        self._sample_weights /= self._sample_weights.mean()
        self.state.timer.record_lap("gradients")

        if class_count:
            votes = _encode_votes(leaf_classes, class_count)
            session.set_leaf_values(tree_index, votes * estimator_weight)
            self._update_eval_scores(tree_index, 1.0)
        else:  # evaluation approximates the weighted median of AdaBoost.R2 by the weighted mean
            self._update_eval_scores(tree_index, estimator_weight)
        return True

    def _add_weighted_tree(self, round_index: int) -> int:
        """Grow and fit a tree with the current sample weights, and return its index."""
        learner, timer = self.structure_learners[0], self.state.timer
        learner.gradients.set_weights(np.maximum(self._sample_weights, _MIN_SAMPLE_WEIGHT))
        learner.compute_gradients(round_index)
        timer.record_lap("gradients")
        tree_index = learner.grow_tree(round_index, 0, self.checkpoint)
        timer.start_lap()  # the tree learner times its own stages
        learner.scores.route_rows(tree_index)
        timer.record_lap("score_update")
        self._fit_tree(learner, 1.0)
        return tree_index

    def _compute_regression_errors(self, tree_predictions: np.ndarray) -> np.ndarray:
        """Return each row's `adaboost_loss`, from 0 to 1."""
        initial_margins = self.primary_learner.scores.to_host()
        errors = np.abs(self.dataset.target - initial_margins - tree_predictions)
        errors /= errors.max() or 1
        match self.params.adaboost_loss:
            case "linear":
                return errors
            case "square":
                return errors**2
            case _:
                return -np.expm1(-errors)

    @override
    def get_ensemble_scale(self, round_count: int) -> float:
        return 1 / sum(self._estimator_weights[:round_count])

    @override
    def get_round_weights(self, round_count: int) -> np.ndarray:
        if self.params.classes:
            return super().get_round_weights(round_count)
        return np.ones(round_count)

    @override
    def get_estimator_weights(self, round_count: int) -> np.ndarray | None:
        return None if self.params.classes else np.array(self._estimator_weights[:round_count])


def _encode_votes(leaf_classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return leaf values that vote for `leaf_classes`, scaled like scikit-learn's margins."""
    if class_count <= 2:
        return np.where(leaf_classes, 2.0, -2.0)[:, None]
    is_chosen = leaf_classes[:, None] == np.arange(class_count)
    return np.where(is_chosen, 1, -1 / (class_count - 1)) / (class_count - 1)
