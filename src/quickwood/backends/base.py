"""The interface between the boosting loop and a device.

A back end owns every per-row buffer and the trees under construction. The loop refers to trees by
index and passes only scalars, so one GBDT round reads nothing back from the device:

    gradients.compute_gradients(sample_seed)
    tree_index = tree_learner.grow_tree(request)
    scores.route_rows(tree_index)
    leaf_fitter.fit_leaves(newton_steps, shrinkage)
    scores.add_tree()

Methods whose docstring says "Synchronizes" return device results to the host. All others may run
asynchronously, in call order. Objects of different sessions cannot be combined.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol

import numpy as np

from quickwood.backends.group_exchange import GroupExchange
from quickwood.backends.params import SamplingParams, TreeIndependence, TreeParams, TreeRequest
from quickwood.backends.row_shard import RowShard
from quickwood.binning.thresholds import BinThresholds
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import FeatureMatrix
from quickwood.core.validation import one_of, validate_parameter
from quickwood.metrics import Metric
from quickwood.objectives import Labels, Objective
from quickwood.tree.ensemble import TreeEnsemble

# The module and class of each back end. A module is imported only when its device is requested.
_BACKENDS = {
    "cpu": ("quickwood.backends.cpu.backend", "CpuBackend"),
    "cuda": ("quickwood.backends.cuda.backend", "CudaBackend"),
}


class BinMatrix(Protocol):
    """The bin index of each row and feature, on the device."""

    def compute_checksum(self, initial: int) -> int:
        """Return the CRC-32 of the bins, continued from `initial`. Synchronizes."""


class ScoreUpdater(Protocol):
    """The margins of a set of rows, and each row's leaf in the current tree."""

    def route_rows(self, tree_index: int) -> None:
        """Make `tree_index` the current tree, and find the leaf of each row in it."""

    def add_tree(self, factor: float = 1.0) -> None:
        """Add `factor` times the current tree's leaf values to the margins."""

    def permute_rows(self, order: np.ndarray) -> "PermutedScores":
        """Return a view of these rows in the order of the row indices `order`."""

    def to_host(self) -> np.ndarray:
        """Return the margins, with shape (row_count,) or (row_count, output_count). Synchronizes.

        The result may be a view: do not modify it, or use it after the next `add_tree`.
        """

    def get_leaf_indices(self) -> np.ndarray:
        """Return each row's leaf in the current tree, until the next tree. Synchronizes."""


class PermutedScores(Protocol):
    """Separate margins for prefixes of a permutation of a parent `ScoreUpdater`'s rows.

    Ordered boosting uses these for its supporting models.
    """

    def create_prefix(
        self, row_count: int, base_score: np.ndarray, offset: np.ndarray | None
    ) -> ScoreUpdater:
        """Return margins for the first `row_count` rows, which only `gather_leaves` can route."""

    def gather_leaves(self) -> None:
        """Give every prefix the parent's current tree and leaf indices."""

    def scatter_margins(self, prefix: ScoreUpdater, rows: slice) -> None:
        """Overwrite the parent's margins by those of `prefix` at the permuted indices `rows`."""


class GradientComputer(Protocol):
    """The weighted gradients and hessians of one `ScoreUpdater`'s rows, and their row sample."""

    def compute_gradients(self, sample_seed: int | None = None) -> None:
        """Update the gradients from the current margins. With `sample_seed`, resample the rows."""

    def set_weights(self, weight: np.ndarray) -> None:
        """Replace the sample weights. The computer's labels must have had weights."""

    def compute_digest(self) -> bytes:
        """Return a fixed-size hash of the gradients, equal on all workers. Synchronizes."""


class TreeLearner(Protocol):
    """Chooses the splits of trees from the current gradients of one `GradientComputer`."""

    def grow_tree(self, request: TreeRequest, upcoming: Iterable[TreeRequest] = ()) -> int:
        """Append a tree without leaf values to the session, and return its index.

        `upcoming` lazily yields the requests of the next calls that do not depend on this tree.
        The learner may grow those trees now, provided that the results are the same.
        """

    def dump_last_tree(self) -> bytes:
        """Serialize the splits of the last tree grown without `upcoming`. Synchronizes."""

    def load_tree(self, output: int, data: bytes) -> int:
        """Append a tree from `dump_last_tree` as if it had been grown, and return its index."""


