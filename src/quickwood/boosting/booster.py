"""A trained model on a numeric matrix: a base score, a sum of trees and a link function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quickwood.backends.base import Predictor, get_backend
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import FeatureMatrix, get_shape, take_rows
from quickwood.objectives.links import LINKS
from quickwood.serialization import register_record, require_indices, require_valid
from quickwood.tree.ensemble import TreeEnsemble

_MAX_LEAVES_PER_BATCH = 1 << 22  # rows times trees; bounds the memory of the weighted median
_MULTI_OUTPUT_LINKS = ("softmax", "sorted")
_MAX_FEATURE_COUNT = (1 << 31) - 1


@register_record("booster")
@dataclass(frozen=True, eq=False)
class Booster:
    """A trained tree ensemble. It is immutable, and safe to use from several threads.

    Attributes
    ----------
    trees : TreeEnsemble
    base_score : ndarray of shape (output_count,)
        The margin before the first tree.
    link : str
        The key in `LINKS` of the function from margins to predictions.
    feature_count : int
        Number of columns of the input matrix.
    metric : str, default=""
        Name of the metric in `eval_history`.
    eval_history : dict of str to ndarray of shape (round_count,), default={}
        The metric after each round, for each evaluation set. With several metrics, each is also
        under the key "set:metric".
    estimator_weights : ndarray of shape (tree_count,) or None, default=None
        If set, the margin is the weighted median of the trees instead of their sum (AdaBoost.R2).
    rounds_after_best : int, default=0
        The number of kept rounds that follow the best one on the last evaluation set.
    """

    trees: TreeEnsemble
    base_score: NDArray[np.float64]
    link: str
    feature_count: int
    metric: str = ""
    eval_history: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    estimator_weights: NDArray[np.float64] | None = None
    rounds_after_best: int = 0

    def validate_fields(self) -> None:
        """Raise `InputError` unless the fields are consistent with each other."""
        trees, output_count = self.trees, self.output_count
        require_valid(self.link in LINKS, f"unknown link {self.link!r}")
        min_output_count = 2 if self.link in _MULTI_OUTPUT_LINKS else 1
        require_valid(
            output_count >= min_output_count,
            f"link {self.link!r} needs at least {min_output_count} outputs, got {output_count}",
        )
        require_valid(
            trees.values_per_leaf in (1, output_count),
            f"leaves must have 1 or {output_count} values, got {trees.values_per_leaf}",
        )
        require_valid(
            np.isfinite(self.base_score).all(), f"base_score must be finite, got {self.base_score}"
        )
        require_valid(
            0 <= self.feature_count <= _MAX_FEATURE_COUNT,
            f"feature_count must be from 0 to {_MAX_FEATURE_COUNT}, got {self.feature_count}",
        )
        require_indices(trees.feature, self.feature_count, "a split's feature is")
        require_indices(
            trees.first_output, output_count - trees.values_per_leaf + 1, "a tree's first_output is"
        )
        if self.estimator_weights is not None:
            require_valid(
                len(self.estimator_weights) == len(trees) > 0 and output_count == 1,
                "estimator_weights needs one weight per tree and one output, got "
                f"{len(self.estimator_weights)} weights, {len(trees)} trees "
                f"and {output_count} outputs",
            )

    def __getstate__(self) -> dict[str, object]:
        # Predictors hold memory addresses, so they are rebuilt after unpickling.
        return {name: value for name, value in vars(self).items() if name != "_predictors"}

    @cached_property
    def _predictors(self) -> dict[str, Predictor]:
        """The predictors created so far, by device."""
        return {}

    @property
    def output_count(self) -> int:
        """The number of margins per row."""
        return len(self.base_score)

    @property
    def trees_per_round(self) -> int:
        """The number of trees per boosting round: one per output, or 1 with vector leaves."""
        return self.output_count // self.trees.values_per_leaf

    @property
    def round_count(self) -> int:
        """The number of boosting rounds."""
        return len(self.trees) // self.trees_per_round

    @property
    def learning_curves(self) -> dict[str, NDArray[np.float64]]:
        """The values of `metric` alone, by evaluation set."""
        return {name: values for name, values in self.eval_history.items() if ":" not in name}

    def with_history(self, other: "Booster") -> Self:
        """Return this booster with the evaluation results of `other`."""
        return replace(
            self,
            metric=other.metric,
            eval_history=other.eval_history,
            rounds_after_best=other.rounds_after_best,
        )

    def predict_raw(
        self, matrix: FeatureMatrix, context: ExecutionContext = SERIAL_CONTEXT
    ) -> np.ndarray:
        """Return margins of shape (row_count,) for one output, else (row_count, output_count)."""
        predictor = self._get_predictor(matrix, context)
        if self.estimator_weights is not None:
            return self._predict_weighted_median(matrix, context, self.estimator_weights)
        margins = predictor.predict_margins(matrix, context)
        return margins[:, 0] if len(self.base_score) == 1 else margins

    def predict(
        self, matrix: FeatureMatrix, context: ExecutionContext = SERIAL_CONTEXT
    ) -> np.ndarray:
        """Apply the link to `predict_raw`. A binary classifier gives the probability of class 1."""
        return LINKS[self.link](self.predict_raw(matrix, context))

    def predict_leaves(
        self, matrix: FeatureMatrix, context: ExecutionContext = SERIAL_CONTEXT
    ) -> np.ndarray:
        """Return the leaf index of each row in each tree, of shape (row_count, tree_count)."""
        return self._get_predictor(matrix, context).predict_leaves(matrix, context)

    def staged_predict_raw(
        self, matrix: FeatureMatrix, context: ExecutionContext = SERIAL_CONTEXT
    ) -> Iterator[np.ndarray]:
        """Yield the margins after each round, in the shape of `predict_raw`."""
        trees = self.trees
        if self.estimator_weights is not None:
            for tree_count in range(1, len(trees) + 1):
                weights = self.estimator_weights[:tree_count]
                yield self._predict_weighted_median(matrix, context, weights)
            return
        leaves = self.predict_leaves(matrix, context)
        margins = np.tile(self.base_score, (len(leaves), 1))
        for tree, first_output in enumerate(trees.first_output):
            values = trees.values[trees.leaf_offsets[tree] + leaves[:, tree]]
            margins[:, first_output : first_output + trees.values_per_leaf] += values
            if (tree + 1) % self.trees_per_round == 0:
                yield margins[:, 0].copy() if self.output_count == 1 else margins.copy()

    def compute_feature_gains(self) -> np.ndarray:
        """Return the total split gain of each feature, of shape (feature_count,)."""
        gains = np.bincount(self.trees.feature, self.trees.gain, self.feature_count)
        return gains.astype(np.float64)

    def scale_margins(self, scale: float, shift: float | np.ndarray = 0.0) -> Self:
        """Return a booster whose margins are `scale * margins + shift`."""
        trees = replace(self.trees, values=self.trees.values * scale)
        return replace(self, trees=trees, base_score=self.base_score * scale + shift)

    def renumber_features(self, new_indices: np.ndarray, feature_count: int) -> Self:
        """Return a booster that reads feature `i` from column `new_indices[i]` of a new matrix."""
        trees = replace(self.trees, feature=new_indices[self.trees.feature].astype(np.int32))
        return replace(self, trees=trees, feature_count=feature_count)

    @staticmethod
    def sum_boosters(boosters: Sequence["Booster"]) -> "Booster":
        """Return a booster whose margins are the sum of the margins of `boosters`.

        The link, metric and evaluation history are those of `boosters[0]`.
        """
        values_per_leaf = max(booster.trees.values_per_leaf for booster in boosters)
        trees = TreeEnsemble.from_ensembles(
            [booster.trees.to_vector_leaves(values_per_leaf) for booster in boosters]
        )
        base_score = np.sum([booster.base_score for booster in boosters], axis=0)
        return replace(boosters[0], trees=trees, base_score=base_score)

    @staticmethod
    def interleave_boosters(boosters: Sequence["Booster"]) -> "Booster":
        """Like `sum_boosters`, but order the rounds by their relative position in each booster.

        Every stage of `staged_predict_raw` then includes the same fraction of each booster.
        """
        combined = Booster.sum_boosters(boosters)
        # If any booster has vector leaves, every tree counts as one round.
        trees_per_round = combined.trees_per_round
        relative_positions = [
            np.arange(len(booster.trees)) // trees_per_round / len(booster.trees)
            for booster in boosters
        ]
        order = np.argsort(np.concatenate(relative_positions), kind="stable")
        return replace(combined, trees=combined.trees.reorder_trees(order))

    def _get_predictor(self, matrix: FeatureMatrix, context: ExecutionContext) -> Predictor:
        """Validate the column count of `matrix`, and return the predictor of `context.device`."""
        column_count = get_shape(matrix)[1]
        if column_count != self.feature_count:
            raise InputError(f"the model expects {self.feature_count} features, got {column_count}")
        try:
            return self._predictors[context.device]
        except KeyError:
            backend = get_backend(context.device)
            predictor = backend.create_predictor(self.trees, self.base_score, self.feature_count)
        return self._predictors.setdefault(context.device, predictor)

    def _predict_weighted_median(
        self, matrix: FeatureMatrix, context: ExecutionContext, weights: np.ndarray
    ) -> np.ndarray:
        """Return the base score plus the weighted median of the first `len(weights)` trees."""
        trees, tree_count = self.trees, len(weights)
        row_count = get_shape(matrix)[0]
        batch_count = row_count * len(trees) // _MAX_LEAVES_PER_BATCH + 1
        medians = []
        for rows in np.array_split(np.arange(row_count), batch_count):
            leaves = self.predict_leaves(take_rows(matrix, rows), context)[:, :tree_count]
            values = trees.values[trees.leaf_offsets[:tree_count] + leaves, 0]
            order = np.argsort(values, axis=1)
            median_ranks = (np.cumsum(weights[order], axis=1) >= weights.sum() / 2).argmax(axis=1)
            batch_rows = np.arange(len(rows))
            medians.append(values[batch_rows, order[batch_rows, median_ranks]])
        return self.base_score[0] + np.concatenate(medians)
