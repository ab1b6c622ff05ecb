"""The gradient boosting estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import ClassVar, Self, override

from sklearn.utils import Tags

from quickwood.core.errors import InputError
from quickwood.core.parameters import (
    CommonParams,
    declare_parameter,
    document_parameters,
    inherit_parameter,
)
from quickwood.core.validation import integer_in_range, one_of, validate_parameter
from quickwood.data import TableLike, read_groups, read_numeric_target
from quickwood.estimators.argument_parsing import (
    ClassWeight,
    InteractionConstraints,
    MonotoneConstraints,
)
from quickwood.estimators.auto import fit_auto
from quickwood.estimators.base import TableEstimator
from quickwood.estimators.fit_arguments import (
    ColumnArgument,
    EvalColumnArgument,
    EvalSetArgument,
    FitArguments,
)
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.fitting import CallbackArgument
from quickwood.estimators.params import ParamOverrides, TunableParams, inherit_from_engine
from quickwood.estimators.presets import PRESETS, fit_preset
from quickwood.estimators.task_bases import TableClassifier, TableRegressor
from quickwood.metrics import QueryGroups, create_ndcg_scorer
from quickwood.objectives import RANKING_LOSSES

LOSS_BY_PARAMETER = {
    "aft_scale": "aft",
    "quantile": "quantile",
    "huber_delta": "huber",
    "tweedie_power": "tweedie",
}

_ATTRIBUTES_SECTION = """
Attributes
----------
feature_importances_ : ndarray of shape (n_features_in_,)
    Each input column's fraction of the total split gain.
settings_ : dict
    The effective parameters: those that the user set and those that the preset chose.
n_estimators_ : int
    Number of boosting rounds in the model.
best_iteration_ : int
    Number of rounds up to the best one on the last `eval_set`; `n_estimators_` without one.
history_ : dict of ndarray
    The metric after each round, keyed by evaluation set; several metrics also by "set:metric".
timings_ : dict of float
    Seconds per stage of `fit`. It is not saved, so it is empty on a loaded model.
n_features_in_ : int
    Number of input columns.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Names of the input columns, if all of them are strings."""


def _document_estimator[T: type](cls: T) -> T:
    """Append the Parameters and Attributes sections to an estimator's one-line docstring."""
    cls.__doc__ = f"{cls.__doc__}\n{_ATTRIBUTES_SECTION}"
    return document_parameters(cls)


def _inherit_offset(offset: ColumnArgument | None, init_model: object) -> ColumnArgument | None:
    """Return `offset` or, if it is None, the offset column of `init_model`."""
    if offset is None and isinstance(init_model, TableEstimator):
        return init_model._table_model.offset_column
    return offset


@dataclass(repr=False, eq=False, kw_only=True)
class _PresetParam:
    """Declares `preset` in a base class, so that it precedes `TunableParams` in signatures."""

    preset: str = declare_parameter(
        "auto",
        'Source of the parameters that are left at None. `"auto"` chooses them from the data; '
        "the other presets use the defaults of the library or method of that name.",
        one_of(("auto", *PRESETS)),
    )