class LeafFitter(Protocol):
    """Sets leaf values from one `GradientComputer`, through `Objective.update_leaf_values`."""

    def fit_leaves(self, newton_steps: int = 1, shrinkage: float = 1.0) -> None:
        """Fit the current tree's leaves, enforce monotone constraints, and apply `shrinkage`."""


@dataclass(frozen=True, eq=False)
class EvalSet:
    """Rows on which a metric is computed after each round.

    `labels` and `offset` cover the rows of all workers, and `scores` those of `shard`.
    """

    labels: Labels
    offset: np.ndarray | None
    metric: Metric
    scores: ScoreUpdater
    shard: RowShard


class MetricEvaluator(Protocol):
    """Computes the metrics of several evaluation sets."""

    def compute_metrics(self, ensemble_scale: float) -> list[float]:
        """Return each set's metric, with the sum of trees times `ensemble_scale`. Synchronizes."""


class TrainingSession(Protocol):
    """The device resources of one fit, including its trees."""

    @property
    def tree_count(self) -> int:
        """The number of trees appended so far."""

    def build_bin_matrix(self, matrix: FeatureMatrix) -> BinMatrix:
        """Bin `matrix` with the session's thresholds."""

    def create_score_updater(
        self, bins: BinMatrix, base_score: np.ndarray, offset: np.ndarray | None
    ) -> ScoreUpdater:
        """Return margins for the rows of `bins`, initialized to `base_score + offset`."""

    def create_gradient_computer(
        self,
        objective: Objective,
        labels: Labels,
        scores: ScoreUpdater,
        shard: RowShard,
        sampling: SamplingParams | None,
        group_exchange: GroupExchange | None,
    ) -> GradientComputer:
        """Return the gradients of `objective` at `scores`, which has `gradient_count` outputs.

        `labels` and `scores` cover the rows of `shard`. `group_exchange` is given if gradients
        can depend on the margins of other workers' rows.
        """

    def create_tree_learner(
        self, gradients: GradientComputer, params: TreeParams, independence: TreeIndependence
    ) -> TreeLearner:
        """Return a learner over the bins, shard and row sample of `gradients`."""

    def create_leaf_fitter(
        self, gradients: GradientComputer, params: TreeParams, tree_learner: TreeLearner | None
    ) -> LeafFitter:
        """Return a leaf fitter. The learner of `gradients`, if any, supplies `cat_l2` by leaf."""

    def create_evaluator(
        self, objective: Objective, base_score: np.ndarray, eval_sets: Sequence[EvalSet]
    ) -> MetricEvaluator:
        """Return an evaluator of `eval_sets`. `HostEvaluator` works for every back end."""

    def get_leaf_values(self, tree_index: int) -> np.ndarray:
        """Return a copy of a tree's values, shape (leaf_count, values_per_leaf). Synchronizes."""

    def set_leaf_values(self, tree_index: int, values: np.ndarray) -> None:
        """Overwrite a tree's leaf values."""

    def export_trees(self, tree_weights: np.ndarray) -> TreeEnsemble:
        """Return the first `len(tree_weights)` trees, each scaled by its weight. Synchronizes."""


class Predictor(Protocol):
    """Evaluates one ensemble. It may be called from several threads at once."""

    def predict_margins(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return the base score plus the sum of the trees, shape (row_count, output_count)."""

    def predict_leaves(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return each row's leaf index in each tree, shape (row_count, tree_count)."""


class Backend(Protocol):
    """Training and prediction on one type of device."""

    def open_session(
        self,
        context: ExecutionContext,
        thresholds: BinThresholds,
        shape: tuple[int, int],
        values_per_leaf: int,
    ) -> AbstractContextManager[TrainingSession]:
        """Acquire the resources for a fit on a matrix of `shape`, counted over all workers."""

    def create_predictor(
        self, ensemble: TreeEnsemble, base_score: np.ndarray, feature_count: int
    ) -> Predictor:
        """Return a predictor for matrices with `feature_count` columns."""


def get_backend(device: str) -> Backend:
    """Return the back end for `device`. Raises InputError if there is none."""
    validate_parameter("device", device, one_of(tuple(_BACKENDS)))
    module_name, class_name = _BACKENDS[device]
    backend: Backend = getattr(import_module(module_name), class_name)()
    return backend
