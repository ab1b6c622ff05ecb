"""The plain, device-independent parameters that the boosting loop passes to a back end."""

import math
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np


class GrowthStrategy(IntEnum):
    """The order in which a tree's leaves are split."""

    LEAFWISE = 0
    DEPTHWISE = 1
    SYMMETRIC = 2


@dataclass(frozen=True, eq=False)
class TreeParams:
    """The parameters of one tree, with all defaults and limits resolved.

    Attributes without a description mean the same as in `BoostingParams`.

    Attributes
    ----------
    l1, l2 : float
        The penalties on leaf values: `reg_alpha` and `reg_lambda`.
    max_delta_step : float
        The maximum absolute leaf value, or infinity.
    monotone_constraints : ndarray of int32, shape (feature_count,)
        -1, 0 or 1 for each feature.
    interaction_groups : ndarray of int64, shape (feature_count, word_count)
        A bit mask of the interaction groups of each feature. `word_count` is 0 if unconstrained.
    features_per_tree : int
        The number of features that are sampled for each tree.
    random_strength : float
        The initial scale of the noise on split gains. `TreeRequest` has each tree's value.
    is_categorical : ndarray of uint8, shape (feature_count,)
        1 for features that are split by sets of categories.
    sketch_size : int, default=0
        The number of outputs that the split search reads; 0 for all of a leaf's outputs.
    extra_column_features : ndarray of int32, default=empty
        The last `len(extra_column_features)` features of the arrays above are extra columns of
        these features (see `ColumnLayout`), and are sampled together with them.
    """

    growth: GrowthStrategy
    max_leaves: int
    max_depth: int
    min_samples_leaf: int
    min_child_weight: float
    min_split_gain: float
    l1: float
    l2: float
    max_delta_step: float
    monotone_constraints: np.ndarray
    interaction_groups: np.ndarray
    features_per_tree: int
    colsample_bynode: float
    random_strength: float
    random_thresholds: bool
    is_categorical: np.ndarray
    cat_smooth: float
    cat_l2: float
    max_cat_threshold: int
    min_samples_category: int
    max_cat_to_onehot: int
    newton_splits: bool = True
    sketch_size: int = 0
    extra_column_features: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))

    @property
    def is_monotone(self) -> bool:
        """Whether any feature has a monotone constraint."""
        return bool(self.monotone_constraints.any())

    @property
    def is_constrained(self) -> bool:
        """Whether a leaf value can differ from `-gradient / (hessian + l2)`."""
        return bool(self.l1 > 0 or self.max_delta_step < math.inf or self.is_monotone)


@dataclass(frozen=True)
class SamplingParams:
    """How rows are sampled for each round.

    Attributes
    ----------
    method : {"uniform", "bootstrap", "goss", "mvs"}
    rate : float
        The expected sample size as a fraction of the rows.
    learning_rate : float
        MVS divides the last tree's leaf values by this, to estimate the unshrunk step size.
    """

    method: str
    rate: float
    learning_rate: float

    @property
    def applies_to_leaf_values(self) -> bool:
        """Whether leaves are fitted to the sample. As in CatBoost, MVS only affects splits."""
        return self.method != "mvs"


class TreeIndependence(Enum):
    """Which trees do not depend on each other's results, and so may be grown concurrently."""

    NONE = auto()
    ROUND = auto()  # the trees of one round, which share a row sample
    ENSEMBLE = auto()  # all trees, as in a random forest; each round has its own row sample


class TreeRequest(NamedTuple):
    """The inputs that differ between the trees of one fit."""

    output: int  # the first output that the tree's leaves contribute to
    seed: int  # for gradient quantization, feature sampling and split noise
    sample_seed: int  # of the round's row sample, for a tree that is grown before its round
    random_strength: float