@dataclass(repr=False, eq=False, kw_only=True)
class BaseGradientBoosting(TableEstimator, TunableParams, _PresetParam):
    """Base class of the gradient boosting estimators."""

    monotonic_cst: MonotoneConstraints | None = declare_parameter(
        None,
        "Monotone constraints: 1 (increasing), -1 (decreasing) or 0 for each column, or a dict "
        "keyed by column. Not supported for 3 or more classes.",
    )
    interaction_cst: InteractionConstraints | None = declare_parameter(
        None,
        "Interaction constraints: lists of columns that may appear in the same branch. The "
        "unlisted columns form one more list.",
    )
    ray_workers: int | None = inherit_parameter(CommonParams)
    checkpoint: str | PathLike[str] | None = inherit_parameter(CommonParams)

    _default_loss: ClassVar[str]

    def fit(
        self,
        X: TableLike,
        y: ColumnArgument,
        sample_weight: ColumnArgument | None = None,
        *,
        event: ColumnArgument | None = None,
        offset: ColumnArgument | None = None,
        eval_set: EvalSetArgument | None = None,
        eval_event: EvalColumnArgument | None = None,
        eval_sample_weight: EvalColumnArgument | None = None,
        eval_offset: EvalColumnArgument | None = None,
        callbacks: CallbackArgument = (),
        init_model: TableEstimator | None = None,
        validation_groups: ColumnArgument | None = None,
    ) -> Self:
        """Train the model.

        Parameters
        ----------
        X : table, array or path
            The training rows. Text, categories, timestamps and missing values need no encoding.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), str or list of str
            The target, or the name of a column of `X`. Several columns or names give multi-output
            regression or, if each has two classes such as 0 and 1, multi-label classification.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            The weight of each row, or the name of a column. Rows of weight 0 are dropped.
        event : array-like of shape (n_samples,) or str, default=None
            For `loss="cox"` or `"aft"`: true if the duration `y` ended in the event, and false if
            it is censored. A column that is named here is not a feature.
        offset : array-like of shape (n_samples,) or (n_samples, n_outputs), or str, default=None
            Initial margins, or the name of a column. A name is saved, and predictions then add
            that column. Values must be passed to `predict` too.
        eval_set : pair (X, y) or list of pairs, default=None
            Evaluation sets. Early stopping uses the last.
        eval_event, eval_sample_weight, eval_offset : array-like, str or list of them, default=None
            The same for each evaluation set. The default is the column that training uses.
        callbacks : callable or list of callable, default=()
            Called after each round with an object that has `round`, `metric`, `scores` and
            `scores_by_metric`. Returning True stops training.
        init_model : fitted estimator, default=None
            A model to add rounds to. Its parameters and its offset column apply unless others are
            given. Training is reduced if cross-validation on `X` shows that it would overfit.
        validation_groups : array-like of shape (n_samples,) or str, default=None
            The entity of each row, such as a patient id, or the name of a column, which stays a
            feature. `preset="auto"` then validates on entities that it did not train on.

        Returns
        -------
        self
        """
        uses_holdout = self.preset == "auto" and self.boosting != "forest"
        if validation_groups is not None and not uses_holdout:
            raise InputError(
                "validation_groups needs preset='auto' and a boosted model, because no other "
                f"holds out rows, got preset={self.preset!r} and boosting={self.boosting!r}"
            )
        offset = _inherit_offset(offset, init_model)
        if event is None and isinstance(init_model, TableEstimator):
            event = init_model._table_model.event_column
        arguments = FitArguments(
            X, y, sample_weight, offset, validation_groups=validation_groups, event=event
        )
        arguments = arguments.with_eval_sets(
            eval_set, eval_sample_weight, eval_offset, eval_event=eval_event
        )
        return self._fit(arguments, callbacks, init_model)

    @override
    def _collect_user_params(self) -> ParamOverrides:
        if self.effort is not None and self.preset != "auto":
            raise InputError(f"effort needs preset='auto', got preset={self.preset!r}")
        assigned_params = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if value is not None and name != "random_state"  # which is converted to a seed later
        }
        for name, loss in LOSS_BY_PARAMETER.items():
            if name in assigned_params and self.loss is None:
                raise InputError(f"{name} needs loss={loss!r}, got loss=None")
        return ParamOverrides(loss=self._default_loss) | ParamOverrides.from_mapping(
            assigned_params
        )

    @override
    def _run_recipe(self, fit_context: FitContext) -> FitResult:
        if self.preset == "auto":
            return fit_auto(fit_context)
        return fit_preset(fit_context, self.preset)


