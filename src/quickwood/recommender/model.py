"""`Recommender`: personalized top-k lists from a log of user-item events."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import DTypeLike

from quickwood.backends.base import get_backend
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.parameters import (
    CommonParams,
    ParameterMixin,
    declare_parameter,
    document_parameters,
    inherit_parameter,
    validate_parameters,
)
from quickwood.core.progress_display import show_progress
from quickwood.core.validation import Constraint, integer_in_range, one_of, optional
from quickwood.data import ColumnName, Schema, TableLike, to_name_list
from quickwood.data.attribute_filter import AttributeFilter
from quickwood.model_api.drift import measure_drift
from quickwood.recommender import explanations, serving
from quickwood.recommender.deletion import delete_users
from quickwood.recommender.evaluation import evaluate_events
from quickwood.recommender.feedback import is_event_weight_mapping
from quickwood.recommender.fit_parameters import resolve_parameters
from quickwood.recommender.profiling import build_profile
from quickwood.recommender.request import (
    IdSelection,
    ItemSelection,
    ListOptions,
    RankingRequest,
    reject_user_options,
    to_id_column,
    validate_k,
)
from quickwood.recommender.state import RecommenderState
from quickwood.recommender.training import VALIDATION_K
from quickwood.serialization import save_model

if TYPE_CHECKING:
    import onnx
    import pyarrow as pa
    import shap

_EVENT_WEIGHTS_CONSTRAINT = Constraint(
    "a dict of numbers, at least one of them positive", is_event_weight_mapping
)
_update_lock = threading.Lock()  # concurrent updates would overwrite each other's state


@document_parameters
@dataclass(eq=False, repr=False)
class Recommender(ParameterMixin):
    """Two-stage top-k recommender for events such as views, purchases or ratings.

    Several retrievers generate a few hundred candidates per user, and gradient-boosted trees rank
    them. If the log also records impressions without a click, use `ClickModel`.

    Attributes
    ----------
    method_ : str
        "ranker", or the name of the retriever that orders the lists instead.
    validation_ : dict of str to float
        Validation NDCG@10 of the ranker and of each retriever.
    schema_ : Schema
        Types and vocabularies of the user, item and time columns.
    timings_ : dict of str to float
        Seconds per stage of the last `fit`. Not saved: empty for a loaded model.

    Examples
    --------
    >>> model = Recommender("user_id", "item_id", "timestamp").fit(events)  # doctest: +SKIP
    >>> model.recommend("u1", k=10)  # doctest: +SKIP
    """

    user: ColumnName = declare_parameter(description="Name of the user id column.")
    item: ColumnName = declare_parameter(description="Name of the item id column.")
    time: ColumnName | None = declare_parameter(
        None, "Name of the timestamp column.", none_means="events are unordered"
    )
    _: KW_ONLY
    rating: ColumnName | None = declare_parameter(
        None,
        "Name of a rating column. A rating below the midpoint of the scale is a dislike, and a "
        "higher one counts for more.",
    )
    event_type: ColumnName | None = declare_parameter(
        None, "Name of a column of event types, such as view and purchase."
    )
    event_weights: dict[Any, float] | None = declare_parameter(
        None,
        "The weight of each event type. 0 ignores a type, and a negative weight marks a dislike.",
        optional(_EVENT_WEIGHTS_CONSTRAINT),
        none_means="the weights of conventional names",
    )
    weight: ColumnName | None = declare_parameter(
        None, "Name of a column of event weights, such as quantities. A negative one is a dislike."
    )
    event_id: ColumnName | None = declare_parameter(
        None, "Name of a column that identifies each event, for deduplication."
    )
    exclude_seen: bool = declare_parameter(
        True,
        "Whether to exclude the items in a user's history from that user's recommendations. "
        "If False, the model also learns repeat consumption.",
        one_of((True, False)),
    )
    categorical_features: ColumnName | list[ColumnName] | None = declare_parameter(
        None, "Numeric columns of the side tables to treat as categorical, such as a brand id."
    )
    n_jobs: int | None = inherit_parameter(CommonParams)
    device: str = inherit_parameter(
        CommonParams, default="cpu", description="The device that trains the trees."
    )
    random_state: int | None = declare_parameter(
        0,
        "Seed of the label windows, negative sampling and trees. None is the same as 0.",
        optional(integer_in_range(0, 2**32 - 1)),
    )
    verbose: int = declare_parameter(
        0, "If positive, print the stages and the validation scores to standard error."
    )

    def __post_init__(self) -> None:
        self._state: RecommenderState | None = None
        self._timings: dict[str, float] = {}

    def fit(
        self, events: TableLike, users: TableLike | None = None, items: TableLike | None = None
    ) -> Self:
        """Fit the retrievers and the ranker.

        Parameters
        ----------
        events : table or path
            One row per event. Only the columns that the parameters name are used.
        users, items : table or path, default=None
            Side tables with one row of attributes per id, keyed by the `user` or `item` column.
            Item attributes may include text and embeddings (lists of floats).

        Returns
        -------
        self : Recommender
        """
        validate_parameters(self)
        column_names, parameters = resolve_parameters(self.get_params())
        get_backend(self.device)  # raises before any data is read
        context = self._context.with_device(self.device).with_new_timer()
        with show_progress(self.verbose):
            state = RecommenderState.fit(
                events,
                users,
                items,
                column_names=column_names,
                parameters=parameters,
                exclude_seen=bool(self.exclude_seen),
                context=context,
            )
        self._state = replace(state, profile=build_profile(state, context))
        self._timings = context.timer.seconds_by_stage
        if self.verbose > 0:
            for method, ndcg in self.validation_.items():
                print(f"validation NDCG@{VALIDATION_K} of {method}: {ndcg:.4f}", file=sys.stderr)
        return self

    def recommend(
        self,
        users: IdSelection,
        k: int = 10,
        *,
        allow: IdSelection = None,
        deny: ItemSelection = None,
        where: AttributeFilter | None = None,
        recent: ItemSelection = None,
        max_per: Mapping[Any, int] | None = None,
        diversity: float = 0.0,
    ) -> "pa.Table":
        """Return the top `k` items for each user.

        Parameters
        ----------
        users : id or array-like of ids
            A user without events (cold start) gets popular items.
        k : int, default=10
            Number of items per user. A list is shorter only if fewer items are eligible.
        allow : id or array-like of ids, default=None
            If given, only these items are eligible. Unknown ids are ignored.
        deny : id, array-like of ids, dict or table, default=None
            Items that are not eligible: for all users, or for each user as a dict of items by user
            or a table of (user, item) rows. Unknown ids are ignored.
        where : dict, default=None
            A condition by column of the items table: a value, a list of values, or a dict of
            "min", "max" and "not". Only items that satisfy all of them are eligible.
        recent : id, array-like of ids, dict or table, default=None
            Items that the user has just chosen, oldest first, in any form of `deny`. They extend
            the history in this call only.
        max_per : dict, default=None
            By column of the items table, the maximum number of a list's items with one value.
        diversity : float, default=0.0
            From 0 to 1, the weight of an item's dissimilarity to those before it in the list.

        Returns
        -------
        pyarrow.Table
            Columns user, item, rank (from 1) and score, which is comparable only within a user.
        """
        state = self._fitted
        request = RankingRequest.from_options(
            state,
            k,
            allow=allow,
            deny=deny,
            where=where,
            recent=recent,
            max_per=max_per,
            diversity=diversity,
        )
        return serving.build_result_table(state, to_id_column(users), request, self._context)

    def recommend_all(self, k: int = 10, **options: Unpack[ListOptions]) -> "Iterator[pa.Table]":
        """Return the top `k` items for every known user, in batches.

        Parameters
        ----------
        k, **options
            As in `recommend`.

        Returns
        -------
        iterator of pyarrow.Table
            Tables like that of `recommend`, of about 100,000 rows each.
        """
        state = self._fitted
        request = RankingRequest.from_options(state, k, **options)
        return serving.generate_result_tables(state, request, self._context)

    def recommend_after(
        self,
        items: IdSelection,
        k: int = 10,
        **options: Unpack[ListOptions],
    ) -> "pa.Table":
        """Return the top `k` items for an anonymous session.

        Parameters
        ----------
        items : id or array-like of ids
            The session's items, oldest first. Unknown ids are ignored.
        k, **options
            As in `recommend`.

        Returns
        -------
        pyarrow.Table
            Columns item, rank and score.
        """
        reject_user_options(options, "recommend_after")
        options["recent"] = to_id_column([] if items is None else items)
        return self.recommend([None], k, **options).drop_columns("user")

    def find_similar_items(
        self, items: IdSelection, k: int = 10, **options: Unpack[ListOptions]
    ) -> "pa.Table":
        """Return the items most similar to each of `items`, by shared users and by content.

        Parameters
        ----------
        items : id or array-like of ids
            Items of the log or of the items table.
        k, **options
            As in `recommend`, except for `recent` and deny lists by user.

        Returns
        -------
        pyarrow.Table
            Columns query (one of `items`), item, rank and score, which is from 0 to 1.
        """
        reject_user_options(options, "find_similar_items")
        state = self._fitted
        request = RankingRequest.from_options(state, k, **options)
        return serving.build_similarity_table(state, to_id_column(items), request, self._context)

    def transform(
        self,
        users: IdSelection,
        k: int = 10,
        **options: Unpack[ListOptions],
    ) -> "pa.Table":
        """Return the recommendations with the features that the ranker scored them on.

        Parameters
        ----------
        users, k, **options
            As in `recommend`.

        Returns
        -------
        pyarrow.Table
            The columns of `recommend`, followed by one float32 column per feature.
        """
        state = self._fitted
        request = RankingRequest.from_options(state, k, **options)
        return serving.build_result_table(
            state, to_id_column(users), request, self._context, with_features=True
        )

    def shap_values(
        self,
        users: IdSelection,
        k: int = 10,
        **options: Unpack[ListOptions],
    ) -> np.ndarray:
        """Return the SHAP values of the rows of `transform`.

        Parameters
        ----------
        users, k, **options
            As in `recommend`.

        Returns
        -------
        ndarray of shape (row_count, feature_count + 1)
            The last column is the base value. Rows of a user without events are NaN.
        """
        table = self.transform(users, k, **options)
        return explanations.compute_shap_values(self._fitted.ranker, table, self._context)

    def explain(
        self,
        users: IdSelection,
        k: int = 10,
        **options: Unpack[ListOptions],
    ) -> "shap.Explanation":
        """Return `shap_values` in the form that the shap package's plots take.

        Parameters
        ----------
        users, k, **options
            As in `recommend`.

        Returns
        -------
        shap.Explanation
        """
        table = self.transform(users, k, **options)
        return explanations.build_shap_explanation(self._fitted.ranker, table, self._context)

    def reasons(
        self,
        users: IdSelection,
        k: int = 10,
        *,
        top: int = 3,
        **options: Unpack[ListOptions],
    ) -> "pa.Table":
        """Return the recommendations with the feature groups that raised each score most.

        Parameters
        ----------
        users, k, **options
            As in `recommend`.
        top : int, default=3
            Number of reasons per row.

        Returns
        -------
        pyarrow.Table
            The columns of `recommend`, followed by reason_1, effect_1, reason_2 and so on.
        """
        table = self.transform(users, k, **options)
        return explanations.compute_reasons(self._fitted.ranker, table, top, self._context)

    def to_onnx(
        self, path: str | PathLike[str] | None = None, dtype: DTypeLike = "float64"
    ) -> "onnx.ModelProto":
        """Export the ranker's trees, whose input is the feature columns of `transform`.

        Parameters
        ----------
        path : str or path-like, default=None
            If given, the file to write.
        dtype : {"float64", "float32"}, default="float64"
            Element type of the input tensor.

        Returns
        -------
        onnx.ModelProto
        """
        return explanations.export_ranker(self._fitted.ranker, path, dtype)

    def observe(
        self,
        events: TableLike | None = None,
        users: TableLike | None = None,
        items: TableLike | None = None,
    ) -> dict[str, int]:
        """Add events, users and items, without retraining.

        Parameters
        ----------
        events : table or path, default=None
            As in `fit`. An event that the model already has is skipped: one with a known
            `event_id`, or else one that equals an earlier call's event in every column. Without
            ids or times, only a whole resent batch is recognized.
        users, items : table or path, default=None
            New or changed rows of the side tables. An absent column keeps its values.

        Returns
        -------
        dict
            The numbers of events "counted" and of "duplicates" and, if the model has ratings,
            event types or weights, of those "ignored" for their weight of 0.
        """
        if events is None and users is None and items is None:
            raise InputError("observe needs events, users or items, but all are None")
        with _update_lock:
            self._state, counts = self._fitted.observe(events, users, items, self._context)
        return counts

    def delete_users(self, ids: IdSelection) -> dict[str, int]:
        """Erase users: their ids, events, dislikes and rows of the users table.

        The trees and the item-to-item models keep what they learned until the next `fit`.

        Parameters
        ----------
        ids : id or array-like of ids

        Returns
        -------
        dict
            The numbers of "deleted_users" and of "unknown_users", which are ignored.
        """
        with _update_lock:
            self._state, counts = delete_users(self._fitted, to_id_column(ids), self._context)
        return counts

    def evaluate(
        self, events: TableLike, k: int = 10, by: ColumnName | Sequence[ColumnName] | None = None
    ) -> dict[str, Any]:
        """Compute top-k metrics on held-out events, with 95% confidence intervals.

        Parameters
        ----------
        events : table or path
            As in `fit`. Events that the model has fitted or observed are excluded.
        k : int, default=10
            List length.
        by : str or list of str, default=None
            Also report by each of these: a column of `events` or of a side table, "history" (the
            user's number of items) or "cold".

        Returns
        -------
        dict
            "ndcg", "recall", "map", "hit_rate" and "candidate_recall" of the "users" who have a
            history, each with bounds such as "ndcg_lower" and "ndcg_upper". "cold_users",
            "cold_items" and "by" have the metrics of those events alone, and "retrievers" those of
            each retriever. Also "k", "method", "coverage", "cold_item_share" and
            "overlapping_rows", which counts the excluded events.
        """
        return evaluate_events(self._fitted, events, validate_k(k), to_name_list(by), self._context)

    def measure_drift(self, rows: TableLike, reference: TableLike | None = None) -> dict[str, Any]:
        """Measure how far each column, and the scores, have shifted since training.

        Parameters
        ----------
        rows : table or path
            Recent events.
        reference : table or path, default=None
            Earlier events to compare with, instead of the profile that `fit` saved.

        Returns
        -------
        drift : dict
            "columns" and "scores" list each one's population stability index ("psi") and whether
            it "drifted", with missing and unseen rates or with means. "drifted" is true if any did.
        """
        return measure_drift(self, rows, reference)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, including its event log, to a file that `quickwood.load` reads.

        Parameters
        ----------
        path : str or path-like
        """
        save_model(path, "Recommender", self._fitted)

    @property
    def schema_(self) -> Schema:
        """The types and vocabularies of the user, item and time columns."""
        return self._fitted.schema

    @property
    def method_(self) -> str:
        """The scoring method: "ranker", or the name of the retriever that validated better."""
        return self._fitted.ranker.method

    @property
    def validation_(self) -> dict[str, float]:
        """The validation NDCG@10 of the ranker and of each retriever."""
        return dict(self._fitted.ranker.validation_scores)

    @property
    def timings_(self) -> dict[str, float]:
        """Seconds per stage of the last `fit`; empty for a loaded model."""
        _ = self._fitted  # raises if the model is not fitted
        return dict(self._timings)

    @classmethod
    def _from_record(cls, record: RecommenderState) -> Self:
        """Return the model that `quickwood.load` read as `record`."""
        model = cls(
            *record.schema.names,
            exclude_seen=record.ranker.extractor.exclude_seen,
            **record.parameters,
        )
        model._state = record
        return model

    @property
    def _fitted(self) -> RecommenderState:
        if self._state is None:
            raise InputError("this Recommender is not fitted yet: call fit first")
        return self._state

    @property
    def _context(self) -> ExecutionContext:
        return ExecutionContext.from_n_jobs(self.n_jobs)
