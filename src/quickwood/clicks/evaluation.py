"""CTR metrics on labeled rows, overall and by slice."""

from typing import Any, NamedTuple

import numpy as np

from quickwood.clicks.counters import CounterStore
from quickwood.clicks.featurization import LabeledFeatures, featurize_labeled_rows
from quickwood.clicks.impression_log import ImpressionLog
from quickwood.clicks.maturity import find_final_labels
from quickwood.clicks.reader import LogReader
from quickwood.clicks.state import ClickModelState
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.data import ColumnName, RawTable, RowSelector, Table, infer_schema
from quickwood.data.slicing import RowSlices, SliceLabel, slice_with_labels
from quickwood.metrics.ctr import compute_ctr_metrics
from quickwood.model_api.unit_metrics import UnitMetrics, compute_ctr_values
from quickwood.objectives import logistic

# Indexed by a bit mask: 1 for a cold user and 2 for a cold item.
COLD_START_LABELS: list[SliceLabel] = ["warm", "cold user", "cold item", "cold user and item"]


class ScoredEvents(NamedTuple):
    """Labeled events in time order, with their predictions."""

    labeled_features: LabeledFeatures
    probabilities: np.ndarray  # (event_count, outcome_count)
    cold_start_indices: np.ndarray  # into COLD_START_LABELS


def score_events(
    state: ClickModelState,
    store: CounterStore,
    raw_table: RawTable,
    replay: bool,
    context: ExecutionContext,
) -> ScoredEvents:
    """Predict the labeled events of `raw_table` from point-in-time features."""
    if not raw_table.row_count:
        raise InputError("rows is empty: there are no rows to evaluate")
    labeled_features = featurize_labeled_rows(state, store, raw_table, replay, context)
    rate_feature_indices = [
        None if id_column is None else store.encoder.get_rate_feature_index(id_column)
        for id_column in (state.reader.roles.user, state.reader.roles.item)
    ]
    log_odds_chunks = []
    cold_start_chunks = []
    for features in labeled_features.feature_chunks:
        log_odds_chunks.append(state.predict_log_odds(features, context))
        cold_start_chunks.append(_compute_cold_start_masks(features, rate_feature_indices))
    probabilities = logistic(np.concatenate(log_odds_chunks))
    return ScoredEvents(labeled_features, probabilities, np.concatenate(cold_start_chunks))


def compute_unit_metrics(
    scored_events: ScoredEvents, store: CounterStore, row_weights: np.ndarray | None
) -> UnitMetrics:
    """Return each event's contribution to the metrics of each outcome whose label is final."""
    reader, log, *_ = scored_events.labeled_features
    roles, values = reader.roles, {}
    rows = np.arange(log.table.row_count)[log.get_row_indices()]
    for outcome, target in enumerate(roles.targets):
        events = np.flatnonzero(find_final_labels(log, store, outcome))
        if not len(events):
            continue
        outcome_values = compute_ctr_values(
            log.event_labels.values[outcome, events],
            scored_events.probabilities[events, outcome],
            None if roles.user is None else log.take_codes(roles.user, events),
            None if row_weights is None else row_weights[rows[events]],
        )
        for name, event_values in outcome_values.items():
            key = f"{target} {name}" if outcome else name
            values[key] = np.full(len(log), np.nan)
            values[key][events] = event_values
    return UnitMetrics("rows", rows, values)


def evaluate_rows(
    state: ClickModelState,
    store: CounterStore,
    raw_table: RawTable,
    slice_columns: list[ColumnName],
    replay: bool,
    context: ExecutionContext,
) -> dict[str, Any]:
    """Return the result of `ClickModel.evaluate`, with `slice_columns` as its `by`."""
    labeled_features, probabilities, cold_start_indices = score_events(
        state, store, raw_table, replay, context
    )
    reader, log = labeled_features.reader, labeled_features.log
    table, weights = log.take_rows(), log.event_labels.weights
    user_codes = None if reader.roles.user is None else table[reader.roles.user].codes

    slicings: dict[str, tuple[RowSlices, list[SliceLabel]]] = {}
    for name in slice_columns:
        if name == "cold" and name not in raw_table:
            slice_indices, labels = cold_start_indices, COLD_START_LABELS
            slicings[name] = RowSlices(slice(None), slice_indices, np.arange(len(labels))), labels
        else:
            slicings[str(name)] = _slice_events(name, raw_table, reader, log, table)

    def evaluate_outcome(outcome: int) -> dict[str, Any]:
        is_final = find_final_labels(log, store, outcome)

        def compute_slice_metrics(
            rows: RowSelector, slice_indices: np.ndarray, slice_count: int
        ) -> list[dict[str, Any]]:
            is_scored = is_final[rows]
            events = np.arange(len(log))[rows][is_scored]
            return compute_ctr_metrics(
                slice_indices[is_scored],
                slice_count,
                log.event_labels.values[outcome, events],
                probabilities[events, outcome],
                user_codes[events] if user_codes is not None and len(events) else None,
                state.click_rates[outcome],
                None if weights is None else weights[events],
            )

        [metrics] = compute_slice_metrics(slice(None), np.zeros(len(log), np.int64), 1)
        metrics["by"] = {}
        for name, (slices, labels) in slicings.items():
            slice_metrics = compute_slice_metrics(slices.rows, slices.slice_indices, len(labels))
            metrics["by"][name] = [
                {"group": label, **values}
                for label, values in zip(labels, slice_metrics, strict=True)
                if values["rows"]
            ]
        return metrics

    targets = reader.roles.targets
    outcome_metrics = {str(name): evaluate_outcome(i) for i, name in enumerate(targets)}
    result = dict(outcome_metrics[str(targets[0])])
    result |= {
        "counters": labeled_features.counter_mode,
        "overlapping_rows": labeled_features.overlapping_count,
        "excluded_rows": labeled_features.excluded_count,
    }
    result["by"] = result.pop("by")  # the last key
    return result | ({"outcomes": outcome_metrics} if len(targets) > 1 else {})


def _compute_cold_start_masks(
    features: np.ndarray, rate_feature_indices: list[int | None]
) -> np.ndarray:
    """Return each row's index in `COLD_START_LABELS`. A cold id has a NaN rate."""
    masks = np.zeros(len(features), np.int64)
    for bit, feature_index in enumerate(rate_feature_indices):
        if feature_index is not None:
            masks += np.isnan(features[:, feature_index]) << bit
    return masks


def _slice_events(
    name: ColumnName,
    raw_table: RawTable,
    reader: LogReader,
    log: ImpressionLog,
    sorted_table: Table,
) -> tuple[RowSlices, list[SliceLabel]]:
    """Slice the events of `log` by the column `name`, which the model need not use, or by "day"."""
    if name == "day" and name not in raw_table:
        if reader.roles.time is None:
            raise InputError("by='day' requires a model with a time column, but time is None")
        name = reader.roles.time
    if name in reader.joined_schema.column_types:
        column = reader.join_side_tables(sorted_table)[name]
        return slice_with_labels(column, reader.joined_schema[name])
    schema, table = infer_schema(raw_table.select([name]))
    return slice_with_labels(table[name].take_rows(log.get_row_indices()), schema[name])