@_document_estimator
@dataclass(repr=False, eq=False, kw_only=True)
class QuickwoodClassifier(TableClassifier, BaseGradientBoosting):
    """Gradient-boosted trees for binary, multiclass and multi-label classification."""

    class_weight: ClassWeight | None = declare_parameter(
        None, 'Class weights: `"balanced"`, or a dict keyed by label.'
    )
    softmax_damping: float | None = inherit_from_engine()

    _default_loss = "log_loss"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags


@_document_estimator
@dataclass(repr=False, eq=False, kw_only=True)
class QuickwoodRegressor(TableRegressor, BaseGradientBoosting):
    """Gradient-boosted trees for regression and survival analysis."""

    quantile: float | Sequence[float] | None = inherit_from_engine()
    huber_delta: float | None = inherit_from_engine()
    tweedie_power: float | None = inherit_from_engine()
    aft_scale: float | None = inherit_from_engine()

    _default_loss = "squared_error"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@_document_estimator
@dataclass(repr=False, eq=False, kw_only=True)
class QuickwoodRanker(BaseGradientBoosting):
    """Gradient-boosted trees for learning to rank. A higher score ranks earlier in its query."""

    _default_loss = "lambdarank"

    @override
    def fit(  # type: ignore[override]  # queries take the role of validation_groups
        self,
        X: TableLike,
        y: ColumnArgument,
        sample_weight: ColumnArgument | None = None,
        *,
        group: ColumnArgument | None = None,
        offset: ColumnArgument | None = None,
        eval_set: EvalSetArgument | None = None,
        eval_group: EvalColumnArgument | None = None,
        eval_sample_weight: EvalColumnArgument | None = None,
        eval_offset: EvalColumnArgument | None = None,
        callbacks: CallbackArgument = (),
        init_model: TableEstimator | None = None,
    ) -> Self:
        """Train the model.

        Parameters
        ----------
        X : table, array or path
            The training rows. Text, categories, timestamps and missing values need no encoding.
        y : array-like of shape (n_samples,) or str
            Non-negative relevance, or the name of a column of `X`.
        group : array-like of shape (n_samples,) or str
            The query id of each row, in any order, or the name of a column. Required.
        eval_group : array-like, str or list of them, default=None
            The query ids of each evaluation set. The default is the column that `group` names.
        sample_weight, offset, eval_set, eval_sample_weight, eval_offset, callbacks, init_model
            As for `QuickwoodRegressor.fit`.

        Returns
        -------
        self
        """
        if self.loss is not None and not callable(self.loss):
            validate_parameter("a ranker's loss", self.loss, one_of(RANKING_LOSSES))
        offset = _inherit_offset(offset, init_model)
        arguments = FitArguments(X, y, sample_weight, offset, group)
        arguments = arguments.with_eval_sets(eval_set, eval_sample_weight, eval_offset, eval_group)
        if any(item.group is None for item in (arguments, *arguments.eval_sets)):
            raise InputError(
                "a ranker needs each row's query id: pass group, and eval_group with eval_set"
            )
        return self._fit(arguments, callbacks, init_model)

    def score(
        self, X: TableLike, y: ColumnArgument, group: ColumnArgument | None = None, k: int = 10
    ) -> float:
        """Return the mean NDCG@k of the queries. A query without relevant rows counts as 1.

        Parameters
        ----------
        X : table, array or path
            Rows with the training columns.
        y : array-like of shape (n_samples,) or str
            The true relevance, or the name of a column of `X`.
        group : array-like of shape (n_samples,) or str, default=None
            The query id of each row, or the name of a column. The default is the column that
            `fit` used.
        k : int, default=10
            The rank cutoff.

        Returns
        -------
        float
        """
        validate_parameter("k", k, integer_in_range(1))
        if group is None:
            group = self._table_model.group_column
        if group is None:
            raise InputError("score needs each row's query id: pass group")
        features, resolved = FitArguments(X, y, group=group).resolve_columns()
        query_ids = read_groups(resolved.group, features.row_count)
        queries = QueryGroups(query_ids, read_numeric_target(resolved.y))
        return create_ndcg_scorer(queries, k)(self.predict(resolved.X))
