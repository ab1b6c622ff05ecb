"""`ClickModel`, the public interface for CTR prediction."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quickwood.clicks.base import BaseClickModel
from quickwood.clicks.config import ClickConfig
from quickwood.clicks.deletion import delete_users, encode_user_ids
from quickwood.clicks.evaluation import evaluate_rows
from quickwood.clicks.inference import explain_rows, predict_rows, transform_rows
from quickwood.clicks.label_join import observe_labels, warn_of_late_labels
from quickwood.clicks.parameters import ClickModelParams
from quickwood.clicks.policy_evaluation import evaluate_policy
from quickwood.clicks.rank_request import CandidatesLike, IdsLike, RandomState, RankRequest
from quickwood.clicks.reasons import rank_with_reasons
from quickwood.clicks.retraining import get_inherited_parameters, retrain_click_model
from quickwood.clicks.training import fit_click_model
from quickwood.clicks.updates import observe_batch, warn_of_late_events
from quickwood.core.errors import InputError
from quickwood.core.parameters import document_parameters
from quickwood.core.progress_display import show_progress
from quickwood.data import (
    ColumnName,
    SideTableSource,
    TableLike,
    to_name_list,
    to_raw_table,
)
from quickwood.data.attribute_filter import AttributeFilter
from quickwood.distributed import run_fit
from quickwood.explain.tables import build_explanation
from quickwood.metrics.intervals import DEFAULT_CONFIDENCE
from quickwood.model_api.drift import measure_drift
from quickwood.model_api.evaluation import PolicyOptions
from quickwood.serialization import save_model

if TYPE_CHECKING:
    import onnx
    import pyarrow
    import shap


@document_parameters
@dataclass(eq=False, repr=False)
class ClickModel(BaseClickModel):
    """Click-through rate (CTR) model for an impression log with 0/1 labels.

    The model stores the CTRs and counts of users, items and feature crosses, and computes each
    event's features from them as of its timestamp, in training and in serving. Gradient boosted
    trees map those point-in-time features to calibrated probabilities.

    A duration is a string such as "30m" or "28d", a timedelta, or a number of seconds. A table is
    a pandas, Polars or Arrow table, a dict of columns, a list of row dicts, or a path.

    Attributes
    ----------
    schema_ : Schema
        The types of the log's columns that the model uses.
    columns_ : list of str or int
        The columns that the model uses: those of the log, then those of the side tables.
    feature_sources_ : dict of str to tuple
        The columns from which each feature is computed, by feature name.
    timings_ : dict of str to float
        Seconds spent in each stage of `fit`. Not saved.

    Examples
    --------
    >>> model = ClickModel("click", time="timestamp", user="user_id", item="item_id")
    >>> probabilities = model.fit(log, items=items).predict(later_log)
    >>> top_items = model.rank("u1", context={"device": "ios"}, k=5)
    """

    def fit(
        self,
        log: TableLike,
        users: TableLike | None = None,
        items: TableLike | None = None,
        *,
        users_time: ColumnName | None = None,
        items_time: ColumnName | None = None,
        eval_set: TableLike | None = None,
        init_model: "ClickModel | None" = None,
    ) -> Self:
        """Fit the counters and the trees.

        Parameters
        ----------
        log : table
            One row per impression, in any order, including the `target` column.
        users, items : table, default=None
            Side tables of attributes, with one row per id in the `user` or `item` column.
        users_time, items_time : str or int, default=None
            The column of the side table from whose time each row is valid. The table may then have
            several rows per id, and each event is joined to the one that was valid at its time.
        eval_set : table, default=None
            Later labeled events, for early stopping and calibration instead of the end of `log`.
            They are not added to the counters.
        init_model : ClickModel, default=None
            A fitted model to continue, which is not changed. Its features, counters and trees are
            kept, so `log` needs only the events since it was trained.

        Returns
        -------
        self : ClickModel
        """
        inherited_params, fit_function = {}, fit_click_model
        config = ClickConfig.from_params(self)
        if init_model is not None:
            if not isinstance(init_model, ClickModel):
                raise InputError(
                    "init_model must be a fitted ClickModel, such as quickwood.load returns, "
                    f"got {type(init_model).__name__}"
                )
            fit_function = partial(retrain_click_model, *init_model._fitted)
            init_params = ClickModelParams(**init_model._get_fitted_params())
            inherited_params = get_inherited_parameters(self, init_params)
            config = ClickConfig.from_params(replace(self, **inherited_params))
        sources = (
            SideTableSource("user", self.user, users, users_time),
            SideTableSource("item", self.item, items, items_time),
        )
        with show_progress(self.verbose):
            result = run_fit(
                partial(fit_function, config, log, *sources, eval_set),
                self.n_jobs,
                self.ray_workers,
                self.checkpoint,
                self.device,
            )
        self._set_fitted(result.state, result.store)
        self._inherited_params = inherited_params
        self._timings = result.timings
        return self

    def predict(self, rows: TableLike) -> NDArray[np.float64]:
        """Predict click probabilities, without updating the counters.

        Parameters
        ----------
        rows : table
            Rows with the columns of `schema_`, and optionally attributes that override the side
            tables. A row with a missing timestamp uses all observed events, and a row in the past
            only those that were visible at its timestamp.

        Returns
        -------
        probabilities : ndarray of shape (row_count,) or (row_count, outcome_count)
            With several outcomes, the columns are in the order of `target`.
        """
        return predict_rows(*self._fitted, rows, self._create_context())

    def rank(
        self,
        user: Hashable,
        items: CandidatesLike = None,
        context: Mapping[ColumnName, object] | None = None,
        k: int = 10,
        *,
        score_weights: Mapping[Any, float] | None = None,
        bid: ColumnName | None = None,
        allow: IdsLike = None,
        deny: IdsLike = None,
        where: AttributeFilter | None = None,
        exploration: float | None = None,
        random_state: RandomState = None,
    ) -> "pyarrow.Table":
        """Return the `k` items with the highest CTR or value, all scored at one position.

        Parameters
        ----------
        user : str, int or None
            One user id, which may be unseen.
        items : list of ids or table, default=None
            The candidates. A table has the `item` column, and may have per-candidate columns such
            as a bid. None means the catalog.
        context : dict, default=None
            One value for any other column, shared by all candidates. The time may be "now", which
            is its default unless the model's latest event is more than 90 days old.
        k : int, default=10
            Maximum number of items to return.
        score_weights : dict, default=None
            The score is the sum of each outcome's probability times its weight. None means the
            probability of the first outcome.
        bid : str or int, default=None
            A column of `items`, or an item attribute, that multiplies the score.
        allow, deny : list of ids, default=None
            List only, or never list, these items.
        where : dict, default=None
            A condition on each named item attribute or column of `items`: a value, a list of
            values, or a dict of "in", "not", "min" and "max".
        exploration : float, default=None
            The probability of returning a uniformly random list instead (epsilon-greedy).
        random_state : int or numpy.random.Generator, default=None
            The source of randomness of `exploration`. None is different in every call.

        Returns
        -------
        ranked_items : pyarrow.Table
            Columns user, item, rank (from 1) and score. With `score_weights` or `bid`, also
            probability, or with several outcomes probability_click and so on. With `exploration`,
            also propensity: the probability that this call puts the item at its rank.
        """
        ranker = self._get_ranker()
        options = score_weights, bid, allow, deny, where, exploration, random_state
        request = RankRequest(user, items, {} if context is None else context, k, *options)
        return ranker.build_table(user, ranker.rank_items(request, self._create_context()))

    def observe(
        self,
        rows: TableLike | None = None,
        users: TableLike | None = None,
        items: TableLike | None = None,
    ) -> dict[str, int]:
        """Update the counters and side tables, without retraining the trees.

        Parameters
        ----------
        rows : table, default=None
            Events, in any order. Those that were already observed are skipped. With `event_id`, a
            label may be absent or missing, and arrive later by `observe_labels`. Timestamps that
            are implausibly far in the future raise InputError.
        users, items : table, default=None
            Rows to add to the side tables or to update, by id. An absent column keeps its values.
            In a table with a history, a row is valid from its own time or else from now on.

        Returns
        -------
        counts : dict of str to int
            The number of events that were "counted", were "duplicates", or were "too_late": older
            than the deduplication window.
        """
        state, store = self._fitted
        watermark_us = state.deduplication_window.watermark_us
        state, counts = observe_batch(state, store, rows, users, items, self._create_context())
        self._set_fitted(state, store)
        warn_of_late_events(counts.too_late, state.reader.roles.time, watermark_us)
        return counts._asdict()

    def observe_labels(self, rows: TableLike) -> dict[str, int]:
        """Join late labels to their impressions by `event_id`, and update the counters.

        Labels and impressions may arrive in any order, and may be sent again. An impression without
        a positive label counts as a negative once its `label_delay` has elapsed.

        Parameters
        ----------
        rows : table
            The `event_id` column and any of the `target` columns. A label of 1 is final, and a 0 or
            a missing one changes nothing. For a model with one outcome, a table without the target
            lists positives.

        Returns
        -------
        counts : dict of str to int
            The number of rows that were "counted", were "duplicates", are "pending" until their
            impression arrives, were "too_late" for the deduplication window, or were "negatives".
        """
        state, store = self._fitted
        state, counts = observe_labels(state, store, rows, self._create_context())
        self._set_fitted(state, store)
        warn_of_late_labels(counts.too_late)
        return counts._asdict()

    def delete_users(self, ids: IdsLike) -> dict[str, int]:
        """Remove everything that is keyed by the given users. They become unseen users.

        The trees, and the counters of items and other keys, keep what they have learned from the
        users' older events. Call `save` to replace the model file.

        Parameters
        ----------
        ids : id or list of ids
            Values of the `user` column.

        Returns
        -------
        counts : dict of str to int
            The number of distinct ids that were known, "deleted_users", and not, "unknown_users".
        """
        state, store = self._fitted
        user_codes, unknown_count = encode_user_ids(state.reader, ids)
        if len(user_codes):
            self._set_fitted(*delete_users(state, store, user_codes, self._create_context()))
        return {"deleted_users": len(user_codes), "unknown_users": unknown_count}

    def evaluate(
        self,
        rows: TableLike,
        by: ColumnName | Sequence[ColumnName] | None = None,
        replay: bool = False,
    ) -> dict[str, Any]:
        """Compute CTR metrics on labeled rows, without updating the model.

        Parameters
        ----------
        rows : table
            Events with the `target` column. If they have the `weight` column, it weights every
            metric but the counts.
        by : str, int or list, default=None
            Also compute the metrics by "day", by "cold" (cold start), or by any column of `rows`
            or the side tables.
        replay : bool, default=False
            Update a copy of the counters with `rows`, in time order and every `refresh`.

        Returns
        -------
        metrics : dict
            "rows", "clicks", "log_loss", "auc", "user_auc", "normalised_entropy" and "calibration",
            each None if undefined. "counters" is "frozen", "replayed" or "rebuilt".
            "overlapping_rows" counts the rows that the model has already observed, and
            "excluded_rows" those of them that are too old to score. "by" maps each entry of `by` to
            a list of the same metrics, each with a "group" label. With several outcomes, these are
            the first one's, and "outcomes" has the metrics of each.
        """
        state, store = self._fitted
        context = self._create_context()
        return evaluate_rows(state, store, to_raw_table(rows), to_name_list(by), replay, context)

    def evaluate_policy(
        self,
        log: TableLike,
        propensity: ColumnName = "propensity",
        *,
        items: CandidatesLike = None,
        score_weights: Mapping[Any, float] | None = None,
        bid: ColumnName | None = None,
        allow: IdsLike = None,
        deny: IdsLike = None,
        where: AttributeFilter | None = None,
        exploration: float | None = None,
        context_columns: Sequence[ColumnName] | None = None,
        cluster: ColumnName | None = None,
        confidence: float = DEFAULT_CONFIDENCE,
    ) -> dict[str, Any]:
        """Estimate the reward per impression that `rank` would have earned on logged requests.

        Parameters
        ----------
        log : table
            Labeled impressions from after the training log, not downsampled.
        propensity : str or int, default="propensity"
            The column with the logging policy's probability of that item at that position.
        items : list of ids, table or str, default=None
            The candidates as in `rank`, or the name of a column with each row's list of them.
        score_weights, bid, allow, deny, where, exploration : default=None
            As in `rank`. The reward is the outcomes times `score_weights` and `bid`.
        context_columns : list of str or int, default=None
            The columns that `rank` gets as `context`. None means all that are not about the item.
        cluster : str or int, default=None
            The column of ids within which rows may be correlated. None means `user`.
        confidence : float, default=0.95
            The coverage of each interval.

        Returns
        -------
        result : dict
            "estimates" has the "value", "lower" and "upper" bound of "self_normalised",
            "doubly_robust" and "logged". "effective_rows" and "mean_weight" describe the importance
            weights, and "rows" and "excluded_rows" count the rows.
        """
        policy = RankRequest(
            None, items, {}, 1, score_weights, bid, allow, deny, where, exploration
        )
        options = PolicyOptions(propensity, context_columns, cluster, confidence)
        context = self._create_context()
        return evaluate_policy(self._get_ranker(), to_raw_table(log), policy, options, context)

    def measure_drift(self, rows: TableLike, reference: TableLike | None = None) -> dict[str, Any]:
        """Measure how far each column, and the scores, have shifted since training.

        Parameters
        ----------
        rows : table or path
            Recent rows. They need no labels.
        reference : table or path, default=None
            Earlier rows to compare with, instead of the profile that `fit` saved.

        Returns
        -------
        drift : dict
            "columns" and "scores" list each one's population stability index ("psi") and whether
            it "drifted", with missing and unseen rates or with means. "drifted" is true if any did.
        """
        return measure_drift(self, rows, reference)

    def transform(self, rows: TableLike, replay: bool = False) -> "pyarrow.Table":
        """Compute the features that the trees receive, without updating the model.

        Parameters
        ----------
        rows : table
            Rows with the columns of `schema_`, and with `replay` the `target` column.
        replay : bool, default=False
            Return the features of `evaluate(rows, replay=True)`, not those of `predict(rows)`.

        Returns
        -------
        features : pyarrow.Table
            One float32 column per key of `feature_sources_`, in the row order of `rows`.
        """
        return transform_rows(*self._fitted, rows, replay, self._create_context())

    def shap_values(self, rows: TableLike) -> NDArray[np.float64]:
        """Compute the contribution of each of `columns_` to the log odds.

        Parameters
        ----------
        rows : table
            As in `predict`.

        Returns
        -------
        values : ndarray of shape (row_count, len(columns_) + 1)
            The last column is the base value. Each row sums to the predicted log odds. With several
            outcomes, the shape is (row_count, outcome_count, len(columns_) + 1).
        """
        return explain_rows(*self._fitted, rows, self._create_context())[1]

    def explain(self, rows: TableLike) -> "shap.Explanation":
        """Return `shap_values` in the form that the plots of the shap package accept.

        Parameters
        ----------
        rows : table
            As in `predict`.

        Returns
        -------
        explanation : shap.Explanation of shape (row_count, len(columns_))
            With several outcomes, they are a third axis.
        """
        state, _ = self._fitted
        joined_rows, values = explain_rows(*self._fitted, rows, self._create_context())
        outcome_names = [str(name) for name in state.reader.roles.targets]
        return build_explanation(values, state.reader.joined_schema, joined_rows, outcome_names)

    def reasons(
        self,
        user: Hashable,
        items: CandidatesLike = None,
        context: Mapping[ColumnName, object] | None = None,
        k: int = 10,
        *,
        top: int = 3,
        **options: Any,
    ) -> "pyarrow.Table":
        """Rank items, and name the columns that raise each most above the mean candidate.

        Parameters
        ----------
        user, items, context, k
            As in `rank`.
        top : int, default=3
            Number of reasons per item.
        **options
            The keyword-only arguments of `rank`.

        Returns
        -------
        ranked_items : pyarrow.Table
            The result of `rank`, followed by reason_1, effect_1 (in log odds), reason_2 and so on.
        """
        ranker = self._get_ranker()
        request = RankRequest(user, items, {} if context is None else context, k, **options)
        return rank_with_reasons(ranker, request, top, self._create_context())

    def to_onnx(
        self,
        path: str | PathLike[str] | None = None,
        dtype: DTypeLike = "float64",
        *,
        outcome: ColumnName | None = None,
    ) -> "onnx.ModelProto":
        """Export an ONNX graph from the features of `transform` to click probabilities.

        Parameters
        ----------
        path : str or path-like, default=None
            If given, the graph is also written to this file.
        dtype : {"float64", "float32"}, default="float64"
            The type of the graph's input.
        outcome : str or int, default=None
            The column of `target` to predict. None is the first.

        Returns
        -------
        graph : onnx.ModelProto
        """
        from quickwood.export import export_booster

        state, store = self._fitted
        predictor = state.get_predictor(outcome)
        slope, slope_feature = predictor.slope, predictor.joint_feature
        return export_booster(
            predictor.booster, store.feature_names, path, dtype, slope, slope_feature
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the trees, counters and side tables to one file, which `quickwood.load` reads.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace atomically.
        """
        save_model(path, "ClickModel", self._to_record())
