"""The saved state of a fitted `Recommender`: how it is fitted, validated and updated."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.data import (
    MICROSECONDS_PER_SECOND,
    CategoricalType,
    ColumnName,
    Schema,
    TableLike,
    TimestampType,
    Vocabulary,
    to_raw_table,
)
from quickwood.data.deduplication import DeduplicationWindow, find_repeats
from quickwood.data.event_clock import validate_event_times
from quickwood.model_api.profile import DataProfile
from quickwood.recommender.content_selection import add_cold_item_model, add_content
from quickwood.recommender.events import InteractionBatch
from quickwood.recommender.feature_extractor import FeatureExtractor
from quickwood.recommender.feedback import FeedbackEncoder, warn_about_unused_feedback
from quickwood.recommender.item_features import compute_item_features
from quickwood.recommender.query_clock import QueryClock
from quickwood.recommender.ranker import CandidateRanker
from quickwood.recommender.side_data import SideData, read_training_tables
from quickwood.recommender.training import train_ranker
from quickwood.retrieval import SegmentedLog
from quickwood.retrieval.event_log import UNKNOWN_USER
from quickwood.retrieval.log_statistics import LogStatistics
from quickwood.serialization import register_record, require_valid, to_serializable


def _update_items(ranker: CandidateRanker, side_data: SideData) -> CandidateRanker:
    """Return `ranker` with the attributes, content vectors and cold items of `side_data`."""
    extractor, cold_item_model = ranker.extractor, ranker.cold_item_model
    attributes = extractor.attributes.update_items(side_data.get_table("item", "items").columns)
    extractor, old_content = replace(extractor, attributes=attributes), extractor.generator.content
    if old_content is not None and cold_item_model is not None:
        content = side_data.build_content(extractor.log.item_count)
        if content is None:
            raise InputError("items would leave no two items with an attribute value in common")
        is_cold = extractor.log.item_user_counts == 0
        is_cold[old_content.cold_items] = is_cold[old_content.new_item_start :] = True
        content = replace(
            content,
            has_word_features=old_content.has_word_features,
            retrieves_warm_items=old_content.retrieves_warm_items,
            retrieves_cold_items=old_content.retrieves_cold_items,
            new_item_count=content.item_count - old_content.new_item_start,
        )
        cold_item_model, content = cold_item_model.update_items(
            extractor.generator, content, is_cold
        )
        extractor = extractor.replace_content(content)
    return replace(ranker, extractor=extractor, cold_item_model=cold_item_model)


@register_record("recommender")
@dataclass(frozen=True, eq=False)
class RecommenderState:
    """The root record of a `Recommender` model file. It is immutable, so threads can share it."""

    schema: Schema  # the user, item and optional time columns, in that order
    ranker: CandidateRanker
    parameters: dict[str, Any]  # constructor parameters that the other fields do not determine
    deduplication_window: DeduplicationWindow | None = None
    side_data: SideData = field(default_factory=SideData)
    feedback: FeedbackEncoder | None = None  # None if every event has the same weight
    dislikes: SegmentedLog | None = None  # the events of negative weight, if there is `feedback`
    profile: DataProfile | None = None  # the reference of `measure_drift`; None in format 1

    @classmethod
    def fit(
        cls,
        events: TableLike,
        users: TableLike | None,
        items: TableLike | None,
        *,
        column_names: list[ColumnName],
        parameters: dict[str, Any],
        exclude_seen: bool,
        context: ExecutionContext,
    ) -> "RecommenderState":
        """Run every training stage. `column_names` are the user, item and optional time columns."""
        report_progress("reading events")
        event_id = parameters["event_id"]
        feedback_columns = [parameters[role] for role in ("rating", "event_type", "weight")]
        with context.timer.measure("read_data"):
            raw_table = to_raw_table(events)
            categorical_features = parameters["categorical_features"] or []
            schema, table, side_data = read_training_tables(
                raw_table, users, items, column_names, categorical_features, context
            )
            used_columns = [name for name in (event_id, *feedback_columns) if name is not None]
            warn_about_unused_feedback(raw_table, column_names + used_columns)
            feedback = None
            if any(name is not None for name in feedback_columns):
                feedback = FeedbackEncoder(*feedback_columns).fit(
                    raw_table, parameters["event_weights"]
                )
            batch = InteractionBatch.from_table(raw_table, schema, table, event_id, feedback)
            batch = batch.drop_ignored_events().replace_outlying_timestamps()
            if event_id is not None:
                batch = batch.take_rows(~find_repeats(batch.identity_digests))
            log, window = batch.to_event_log(), batch.create_window()
            if not len(log):
                raise InputError("events has no event with a positive weight")
            dislikes = None
            if feedback is not None:
                dislikes = SegmentedLog.from_event_log(batch.to_event_log(sign=-1))
            del raw_table, batch
        report_progress("fitting the retrievers")
        with context.timer.measure("fit_retrievers"):
            side_data, attributes, content = side_data.fit_features(log)
            extractor = FeatureExtractor.fit(
                log, LogStatistics.from_log(log), attributes, exclude_seen, context
            )
            extractor = add_content(extractor, content)
        ranker = train_ranker(extractor, parameters["random_state"], context)
        with context.timer.measure("fit_retrievers"):
            ranker = add_cold_item_model(ranker)
            if extractor.generator.statistics.has_short_user_lifetimes:
                ranker = replace(ranker, query_clock=QueryClock.fit(extractor.log))
        return cls(
            schema, ranker, to_serializable(parameters), window, side_data, feedback, dislikes
        )

    def validate_fields(self) -> None:
        """Validate that the parts of a loaded record are consistent."""
        column_types = [type(column_type) for column_type in self.schema.column_types.values()]
        time_types = [TimestampType] if self.log.has_timestamps else []
        require_valid(
            column_types == [CategoricalType, CategoricalType, *time_types],
            "the schema must have a user column, an item column and an optional time column, "
            f"got {[column_type.__name__ for column_type in column_types]}",
        )
        for log in self._logs:
            require_valid(
                log.user_count == self.user_vocabulary.size
                and log.item_count == self.item_vocabulary.size,
                "the vocabulary sizes differ from the event log's user_count and item_count: "
                f"{self.user_vocabulary.size} and {self.item_vocabulary.size}, "
                f"not {log.user_count} and {log.item_count}",
            )
            require_valid(
                log.has_weights == (self.feedback is not None) == (self.dislikes is not None),
                "event weights and dislikes are required if and only if there is feedback",
            )
        require_valid(
            self.side_data.items is None or self.side_data.items.row_count <= self.log.item_count,
            "the items table has more rows than there are items",
        )
        self._build_indexes(ExecutionContext.from_n_jobs(None))
        # One request raises on any remaining inconsistency, and builds the caches for serving.
        histories = self.log.get_histories(np.array([UNKNOWN_USER]))
        self.ranker.rank_candidates(histories, self.ranker.extractor.missing_item_mask, k=1)

    def _build_indexes(self, context: ExecutionContext) -> None:
        """Build the slowest caches of a loaded model, in tasks that share no lazy state."""
        base, extractor = self.log.base, self.ranker.extractor

        @np.errstate(all="ignore")  # as in `FeatureExtractor.extract_features`
        def build_item_caches() -> None:
            compute_item_features(extractor.generator, extractor.exclude_seen)

        def build_user_caches() -> None:
            _ = base.has_timestamps and base.user_sequences
            self.user_vocabulary.encode([None])

        base.build_indexes(context)
        context.map_threads(operator.call, [build_item_caches, build_user_caches])

    @property
    def log(self) -> SegmentedLog:
        return self.ranker.extractor.log

    @property
    def _logs(self) -> list[SegmentedLog]:
        return [self.log] if self.dislikes is None else [self.log, self.dislikes]

    @property
    def user_vocabulary(self) -> Vocabulary:
        return self.schema.get_vocabulary(self.schema.names[0])

    @property
    def item_vocabulary(self) -> Vocabulary:
        return self.schema.get_vocabulary(self.schema.names[1])

    def _read_batch(
        self,
        events: TableLike,
        schema: Schema,
        event_id: ColumnName | None,
        context: ExecutionContext,
    ) -> InteractionBatch:
        """Encode `events` with `schema` extended by their new ids."""
        raw_table = to_raw_table(events)
        schema = schema.with_new_categories(raw_table)
        table = schema.convert_table(raw_table, context)
        return InteractionBatch.from_table(raw_table, schema, table, event_id, self.feedback)

    def get_window(self) -> DeduplicationWindow:
        """Return `deduplication_window`, or for format 1 an empty one that starts after the log."""
        if self.deduplication_window is not None:
            return self.deduplication_window
        end_us = round(self.log.end_time * MICROSECONDS_PER_SECOND)
        return DeduplicationWindow(watermark_us=end_us + 1)

    def read_test_events(
        self, events: TableLike, context: ExecutionContext
    ) -> tuple[InteractionBatch, int]:
        """Return the positive `events` not yet fitted or observed, and the number of known ones."""
        raw_table, event_id = to_raw_table(events), self.parameters.get("event_id")
        batch = self._read_batch(
            raw_table, self.schema, event_id if event_id in raw_table.names else None, context
        ).drop_ignored_events()
        is_known = batch.find_logged_events(self.log)
        is_known |= batch.find_duplicates(self.get_window(), self._logs)
        if len(batch) and is_known.all():
            raise InputError(
                f"nothing to evaluate: the model has already fitted or observed all {len(batch):,} "
                "events. Call evaluate before observe, or on a copy saved earlier"
            )
        is_positive = True if batch.weights is None else batch.weights > 0
        return batch.take_rows(~is_known & is_positive), int(is_known.sum())

    def observe(
        self,
        events: TableLike | None,
        users: TableLike | None,
        items: TableLike | None,
        context: ExecutionContext,
    ) -> tuple["RecommenderState", dict[str, int]]:
        """Return the updated state, and the result of `Recommender.observe`."""
        users, items = (
            None if isinstance(rows, list) and not rows else rows for rows in (users, items)
        )
        schema, side_data = self.schema, self.side_data
        if users is not None:
            schema, side_data = side_data.update_users(schema, users)
        if items is not None:
            schema, side_data = side_data.update_items(schema, items)
        if events is None:
            batch = InteractionBatch.create_empty(schema, has_weights=self.feedback is not None)
        else:
            batch = self._read_batch(events, schema, self.parameters.get("event_id"), context)
        if batch.timestamps_us is not None:
            times = self.log.get_times(np.array([0, len(self.log) - 1]))
            first_us, last_us = (times * MICROSECONDS_PER_SECOND).round()
            time_column = self.schema.names[2]
            validate_event_times(batch.timestamps_us, int(first_us), int(last_us), time_column)
        window, used_events = self.get_window(), batch.drop_ignored_events()
        new_events = used_events.take_rows(~used_events.find_duplicates(window, self._logs))
        counts = {"counted": len(new_events), "duplicates": len(used_events) - len(new_events)}
        if self.feedback is not None:
            counts["ignored"] = len(batch) - len(used_events)
        if not len(new_events) and side_data is self.side_data:
            return self, counts

        log = self.log.append_events(new_events.to_event_log())
        if log.base is not self.log.base:
            log.base.build_indexes(context)
        extractor = self.ranker.extractor.replace_log(log)
        if users is not None:
            columns = side_data.get_table("user", "users").columns
            extractor = replace(extractor, attributes=extractor.attributes.update_users(columns))
        ranker = replace(self.ranker, extractor=extractor)
        if items is not None:
            ranker = _update_items(ranker, side_data)
        ranker.extractor.build_caches()
        dislikes = self.dislikes
        if dislikes is not None:
            dislikes = dislikes.append_events(new_events.to_event_log(sign=-1))
        if len(new_events):
            window = new_events.add_to_window(window)
        state = replace(self, schema=batch.schema, ranker=ranker, deduplication_window=window)
        return replace(state, side_data=side_data, dislikes=dislikes), counts
