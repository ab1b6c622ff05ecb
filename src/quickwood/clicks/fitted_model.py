"""`FittedModel` for `ClickModel`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np

from quickwood.boosting import Booster
from quickwood.clicks.chunking import iter_chunks
from quickwood.clicks.evaluation import (
    COLD_START_LABELS,
    ScoredEvents,
    compute_unit_metrics,
    score_events,
)
from quickwood.clicks.explanation import compute_shap_values
from quickwood.clicks.featurization import (
    compute_features,
    create_expired_rows_error,
    find_expired_rows,
)
from quickwood.clicks.maturity import find_final_labels
from quickwood.clicks.model import ClickModel
from quickwood.clicks.policy_evaluation import evaluate_policy
from quickwood.clicks.profiling import sample_for_drift
from quickwood.clicks.rank_request import RankRequest
from quickwood.clicks.reasons import rank_with_reasons
from quickwood.clicks.request_time import add_current_time
from quickwood.clicks.state import SavedClickModel
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.data import (
    ColumnName,
    RawTable,
    Schema,
    Table,
    TableLike,
    split_target,
    to_arrow,
    to_raw_table,
)
from quickwood.data.erasure import list_present_values
from quickwood.metrics.classification import compute_row_log_losses
from quickwood.metrics.ctr import compute_ctr_metrics
from quickwood.model_api import (
    ROW_ORDER_COLUMN,
    BaselineComparison,
    EvaluateOptions,
    EventClock,
    FittedModel,
    Ids,
    LabeledPredictions,
    MetricValues,
    ModelMetadata,
    ModelSignature,
    RecommendOptions,
    add_row_order_column,
)
from quickwood.model_api.evaluation import ColdStartGroups, PolicyOptions, require_positive_total
from quickwood.model_api.profile import DataProfile, DriftSample
from quickwood.model_api.protocol import sample_raw_rows
from quickwood.model_api.unit_metrics import UnitMetrics
from quickwood.objectives import logistic

if TYPE_CHECKING:
    import pyarrow as pa
else:
    from quickwood.data.arrow import pa

_USERS_PER_BATCH = 256


def _share_generator(options: RecommendOptions) -> RecommendOptions:
    """Replace a seed by a generator, so that the users of one request explore independently."""
    if type(options.random_state) is not int or options.random_state < 0:
        return options
    return replace(options, random_state=np.random.default_rng(options.random_state))


class FittedClickModel(FittedModel):
    """A click model, which scores rows and ranks items."""

    def __init__(self, kind: str, model: ClickModel) -> None:
        self.kind = kind
        self.user_column = model.user
        self.weight_column = model._get_fitted_params()["weight"]
        self._model = model
        self._context = ExecutionContext.from_n_jobs(model.n_jobs)

    @classmethod
    def from_record(cls, kind: str, record: SavedClickModel, n_jobs: int | None) -> Self:
        model = ClickModel._from_record(record)
        model.n_jobs = n_jobs
        return cls(kind, model)

    @classmethod
    def from_model(cls, kind: str, model: ClickModel) -> Self:
        return cls(kind, model)

    @property
    @override
    def input_schema(self) -> Schema:
        return self._model.schema_

    @property
    def _targets(self) -> tuple[ColumnName, ...]:
        state, _ = self._model._fitted
        return state.reader.roles.targets

    def _add_implicit_time(self, data: TableLike) -> TableLike:
        """If `time` is `ROW_ORDER_COLUMN`, add it to `data`, continuing after the training rows."""
        if self._model.time != ROW_ORDER_COLUMN:
            return data
        _, store = self._model._fitted
        raw_table = to_raw_table(data, keep_all_rows=True)
        return add_row_order_column(raw_table, store.current_timestamp_us)

    def _prepare_labeled_rows(self, data: TableLike, options: EvaluateOptions) -> RawTable:
        raw_table = to_raw_table(self._add_implicit_time(to_raw_table(data)))
        if options.target is None:
            return raw_table
        _, labels = split_target(raw_table, options.target)
        return raw_table.with_column(self._targets[0], labels)

    @override
    def predict_columns(self, data: TableLike) -> dict[str, np.ndarray]:
        probabilities = self._model.predict(self._add_implicit_time(data))
        if probabilities.ndim == 1:
            return {"probability": probabilities}
        names = [f"probability_{name}" for name in self._targets]
        return dict(zip(names, np.ascontiguousarray(probabilities.T), strict=True))

    @override
    def recommend(self, users: Ids, options: RecommendOptions) -> pa.Table:
        user_ids = to_arrow(list(users)).to_pylist()  # cast to the one type of the output column
        options = _share_generator(options)
        rankings = [self._build_ranking_table(user_id, options) for user_id in user_ids]
        return pa.concat_tables(rankings, promote_options="permissive")

    @override
    def rank_for_user(self, user: object, options: RecommendOptions) -> list[dict[str, Any]]:
        if options.reason_count:
            return super().rank_for_user(user, options)
        ranker = self._model._get_ranker()
        ranking = ranker.rank_items(self._create_request(user, options), self._context)
        return ranker.build_rows(user, ranking)

    def _build_ranking_table(self, user_id: object, options: RecommendOptions) -> pa.Table:
        ranker, request = self._model._get_ranker(), self._create_request(user_id, options)
        if options.reason_count:
            return rank_with_reasons(ranker, request, options.reason_count, self._context)
        return ranker.build_table(user_id, ranker.rank_items(request, self._context))

    def _create_request(self, user_id: object, options: RecommendOptions) -> RankRequest:
        for name in ("recent", "user_denials", "max_per", "diversity"):
            if getattr(options, name) is not None:
                raise self.create_unsupported_error(f"use {name}: train a Recommender")
        time_column, context = self._model.time, options.context or {}
        if options.uses_current_time and time_column not in (None, ROW_ORDER_COLUMN):
            context = add_current_time(context, time_column)
        return RankRequest(
            user_id,
            options.candidates,
            context,
            options.k,
            options.score_weights,
            options.bid,
            options.allow,
            options.deny,
            options.where,
            options.exploration,
            options.random_state,
        )

    @override
    def recommend_all(self, options: RecommendOptions) -> Iterator[pa.Table]:
        if self.user_column is None:
            raise self.create_unsupported_error("list its users: train with a user column")
        user_ids = list_present_values(self.input_schema.get_vocabulary(self.user_column))
        options = _share_generator(options)
        for start in range(0, len(user_ids), _USERS_PER_BATCH):
            report_progress("recommending", start, len(user_ids))
            yield self.recommend(user_ids[start : start + _USERS_PER_BATCH].to_pylist(), options)

    @override
    def observe(
        self, data: TableLike | None, users: TableLike | None = None, items: TableLike | None = None
    ) -> dict[str, int]:
        if self._model.time == ROW_ORDER_COLUMN:
            raise self.create_unsupported_error(
                "be updated: events without timestamps cannot be deduplicated"
            )
        return self._model.observe(data, users=users, items=items)

    @override
    def observe_labels(self, data: TableLike) -> dict[str, int]:
        return self._model.observe_labels(data)

    @override
    def delete_users(self, ids: Ids) -> dict[str, int]:
        return self._model.delete_users(ids)

    @property
    @override
    def event_clock(self) -> EventClock | None:
        state, store = self._model._fitted
        if self._model.time is None or self._model.time == ROW_ORDER_COLUMN:
            return None
        latest_us = store.latest_timestamp_us
        return EventClock(latest_us, min(state.deduplication_window.watermark_us, latest_us))

    @override
    def save(self, path: str | PathLike[str]) -> None:
        self._model.save(path)

    @override
    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        options.require_subset(("target", "by", "replay"), self.kind)
        raw_table = self._prepare_labeled_rows(data, options)
        return self._model.evaluate(raw_table, by=options.by or (), replay=bool(options.replay))

    def _score_events(self, data: TableLike, options: EvaluateOptions) -> ScoredEvents:
        raw_table = self._prepare_labeled_rows(data, options)
        return score_events(*self._model._fitted, raw_table, bool(options.replay), self._context)

    @override
    def predict_labeled(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        return self._predict_first_outcome(data, options)[0]

    def _predict_first_outcome(
        self, data: TableLike, options: EvaluateOptions
    ) -> tuple[LabeledPredictions, np.ndarray]:
        """Return the events with a final label, and their `COLD_START_LABELS` indices."""
        (reader, log, *_), probabilities, cold_start_indices = self._score_events(data, options)
        is_final = find_final_labels(log, self._model._fitted[1], 0)
        log = log.take_events(is_final)
        table = reader.join_side_tables(log.take_rows())
        if (weights := log.event_labels.weights) is not None:
            require_positive_total(weights)
        labeled = LabeledPredictions(
            reader.joined_schema, table, log.labels, probabilities[is_final, 0], weights
        )
        return labeled, cold_start_indices[is_final]

    @override
    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        options.require_subset(("target", "replay"), self.kind)
        scored_events = self._score_events(data, options)
        return compute_unit_metrics(scored_events, self._model._fitted[1], options.row_weights)

    @override
    def evaluate_policy(
        self, data: TableLike, policy: RecommendOptions, options: PolicyOptions
    ) -> MetricValues:
        raw_table, request = (
            self._prepare_labeled_rows(data, EvaluateOptions()),
            self._create_request(None, policy),
        )
        return evaluate_policy(
            self._model._get_ranker(), raw_table, request, options, self._context
        )

    @property
    @override
    def profile(self) -> DataProfile | None:
        return self._model._fitted[0].profile

    @override
    def sample_for_drift(self, data: RawTable) -> DriftSample:
        raw_table = to_raw_table(self._add_implicit_time(data))
        return sample_for_drift(*self._model._fitted, raw_table, self._context)

    def _predict_probabilities(self, feature_batches: Iterable[np.ndarray]) -> np.ndarray:
        state, _ = self._model._fitted
        predict_log_odds = partial(state.predictor.predict_log_odds, context=self._context)
        return logistic(np.concatenate(list(map(predict_log_odds, feature_batches))))

    @override
    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        state, _ = self._model._fitted
        labeled_predictions, cold_start_indices = self._predict_first_outcome(data, options)
        time_column, cold_start = state.reader.roles.time, None
        if state.reader.roles.id_columns:
            description = "A cold user or item has no event in the counters."
            cold_start = ColdStartGroups(cold_start_indices, COLD_START_LABELS, description)
        labels, weights = labeled_predictions.labels, labeled_predictions.weights
        baseline_probabilities = np.full(len(labels), state.click_rate)
        slice_indices, user_codes = np.zeros(len(labels), np.int64), np.ones(len(labels), np.int64)
        (baseline_metrics,) = compute_ctr_metrics(
            slice_indices, 1, labels, baseline_probabilities, user_codes, state.click_rate, weights
        )
        return BaselineComparison(
            baseline_description="always predicts the CTR of the training log",
            baseline_metrics=baseline_metrics,
            unit="rows",
            metric_name="log loss",
            model_scores=compute_row_log_losses(labels, labeled_predictions.predictions),
            baseline_scores=compute_row_log_losses(labels, baseline_probabilities),
            slice_columns=labeled_predictions.select_columns(slice_columns),
            labeled_predictions=labeled_predictions,
            times=None
            if time_column in (None, ROW_ORDER_COLUMN)
            else labeled_predictions.table[time_column],
            cold_start=cold_start,
        )

    @property
    @override
    def signature(self) -> ModelSignature:
        state, _ = self._model._fitted
        target = self._targets if len(self._targets) > 1 else self._targets[0]
        return ModelSignature.from_schema(
            self.kind, target, self.input_schema, state.reader.unused_columns
        )

    @cached_property
    @override
    def metadata(self) -> ModelMetadata:
        state, store = self._model._fitted
        reader, role_columns = state.reader, dict(state.reader.roles.list_roles())
        column_roles = reader.roles.columns
        for id_column, names in reader.side_column_names.items():
            column_roles |= dict.fromkeys(names.values(), f"{column_roles[id_column]} attribute")
        column_roles |= dict.fromkeys(reader.unused_columns, "unused")
        params = self._model._get_fitted_params()
        settings = {name: value for name, value in params.items() if name not in role_columns}
        settings["counters"] = [
            " x ".join(map(str, key.source_columns)) + key.name_suffix for key in store.encoder.keys
        ]
        return ModelMetadata(
            schema=reader.joined_schema,
            feature_names=store.feature_names,
            column_types=reader.joined_schema.describe(),
            column_roles=column_roles,
            settings=settings,
            prediction_name="click probability",
            class_names=["no click", "click"],
        )

    @property
    @override
    def booster(self) -> Booster:
        state, _ = self._model._fitted
        return state.predictor.booster

    @override
    def sample_table(self, data: TableLike, max_row_count: int) -> Table:
        state, store = self._model._fitted
        time_column = state.reader.roles.time
        if time_column not in (None, ROW_ORDER_COLUMN):  # sample the rows that can be scored
            data = to_raw_table(data)
            times = state.reader.schema[time_column].convert_column(data[time_column])
            if (is_expired := find_expired_rows(store, times.timestamps_us)).any():
                if is_expired.all():
                    raise create_expired_rows_error(store, state.reader)
                data = data.take_rows(~is_expired)
        rows = self._add_implicit_time(sample_raw_rows(data, max_row_count))
        return state.reader.join_side_tables(state.reader.convert_rows(rows, self._context))

    @override
    def predict_table(self, table: Table) -> np.ndarray:
        state, store = self._model._fitted
        batches = map(table.take_rows, iter_chunks(table.row_count))
        return self._predict_probabilities(
            compute_features(store, state.reader, batch) for batch in batches
        )

    @override
    def compute_shap_values(self, table: Table) -> np.ndarray:
        return compute_shap_values(*self._model._fitted, table, self._context)
