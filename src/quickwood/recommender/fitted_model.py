"""`FittedModel` for `Recommender`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Self, override

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.data import (
    MICROSECONDS_PER_SECOND,
    ColumnName,
    NumericColumn,
    NumericType,
    RawTable,
    Schema,
    Table,
    TableLike,
    TimestampColumn,
    to_raw_table,
)
from quickwood.jit.random import generate_permutation
from quickwood.model_api import (
    BaselineComparison,
    EvaluateOptions,
    EventClock,
    FittedModel,
    Ids,
    MetricValues,
    ModelMetadata,
    ModelSignature,
    RecommendOptions,
)
from quickwood.model_api.profile import DataProfile, DriftSample
from quickwood.model_api.unit_metrics import UnitMetrics
from quickwood.recommender import explanations
from quickwood.recommender.attributes import look_up_values
from quickwood.recommender.evaluation import compute_user_metrics
from quickwood.recommender.metrics import get_relevant_items
from quickwood.recommender.model import Recommender
from quickwood.recommender.profiling import sample_for_drift
from quickwood.recommender.ranker import RANKER_METHOD
from quickwood.recommender.request import ListOptions, RankingRequest
from quickwood.recommender.state import RecommenderState
from quickwood.retrieval.base import POPULARITY_RETRIEVER

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLED_LIST_LENGTH = 10
_MAX_COMPARED_USERS = 5000


class FittedRecommender(FittedModel):
    """A recommender. For inspection, its rows are the (user, item) pairs that it recommends."""

    def __init__(self, kind: str, model: Recommender) -> None:
        self.kind = kind
        self.user_column = model.user
        self._model = model
        self._context = ExecutionContext.from_n_jobs(model.n_jobs)

    @classmethod
    def from_record(cls, kind: str, record: RecommenderState, n_jobs: int | None) -> Self:
        model = Recommender._from_record(record)
        model.n_jobs = n_jobs
        return cls(kind, model)

    @classmethod
    def from_model(cls, kind: str, model: Recommender) -> Self:
        return cls(kind, model)

    @property
    def _state(self) -> RecommenderState:
        return self._model._fitted

    @property
    @override
    def input_schema(self) -> Schema:
        return self._model.schema_

    def _to_list_options(self, options: RecommendOptions) -> ListOptions:
        """Return the keyword arguments of `Recommender.recommend`, refusing a click model's."""
        if options.context:
            raise self.create_unsupported_error("use a context")
        if options.candidates is not None:
            raise self.create_unsupported_error("take candidates with columns, or items with allow")
        for name in ("score_weights", "bid", "exploration", "random_state"):
            if getattr(options, name) is not None:
                raise self.create_unsupported_error(f"use {name}: train a ClickModel")
        list_options = ListOptions(
            allow=options.allow,
            deny=options.deny,
            where=options.where,
            recent=options.recent,
            max_per=options.max_per,
            diversity=options.diversity or 0.0,
        )
        if options.user_denials is not None:
            list_options["deny"] = options.user_denials
            if options.deny is not None:  # the shared list becomes its complement in `allow`
                items = self._state.item_vocabulary
                is_excluded = RankingRequest.from_options(
                    self._state, options.k, allow=options.allow, deny=options.deny
                ).is_excluded
                list_options["allow"] = items.decode(np.flatnonzero(~is_excluded))
        return list_options

    @override
    def recommend(self, users: Ids, options: RecommendOptions) -> pa.Table:
        k, list_options = options.k, self._to_list_options(options)
        if options.reason_count:
            return self._model.reasons(users, k, top=options.reason_count, **list_options)
        return self._model.recommend(users, k, **list_options)

    @override
    def recommend_for_anonymous_user(
        self, recent_items: Ids, options: RecommendOptions
    ) -> pa.Table:
        list_options = self._to_list_options(options) | ListOptions(recent=recent_items)
        if options.reason_count:
            table = self._model.reasons([None], options.k, top=options.reason_count, **list_options)
        else:
            table = self._model.recommend([None], options.k, **list_options)
        return table.drop_columns("user")

    @override
    def recommend_all(self, options: RecommendOptions) -> Iterator[pa.Table]:
        return self._model.recommend_all(options.k, **self._to_list_options(options))

    @override
    def find_similar_items(self, items: Ids, options: RecommendOptions) -> pa.Table:
        if options.reason_count:
            raise self.create_unsupported_error("give reasons for similar items")
        return self._model.find_similar_items(items, options.k, **self._to_list_options(options))

    @override
    def observe(
        self, data: TableLike | None, users: TableLike | None = None, items: TableLike | None = None
    ) -> dict[str, int]:
        return self._model.observe(data, users, items)

    @override
    def delete_users(self, ids: Ids) -> dict[str, int]:
        return self._model.delete_users(ids)

    @property
    @override
    def event_clock(self) -> EventClock | None:
        if self._model.time is None:
            return None
        latest_us = round(self._state.log.end_time * MICROSECONDS_PER_SECOND)
        return EventClock(latest_us, min(self._state.get_window().watermark_us, latest_us))

    @override
    def save(self, path: str | PathLike[str]) -> None:
        self._model.save(path)

    @override
    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        options.require_subset(("k", "by"), self.kind)
        return self._model.evaluate(data, k=options.cutoff, by=options.by)

    @override
    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        options.require_subset(("k",), self.kind)
        batch, _ = self._state.read_test_events(data, self._context)
        users, _, values, _ = compute_user_metrics(
            self._state, batch.to_event_log(), options.cutoff, self._context
        )
        # Two models may have observed different rows, so a user is identified among all rows.
        user_codes = batch.schema.get_vocabulary(self._model.user).encode(data[self._model.user])
        return UnitMetrics("users", _find_first_rows(user_codes, users), values[RANKER_METHOD])

    @property
    @override
    def profile(self) -> DataProfile | None:
        return self._state.profile

    @override
    def sample_for_drift(self, data: RawTable) -> DriftSample:
        return sample_for_drift(self._state, data, self._context)

    @override
    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        extractor, k = self._state.ranker.extractor, options.cutoff
        batch, _ = self._state.read_test_events(data, self._context)
        test_log = batch.to_event_log()
        relevant_items = get_relevant_items(extractor.log, test_log, extractor.exclude_seen)
        users = np.flatnonzero(relevant_items.row_lengths)
        users = users[generate_permutation(len(users), 0)[:_MAX_COMPARED_USERS]]
        users, _, ndcgs, _ = compute_user_metrics(self._state, test_log, k, self._context, users)
        history_lengths = extractor.log.user_items.row_lengths[users]
        user_values: dict[ColumnName, np.ndarray] = {
            "items in the history": history_lengths.astype(np.float64)
        }
        for name, values in extractor.attributes.user_numbers.items():
            user_values[name] = look_up_values(values, users)
        times = None
        if batch.timestamps_us is not None:
            order = np.argsort(batch.timestamps_us, kind="stable")
            first_times_us = batch.timestamps_us[order[_find_first_rows(batch.users[order], users)]]
            times = TimestampColumn(first_times_us, batch.schema[batch.schema.names[2]].time_zone)
        return BaselineComparison(
            times=times,
            baseline_description="recommends the most popular items",
            baseline_metrics=metrics["retrievers"][POPULARITY_RETRIEVER],
            unit="users",
            metric_name=f"NDCG@{k}",
            model_scores=ndcgs[RANKER_METHOD]["ndcg"],
            baseline_scores=ndcgs[POPULARITY_RETRIEVER]["ndcg"],
            slice_columns={
                name: (NumericColumn(values), NumericType()) for name, values in user_values.items()
            },
        )

    @property
    @override
    def signature(self) -> ModelSignature:
        return ModelSignature.from_schema(self.kind, None, self.input_schema)

    @cached_property
    @override
    def metadata(self) -> ModelMetadata:
        ranker = self._state.ranker
        attributes = ranker.extractor.attributes
        column_roles = dict(zip(self.input_schema.names, ("user", "item", "time"), strict=False))
        for name in (*attributes.user_tags, *attributes.user_numbers):
            column_roles[name] = "user attribute"
        for name in (*attributes.item_tags, *attributes.item_numbers):
            column_roles[name] = "item attribute"
        validation = [
            {"method": method, "ndcg@10": ndcg} for method, ndcg in ranker.validation_scores.items()
        ]
        return ModelMetadata(
            schema=explanations.build_feature_schema(ranker.feature_names),
            feature_names=ranker.feature_names,
            column_types=self.input_schema.describe(),
            column_roles=column_roles,
            settings={"exclude_seen": self._model.exclude_seen, "method": ranker.method},
            prediction_name="score",
            summary={"validation": validation},
        )

    @property
    @override
    def has_trees(self) -> bool:
        return self._state.ranker.booster is not None

    @property
    @override
    def booster(self) -> Booster:
        return explanations.get_booster(self._state.ranker)

    @override
    def sample_table(self, data: TableLike, max_row_count: int) -> Table:
        vocabulary = self._state.user_vocabulary
        users = np.unique(vocabulary.encode(to_raw_table(data)[self._model.user]))
        users = np.intersect1d(users, np.flatnonzero(self._state.log.user_items.row_lengths))
        if not len(users):
            raise InputError("the model has no event of any user in data")
        user_count = max_row_count // _SAMPLED_LIST_LENGTH + 1
        users = users[generate_permutation(len(users), 0)[:user_count]]
        features = self._model.transform(vocabulary.decode(users), _SAMPLED_LIST_LENGTH)
        return explanations.extract_feature_table(features)[1]

    @override
    def predict_table(self, table: Table) -> np.ndarray:
        return self.booster.predict_raw(table.matrix, self._context)

    @override
    def compute_shap_values(self, table: Table) -> np.ndarray:
        explainer = explanations.get_tree_explainer(self._state.ranker)
        return explainer.compute_shap_values(table.matrix, self._context)


def _find_first_rows(user_codes: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return the first index in `user_codes` of each of `users`."""
    distinct_codes, first_rows = np.unique(user_codes, return_index=True)
    return first_rows[distinct_codes.searchsorted(users)]
