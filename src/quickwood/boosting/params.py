"""The parameters of one booster: their defaults, valid ranges and incompatible combinations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_BINS, MAX_BINS_PER_COLUMN, MAX_CLASSES
from quickwood.core.parameters import declare_parameter, validate_parameters
from quickwood.core.validation import Constraint, finite_number, integer_in_range, one_of, optional
from quickwood.metrics import list_eval_metrics

GROWTH_STRATEGIES = ("leafwise", "depthwise", "symmetric")
GRADIENT_BOOSTING_METHODS = ("plain", "ordered", "dart", "forest")
GRADIENT_SAMPLING_METHODS = ("goss", "mvs")
MAX_SYMMETRIC_DEPTH = 16
_UNLIMITED_DEPTH = 31
_MAX_COUNT = 1 << 30  # the tree learner stores counts as int32

_POSITIVE = finite_number("above 0", lambda value: value > 0)
_NON_NEGATIVE = finite_number("of at least 0", lambda value: value >= 0)
_FRACTION = finite_number("above 0 and at most 1", lambda value: 0 < value <= 1)
_PROBABILITY = finite_number("from 0 to 1", lambda value: 0 <= value <= 1)
_BOOLEAN = one_of((True, False))
_DEPTH = Constraint("an integer of at least 1, or -1", integer_in_range(-1).predicate)
# An entry of None is the loss. A model file stores a function as None.
_METRIC_LIST = Constraint(
    "a name, a function, or a non-empty list of them",
    lambda value: (
        {isinstance(item, str | None) or callable(item) for item in list_eval_metrics(value)}
        == {True}
    ),
)

type CustomLoss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
type CustomMetric = Callable[..., float]


@dataclass(frozen=True, kw_only=True)
class BoostingParams:
    """The validated parameters of one booster. Features are identified by matrix column index.

    The public model classes reuse these declarations through `inherit_parameter`.
    """

    loss: str | CustomLoss = declare_parameter(
        "squared_error",
        "Name of the loss, or a function `loss(y, margins)` that returns gradients and hessians.",
    )
    classes: int = declare_parameter(
        0, "Number of classes, or 0 if the target is numeric.", integer_in_range(0, MAX_CLASSES)
    )
    quantile: float | Sequence[float] = declare_parameter(
        0.5, 'Level of `loss="quantile"` between 0 and 1, or an increasing list of levels.'
    )
    huber_delta: float | None = declare_parameter(
        None,
        'Residual at which `loss="huber"` changes from quadratic to linear.',
        _POSITIVE,
        none_means="twice the target's median absolute deviation",
    )
    tweedie_power: float = declare_parameter(
        1.5,
        'Variance power of `loss="tweedie"`.',
        finite_number("between 1 and 2", lambda value: 1 < value < 2),
    )
    aft_scale: float | None = declare_parameter(
        None,
        'Standard deviation of the log duration around its prediction, for `loss="aft"`.',
        _POSITIVE,
        none_means="estimated on held-out rows",
    )
    softmax_damping: float | None = declare_parameter(
        None,
        "Multiplier of the softmax hessians; K/(K-1) for K classes unless the preset sets it. "
        "0 replaces the hessians by the absolute gradients, as in XGBoost.",
        _NON_NEGATIVE,
    )
    adaboost_loss: str = declare_parameter(
        "linear",
        "Loss with which AdaBoost.R2 updates the sample weights.",
        one_of(("linear", "square", "exponential")),
    )

    boosting: str = declare_parameter(
        "plain",
        "Ensemble method: gradient boosting (GBDT), ordered boosting, DART or a random forest.",
        one_of((*GRADIENT_BOOSTING_METHODS, "adaboost")),
    )
    n_estimators: int = declare_parameter(
        100,
        "Number of boosting rounds. Without `vector_leaves`, a round has one tree per target, "
        "or per class for 3 or more classes.",
        integer_in_range(1),
    )
    learning_rate: float = declare_parameter(
        0.1, "Shrinkage: the multiplier of each tree's leaf values.", _POSITIVE
    )
    drop_rate: float = declare_parameter(
        0.1, "DART: fraction of the previous rounds to drop, up to about 50 rounds.", _PROBABILITY
    )
    skip_drop: float = declare_parameter(
        0.5, "DART: probability that a round drops nothing.", _PROBABILITY
    )
    dart_variant: str = declare_parameter(
        "xgboost",
        "DART: the library whose choice and rescaling of the dropped rounds is used.",
        one_of(("xgboost", "lightgbm")),
    )

    growth: str = declare_parameter(
        "leafwise",
        "Tree growth strategy. Symmetric trees are also called oblivious trees.",
        one_of(GROWTH_STRATEGIES),
    )
    max_leaves: int | None = declare_parameter(
        31, "Maximum number of leaves per tree.", optional(integer_in_range(2))
    )
    max_depth: int | None = declare_parameter(
        None,
        f"Maximum tree depth; at most {MAX_SYMMETRIC_DEPTH} for symmetric trees.",
        _DEPTH,
    )
    min_samples_leaf: int = declare_parameter(
        20,
        "Minimum number of sampled rows in a leaf, regardless of their weights; 0 means 1.",
        integer_in_range(0, _MAX_COUNT),
    )
    min_child_weight: float = declare_parameter(
        1e-3,
        "Minimum sum of hessians in a leaf, or of sample weights without `newton_splits`.",
        _NON_NEGATIVE,
    )
    min_split_gain: float = declare_parameter(
        0.0, "Minimum gain of a split, on XGBoost's scale.", _NON_NEGATIVE
    )
    reg_lambda: float = declare_parameter(0.0, "L2 regularization of leaf values.", _NON_NEGATIVE)
    normalize_weights: bool = declare_parameter(
        False,
        "Whether sample weights are divided by their mean, so that their scale has no effect.",
        _BOOLEAN,
    )
    reg_alpha: float = declare_parameter(0.0, "L1 regularization of leaf values.", _NON_NEGATIVE)
    max_delta_step: float | None = declare_parameter(
        None,
        "Maximum absolute leaf value, before the learning rate is applied; 0 is no limit.",
        _NON_NEGATIVE,
    )
    newton_splits: bool = declare_parameter(True, "Whether split gains use hessians.", _BOOLEAN)
    newton_steps: int = declare_parameter(
        1,
        "Maximum number of Newton steps for leaf values; they stop at convergence.",
        integer_in_range(1),
    )
    vector_leaves: bool = declare_parameter(
        False,
        "Whether one tree covers all classes, targets or quantiles, with a value for each in every "
        "leaf.",
        _BOOLEAN,
    )
    target_rates: Sequence[float] | None = declare_parameter(
        None, "Without `vector_leaves`, the multiplier of `learning_rate` for each target."
    )
    sketch_size: int | None = declare_parameter(
        None,
        "With `vector_leaves` and more targets than this, splits are searched on this many random "
        "sums of the targets' gradients. Forests ignore it.",
        integer_in_range(1),
        none_means="no limit",
    )
    random_strength: float = declare_parameter(
        0.0, "Scale of the noise added to split gains, which decays during training.", _NON_NEGATIVE
    )
    random_thresholds: bool = declare_parameter(
        False, "Whether to evaluate one random threshold per feature, as in extra trees.", _BOOLEAN
    )
    max_bins: int = declare_parameter(
        MAX_BINS_PER_COLUMN,
        "Maximum number of histogram bins per feature. Missing values have a further bin, so 256 "
        "is the same as 255. A feature with more bins takes the time and memory of one feature per "
        "255 bins.",
        integer_in_range(2, MAX_BINS),
    )
    min_samples_bin: int = declare_parameter(
        3, "Minimum number of sampled rows in a bin.", integer_in_range(1)
    )

    sampling: str = declare_parameter(
        "uniform",
        "Row sampling method. GOSS (gradient-based one-side sampling) takes two thirds of the "
        "sample by largest gradient. MVS (minimal variance sampling) loses the least accuracy. "
        "Both need `subsample`.",
        one_of(("uniform", "bootstrap", *GRADIENT_SAMPLING_METHODS)),
    )
    subsample: float = declare_parameter(1.0, "Fraction of the rows sampled per round.", _FRACTION)
    colsample_bytree: float = declare_parameter(
        1.0, "Fraction of the features sampled per tree.", _FRACTION
    )
    colsample_bynode: float = declare_parameter(
        1.0, "Fraction of the tree's features sampled per split.", _FRACTION
    )

    categorical: Sequence[int] = declare_parameter(
        (), "Indices of the features that hold category codes and are split by partition."
    )
    cat_smooth: float = declare_parameter(
        10.0, "Partition splits: smoothing of the statistic that sorts categories.", _NON_NEGATIVE
    )
    cat_l2: float = declare_parameter(
        10.0, "Partition splits: additional L2 regularization.", _NON_NEGATIVE
    )
    max_cat_threshold: int = declare_parameter(
        32,
        "Partition splits: maximum number of categories on one side.",
        integer_in_range(1, _MAX_COUNT),
    )
    max_cat_to_onehot: int = declare_parameter(
        4,
        "Partition splits: features with up to this many categories get one-vs-rest splits.",
        integer_in_range(0, _MAX_COUNT),
    )
    min_samples_category: int = declare_parameter(
        100,
        "Partition splits: minimum number of rows on each side.",
        integer_in_range(0, _MAX_COUNT),
    )

    monotonic_cst: Sequence[int] | None = declare_parameter(
        None, "Monotone constraint of each feature: 1 (increasing), -1 (decreasing) or 0."
    )
    interaction_cst: Sequence[Sequence[int]] | None = declare_parameter(
        None, "Groups of the indices of features that may appear in the same branch."
    )

    early_stopping_rounds: int | None = declare_parameter(
        None,
        "Stop after this many rounds without improvement on the last `eval_set`, and keep the "
        "best round.",
        integer_in_range(1),
    )
    stop_loss: float | None = declare_parameter(
        None,
        "Stop once the metric reaches this value on the last `eval_set`, or without one on the "
        "training rows.",
        finite_number("", lambda value: True),
    )
    eval_metric: str | CustomMetric | Sequence[str | CustomMetric] | None = declare_parameter(
        None,
        'Metric for early stopping: `"log_loss"`, `"error_rate"`, `"auc"`, `"squared_error"`, '
        '`"rmse"`, `"absolute_error"`, `"ndcg@K"`, `"concordance"`, a scikit-learn scorer, or a '
        "function of "
        "`(y, prediction)`, which also receives `sample_weight` if the rows have weights. A "
        "function is maximized if accurate predictions score higher than inaccurate ones, and "
        "otherwise minimized. A function receives classes as indices into `classes_`, and a "
        "scorer as labels. Of a list of metrics, the first decides when to stop, and `history_` "
        "records all.",
        _METRIC_LIST,
        none_means="the loss",
    )
    random_state: int = declare_parameter(0, "Random seed.", integer_in_range(0))

    def __post_init__(self) -> None:
        validate_parameters(self)
        # Other libraries' spellings of "no limit" and of the limits are converted once, here.
        object.__setattr__(self, "max_depth", max(self.max_depth or 0, 0) or None)
        if self.max_bins == MAX_BINS_PER_COLUMN + 1:
            object.__setattr__(self, "max_bins", MAX_BINS_PER_COLUMN)
        object.__setattr__(self, "min_samples_leaf", max(self.min_samples_leaf, 1))
        if conflict := self._find_conflict():
            raise InputError(f"{conflict[0]} cannot be combined with {conflict[1]}")

    @property
    def is_monotone(self) -> bool:
        """Whether any feature has a monotone constraint."""
        return self.monotonic_cst is not None and any(self.monotonic_cst)

    def get_max_leaf_count(self, row_count: int) -> int:
        """Return the maximum number of leaves in a tree that is grown on `row_count` rows."""
        max_depth = min(self.max_depth or _UNLIMITED_DEPTH, _UNLIMITED_DEPTH)
        leaf_count = min(self.max_leaves or 1 << _UNLIMITED_DEPTH, 1 << max_depth)
        if self.growth == "symmetric":
            return 1 << (leaf_count.bit_length() - 1)  # rounded down to a power of two
        return max(2, min(leaf_count, row_count // self.min_samples_leaf))

    def _find_conflict(self) -> tuple[str, str] | None:
        """Return descriptions of the first two parameter values that are incompatible, if any."""
        symmetric, partition = "growth='symmetric'", "category_splits='partition'"
        if self.growth == "symmetric":
            if self.min_samples_leaf > 1:
                return symmetric, (
                    f"min_samples_leaf above 1 (got {self.min_samples_leaf}), "
                    "because all leaves of a level use the same split"
                )
            if self.get_max_leaf_count(0) > 1 << MAX_SYMMETRIC_DEPTH:
                return symmetric, f"trees deeper than {MAX_SYMMETRIC_DEPTH}: set max_depth"
            if len(self.categorical):
                return symmetric, partition
        if self.vector_leaves and self.classes > 2 and len(self.categorical):
            return "vector_leaves", partition
        if self.is_monotone and self.classes > 2:
            return "monotonic_cst", f"more than two classes (got {self.classes})"
        directions = self.monotonic_cst
        if directions is not None and any(directions[index] for index in self.categorical):
            return "monotonic_cst", "a categorical column, whose values are unordered"
        if self.boosting == "forest":
            if self.sampling in GRADIENT_SAMPLING_METHODS:
                return "boosting='forest'", (
                    f"sampling={self.sampling!r}, because all trees use the same gradients"
                )
            if self.newton_steps > 1:
                return "boosting='forest'", f"newton_steps above 1 (got {self.newton_steps})"
        return None
