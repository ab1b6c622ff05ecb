"""The back-end stages that belong to one copy of the training rows."""

from collections.abc import Iterator
from functools import cached_property
from typing import override

import numpy as np

from quickwood.backends.base import BinMatrix, LeafFitter, ScoreUpdater, TreeLearner
from quickwood.backends.params import SamplingParams, TreeIndependence, TreeRequest
from quickwood.boosting.checkpoints import CheckpointLog
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.params import BoostingParams
from quickwood.boosting.state import RandomStream, TrainingState


def create_training_scores(state: TrainingState, dataset: Dataset, bins: BinMatrix) -> ScoreUpdater:
    """Return the margins at which the gradients of `dataset` are computed."""
    base_score = state.base_score[: state.objective.gradient_count]
    return state.session.create_score_updater(bins, base_score, dataset.offset)


class LeafLearner:
    """Margins, gradients and a leaf fitter: it fits leaf values to trees that others grow."""

    tree_learner: TreeLearner | None = None

    def __init__(
        self,
        state: TrainingState,
        dataset: Dataset,
        scores: ScoreUpdater,
        sampling: SamplingParams | None = None,
    ) -> None:
        self.state = state
        self.scores = scores
        labels = state.objective.encode_labels(dataset.labels)
        self.gradients = state.session.create_gradient_computer(
            state.objective, labels, scores, state.shard, sampling, state.group_exchange
        )

    @cached_property
    def leaf_fitter(self) -> LeafFitter:
        """Fits the leaves of the current tree of `scores`."""
        state = self.state
        return state.session.create_leaf_fitter(
            self.gradients, state.tree_params, self.tree_learner
        )

    def compute_gradients(self, round_index: int) -> None:
        """Compute the gradients for a round."""
        self.gradients.compute_gradients()


class StructureLearner(LeafLearner):
    """A `LeafLearner` that also samples rows and chooses splits.

    `is_exclusive` says that it grows the trees of every round, not just of some.
    """

    tree_learner: TreeLearner

    def __init__(
        self, state: TrainingState, dataset: Dataset, bins: BinMatrix, is_exclusive: bool
    ) -> None:
        params = state.params
        sampling = None
        if params.subsample < 1 or params.sampling == "bootstrap":
            sampling = SamplingParams(params.sampling, params.subsample, params.learning_rate)
        super().__init__(state, dataset, create_training_scores(state, dataset, bins), sampling)
        self.bins = bins
        self._independence = _get_tree_independence(params, len(state.tree_outputs), is_exclusive)
        self.tree_learner = state.session.create_tree_learner(
            self.gradients, state.tree_params, self._independence
        )
        # As in LightGBM, GOSS uses all rows at first, while gradients do not yet reflect the fit.
        self._first_sampled_round = (
            int(1 / params.learning_rate) if params.sampling == "goss" else 0
        )
        self._has_sampling = sampling is not None
        self._sample_seed = 0

    @override
    def compute_gradients(self, round_index: int) -> None:
        """Compute the gradients for a round, and draw its row sample."""
        if self._has_sampling and round_index >= self._first_sampled_round:
            self._sample_seed = self.state.seeds.get_seed(RandomStream.ROW_SAMPLE, round_index)
            self.gradients.compute_gradients(self._sample_seed)
        else:
            self.gradients.compute_gradients()

    def grow_tree(self, round_index: int, output: int, checkpoint: CheckpointLog | None) -> int:
        """Append a tree without leaf values for `output`, and return its index.

        With a `checkpoint`, the tree is loaded from it if possible, and otherwise saved to it.
        """
        tree_index = self.state.session.tree_count
        request = TreeRequest(
            output,
            self.state.seeds.get_seed(RandomStream.TREE, tree_index),
            self._sample_seed,
            self._get_random_strength(round_index),
        )
        if checkpoint is not None:
            return self._load_or_grow_tree(request, tree_index, checkpoint)
        if self._independence is TreeIndependence.NONE:
            return self.tree_learner.grow_tree(request)
        upcoming = self._iterate_upcoming_requests(request, round_index, tree_index)
        return self.tree_learner.grow_tree(request, upcoming)

    def _load_or_grow_tree(
        self, request: TreeRequest, tree_index: int, checkpoint: CheckpointLog
    ) -> int:
        digest = self.gradients.compute_digest()
        if (data := checkpoint.load_tree(tree_index, digest)) is not None:
            return self.tree_learner.load_tree(request.output, data)
        self.tree_learner.grow_tree(request)
        checkpoint.save_tree(tree_index, digest, self.tree_learner.dump_last_tree())
        return tree_index

    def _get_random_strength(self, round_index: int) -> float:
        """Return `random_strength`, which decays as in CatBoost.

        It is halved when `round_index * learning_rate` reaches `log(total_row_count)`.
        """
        params = self.state.params
        if not params.random_strength:
            return 0.0
        decay = self.state.shard.total_row_count * np.exp(-round_index * params.learning_rate)
        return params.random_strength * decay / (1 + decay)

    def _iterate_upcoming_requests(
        self, request: TreeRequest, round_index: int, tree_index: int
    ) -> Iterator[TreeRequest]:
        """Yield the requests of the trees after `tree_index` that do not depend on it."""
        outputs, seeds = self.state.tree_outputs, self.state.seeds
        spans_rounds = self._independence is TreeIndependence.ENSEMBLE
        end_round = self.state.params.n_estimators if spans_rounds else round_index + 1
        for next_index in range(tree_index + 1, end_round * len(outputs)):
            next_round, index_in_round = divmod(next_index, len(outputs))
            yield TreeRequest(
                outputs[index_in_round],
                seeds.get_seed(RandomStream.TREE, next_index),
                seeds.get_seed(RandomStream.ROW_SAMPLE, next_round),
                request.random_strength,
            )


def _get_tree_independence(
    params: BoostingParams, trees_per_round: int, is_exclusive: bool
) -> TreeIndependence:
    if params.boosting == "forest" and is_exclusive and not params.random_strength:
        return TreeIndependence.ENSEMBLE
    # Further Newton steps recompute the gradients between the trees of a round.
    if trees_per_round > 1 and params.newton_steps == 1:
        return TreeIndependence.ROUND
    return TreeIndependence.NONE
