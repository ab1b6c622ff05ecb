"""The library-independent description of a model, which every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np

from quickwood.core.errors import InputError

type Task = Literal["classifier", "regressor", "ranker"]

LEAF = -1


@dataclass
class SourceTree:
    """One tree as arrays with an element per node. Node 0 is the root. Nothing is validated yet.

    Attributes
    ----------
    left, right : ndarray of int
        The children. `left` is LEAF at a leaf.
    column : ndarray of int
        The input column that a split tests.
    threshold : ndarray of float64
        Float64 values at or above it go right. It is ignored at a categorical split.
    missing_right : ndarray of bool
    values : ndarray of shape (node_count, values_per_leaf)
        Read only at leaves.
    cover : ndarray of float
        The training row count, weight or hessian sum. Read only at leaves.
    gain : ndarray of float, or None
        None if the library stores no gains.
    category_sets : dict of int to ndarray
        For each categorical split, the source codes that go right. Unseen categories go left.
    is_masked : ndarray of bool, or None
        The numerical splits at which values in `SourceModel.missing_range` count as missing.
    first_output : int
    """

    left: np.ndarray
    right: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    missing_right: np.ndarray
    values: np.ndarray
    cover: np.ndarray
    gain: np.ndarray | None = None
    category_sets: dict[int, np.ndarray] = field(default_factory=dict)
    is_masked: np.ndarray | None = None
    first_output: int = 0


@dataclass(frozen=True)
class SourceObjective:
    """The Quickwood counterpart of an objective.

    Attributes
    ----------
    task : {"classifier", "regressor", "ranker"}
    link : str
        A key of `LINKS`.
    loss : str or None
        The loss of continued training, or None if Quickwood has none like it.
    """

    task: Task
    link: str
    loss: str | None

    def with_task(self, estimator_type: str | None, name: str) -> "SourceObjective":
        """Return the objective `name` as a scikit-learn wrapper of `estimator_type` uses it."""
        if estimator_type == "regressor" and self == BINARY:
            return PROPORTION
        if estimator_type == "classifier" and self == PROPORTION:
            return BINARY
        if estimator_type == "classifier" and self.task != "classifier":
            reject_feature(
                f"a classifier with the objective {name!r}", "pass its booster, for raw scores"
            )
        return self


BINARY = SourceObjective("classifier", "logistic", "log_loss")
MULTICLASS = SourceObjective("classifier", "softmax", "log_loss")
ONE_VS_ALL = SourceObjective("classifier", "logistic", None)
PROPORTION = SourceObjective("regressor", "logistic", "log_loss")
RANKING = SourceObjective("ranker", "identity", "lambdarank")
RAW_SCORE = SourceObjective("regressor", "identity", None)
SQUARED_ERROR = SourceObjective("regressor", "identity", "squared_error")
ABSOLUTE_ERROR = SourceObjective("regressor", "identity", "absolute_error")
HUBER = SourceObjective("regressor", "identity", "huber")
QUANTILE = SourceObjective("regressor", "identity", "quantile")
POISSON = SourceObjective("regressor", "exp", "poisson")
GAMMA = SourceObjective("regressor", "exp", "gamma")
TWEEDIE = SourceObjective("regressor", "exp", "tweedie")
COX = SourceObjective("regressor", "exp", "cox")
AFT = SourceObjective("regressor", "exp", "aft")


@dataclass
class SourceModel:
    """A model as its library stores it.

    Attributes
    ----------
    library : {"LightGBM", "XGBoost", "CatBoost"}
    objective_name : str
        The library's name of `objective`.
    objective : SourceObjective
    trees : list of SourceTree
    base_score : ndarray of shape (output_count,)
    column_count : int
    column_names : list of str, or None
    categorical_columns : dict of int to (sequence or None)
        For each categorical column, its categories in the order of their source codes. None if
        the model stores only codes. CatBoost's source codes are hashes, in any order.
    settings : dict
        The training parameters that have a counterpart, under Quickwood's names.
    classes : ndarray or None
        The class labels. None means 0, 1, and so on.
    missing_range : (float, float) or None
        The closed interval of `SourceTree.is_masked`.
    has_several_targets : bool
        Whether each output is a target of its own, instead of a class or a quantile.
    """

    library: str
    objective_name: str
    objective: SourceObjective
    trees: list[SourceTree]
    base_score: np.ndarray
    column_count: int
    column_names: list[str] | None
    categorical_columns: dict[int, Sequence[Any] | None]
    settings: dict[str, Any]
    classes: np.ndarray | None = None
    missing_range: tuple[float, float] | None = None
    has_several_targets: bool = False

    def get_column_name(self, column: int) -> str | int:
        """Return the name of `column`, or its index if the model has no names."""
        return column if self.column_names is None else self.column_names[column]


def reject_feature(description: str, remedy: str = "") -> NoReturn:
    """Raise `InputError` for a part of a valid model that has no exact counterpart."""
    raise InputError(f"{description} cannot be imported exactly" + (remedy and f": {remedy}"))
