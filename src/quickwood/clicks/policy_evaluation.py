"""Off-policy evaluation of the policy that `ClickModel.rank` runs, by replaying logged requests."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from quickwood.clicks.candidate_selection import CandidateSet, is_table
from quickwood.clicks.exploration import compute_propensities
from quickwood.clicks.featurization import create_expired_rows_error, find_expired_rows
from quickwood.clicks.impression_log import ImpressionLog
from quickwood.clicks.logged_requests import (
    iter_row_values,
    read_candidate_lists,
    read_slots,
    select_context_columns,
    to_python_values,
)
from quickwood.clicks.maturity import find_final_labels
from quickwood.clicks.rank_request import RankRequest
from quickwood.clicks.ranking import ItemRanker, Ranking
from quickwood.clicks.reader import LogReader
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.core.validation import validate_parameter
from quickwood.data import (
    MISSING_CODE,
    UNSEEN_CODE,
    ColumnName,
    NumericType,
    RawTable,
    Table,
    Vocabulary,
    prefix_errors,
    to_name_list,
    to_raw_table,
)
from quickwood.metrics.intervals import CONFIDENCE_LEVEL
from quickwood.metrics.off_policy import PolicyRows, estimate_policy_value
from quickwood.model_api.comparison import read_clusters
from quickwood.model_api.evaluation import PolicyOptions, require_positive_total

_PROGRESS_INTERVAL = 1024


class _Decision(NamedTuple):
    """What the policy does for one row."""

    probability: float  # of showing the logged item at the logged position
    item_score: float  # of the logged item; NaN if it is not a candidate
    item_bid: float
    policy_score: float  # the expected score of the item shown; NaN if there is none
    max_bid: float


def evaluate_policy(
    ranker: ItemRanker,
    raw_table: RawTable,
    policy: RankRequest,
    options: PolicyOptions,
    context: ExecutionContext,
) -> dict[str, Any]:
    """Return the result of `ClickModel.evaluate_policy`. `policy` has no user and no context."""
    validate_parameter("confidence", options.confidence, CONFIDENCE_LEVEL)
    if not raw_table.row_count:
        raise InputError("log is empty: there are no rows to evaluate")
    roles = ranker.state.reader.roles
    outcome_weights = np.array(policy.resolve_weights(roles.targets))
    propensities = _read_propensities(raw_table, options.propensity)
    cluster = roles.user if options.cluster is None else options.cluster
    clusters = read_clusters(raw_table, cluster)
    reader, log = _read_usable_events(ranker, raw_table, outcome_weights, context)
    rows = np.arange(raw_table.row_count)[log.get_row_indices()]
    propensities, clusters, table = propensities[rows], clusters[rows], log.take_rows()
    sample_weights = np.ones(len(rows))
    if log.event_labels.weights is not None:
        sample_weights = require_positive_total(log.event_labels.weights)

    replay = _PolicyReplay(ranker, reader, table, raw_table.take_rows(rows), context)
    weights_by_target = dict(zip(roles.targets, outcome_weights.tolist(), strict=True))
    slots, decisions = replay.replay_requests(
        replace(policy, score_weights=weights_by_target), propensities, options.context_columns
    )
    probabilities, item_scores, bids, policy_scores, max_bids = decisions.T
    if policy.bid is None:
        bids = np.ones(len(rows))
    elif policy.bid in raw_table:  # the bids of logged items that are not candidates
        logged_bids = NumericType().convert_column(raw_table[policy.bid]).values[rows]
        bids = np.where(np.isnan(bids), logged_bids, bids)
    rewards = bids * (outcome_weights @ log.event_labels.values)
    max_bid = float(np.fmax.reduce(np.append(max_bids, bids)))
    min_reward, max_reward = (
        max_bid * float(select(outcome_weights, 0).sum()) for select in (np.minimum, np.maximum)
    )

    scales = _fit_position_scales(slots, sample_weights * rewards, sample_weights * item_scores)
    policy_rows = PolicyRows(
        rewards,
        probabilities / propensities,
        bids,
        scales * np.nan_to_num(item_scores),
        scales * np.nan_to_num(policy_scores),
        ~np.isnan(policy_scores),
        sample_weights / sample_weights.mean(),
    )
    return {
        "rows": len(rows),
        "excluded_rows": raw_table.row_count - len(rows),
        "cluster": cluster if isinstance(cluster, str | int) else None,
        "confidence": options.confidence,
        **estimate_policy_value(
            policy_rows, clusters, (min_reward, max_reward), options.confidence
        ),
    }


def _read_propensities(raw_table: RawTable, name: ColumnName) -> np.ndarray:
    with prefix_errors("propensity"):
        values = NumericType().convert_column(raw_table[name]).values.astype(np.float64)
    if (is_invalid := ~((values > 0) & (values <= 1))).any():
        raise InputError(
            f"column {name!r} must have propensities above 0 and at most 1, "
            f"got {values[is_invalid][0]} in {is_invalid.sum():,} rows"
        )
    return values


def _read_usable_events(
    ranker: ItemRanker, raw_table: RawTable, outcome_weights: np.ndarray, context: ExecutionContext
) -> tuple[LogReader, ImpressionLog]:
    """Return the events whose labels are final, and unknown to the model at their time."""
    state, store = ranker.state, ranker.store
    reader = state.reader.with_new_categories(raw_table)
    roles, outcomes = reader.roles, np.flatnonzero(outcome_weights).tolist()
    raw_table.require_columns(roles.targets[outcome] for outcome in outcomes)
    labels = reader.read_labels(raw_table, allows_missing=True)
    log = ImpressionLog.from_table(reader, reader.convert_rows(raw_table, context), labels)
    assert roles.item is not None
    if missing_count := np.count_nonzero(log.take_codes(roles.item) == MISSING_CODE):
        raise InputError(f"column {roles.item!r} is missing in {missing_count:,} rows")
    is_usable = np.ones(len(log), bool)
    for outcome in outcomes:
        is_usable &= find_final_labels(log, store, outcome)
    if not is_usable.any():
        raise InputError("log has no row whose labels are final: their label_delay has not elapsed")
    if roles.time is not None:
        is_usable &= ~find_expired_rows(store, log.timestamps_us)
        if not is_usable.any():
            raise create_expired_rows_error(store, reader)
        is_later = log.timestamps_us > max(state.trained_until_us, default=-np.inf)
        if (is_usable & is_later).any():
            is_usable &= is_later
        else:
            warnings.warn(
                "the model was trained on the period of log, so the estimates are optimistic: "
                "evaluate on a later log",
                stacklevel=4,
            )
    return reader, log.take_events(np.flatnonzero(is_usable))


def _fit_position_scales(slots: np.ndarray, rewards: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the ratio of rewards to scores in each row's slot: `rank` scores only the top one."""
    _, slot_indices = np.unique(slots, return_inverse=True)
    reward_sums, score_sums = (
        np.bincount(slot_indices, np.where(np.isnan(scores), 0, np.abs(values)))
        for values in (rewards, scores)
    )
    return np.divide(reward_sums, score_sums, np.zeros(len(score_sums)), where=score_sums > 0)[
        slot_indices
    ]


@dataclass(frozen=True, eq=False)
class _PolicyReplay:
    """Ranks the request of each row of `table`, whose raw rows are `raw_table`."""

    ranker: ItemRanker
    reader: LogReader  # with the new categories of `table`
    table: Table
    raw_table: RawTable
    context: ExecutionContext

    def replay_requests(
        self, policy: RankRequest, propensities: np.ndarray, context_columns: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's slot, and a matrix with the fields of its `_Decision`."""
        reader, table, roles = self.reader, self.table, self.reader.roles
        assert roles.item is not None
        candidate_lists = None
        if isinstance(policy.items, str):
            with prefix_errors("items"):
                candidate_lists = read_candidate_lists(self.raw_table[policy.items])
        names = select_context_columns(
            reader,
            table,
            propensities,
            None if context_columns is None else to_name_list(context_columns),
            self._list_candidate_columns(policy, candidate_lists),
        )
        slots = np.zeros(table.row_count, np.int64)
        if roles.position is not None:
            top_position = self.ranker.state.context_defaults.get(roles.position)
            position_type = reader.schema[roles.position]
            with prefix_errors(f"column {roles.position!r}"):
                numbered_slots = read_slots(table[roles.position], position_type, top_position)
            if numbered_slots is None:  # each named placement is a list of one item
                names.append(roles.position)
            else:
                slots = numbered_slots
        users = [None] * table.row_count
        if roles.user is not None:
            users = to_python_values(table[roles.user], reader.schema[roles.user])

        greedy_policy = replace(policy, k=int(slots.max()) + 1, exploration=None)
        vocabulary, item_codes = reader.schema.get_vocabulary(roles.item), table[roles.item].codes
        decisions = np.empty((table.row_count, len(_Decision._fields)))
        last_arguments = None
        for row, values in enumerate(iter_row_values(reader, table, names)):
            arguments = users[row], values, candidate_lists and candidate_lists[row]
            if not _are_equal(arguments, last_arguments):  # the rows of one list share a request
                items = policy.items if candidate_lists is None else candidate_lists[row]
                request = replace(greedy_policy, user=users[row], items=items, context=values)
                ranking = self.ranker.rank_items(request, self.context)
                candidate_codes = _encode_candidates(ranking.candidates, vocabulary)
                last_arguments = arguments
            is_logged = candidate_codes == item_codes[row]
            decisions[row] = _compute_decision(
                ranking, is_logged, slots[row], policy.exploration or 0.0
            )
            if row % _PROGRESS_INTERVAL == 0:
                report_progress("ranking the logged requests", row, table.row_count)
        return slots, decisions

    def _list_candidate_columns(
        self, policy: RankRequest, candidate_lists: list[list[Any]] | None
    ) -> list[ColumnName]:
        items = policy.items if candidate_lists is None else next(filter(None, candidate_lists), [])
        names = list(to_raw_table(items).names) if is_table(items) else []
        return [*names, *to_name_list(policy.bid)]


def _are_equal(arguments: object, other_arguments: object) -> bool:
    try:
        return arguments == other_arguments
    except ValueError:  # a candidate has a NumPy array, such as an embedding
        return False


def _encode_candidates(candidates: CandidateSet, vocabulary: Vocabulary) -> np.ndarray:
    """Return the candidates' codes in `vocabulary`, which also has the log's new items."""
    if candidates.raw_ids is not None and UNSEEN_CODE in candidates.codes:
        return vocabulary.encode(candidates.raw_ids)
    return candidates.codes


def _compute_decision(
    ranking: Ranking, is_logged: np.ndarray, slot: int, exploration: float
) -> _Decision:
    """Return the decision at `slot`. `is_logged` marks the logged item among the candidates."""
    scores, bids = ranking.sort_keys, ranking.candidates.bids
    probabilities, policy_score = np.zeros(len(scores)), np.nan
    if slot < len(scores):
        is_greedy = np.arange(len(scores)) == ranking.top_indices[slot]
        probabilities = compute_propensities(is_greedy, len(scores), exploration)
        policy_score = probabilities @ scores
    max_bid = 1.0 if bids is None else bids.max(initial=0)
    indices = np.flatnonzero(is_logged)
    if not len(indices):
        return _Decision(0.0, np.nan, np.nan, policy_score, max_bid)
    index = indices[probabilities[indices].argmax()]  # an id may be listed twice
    bid = 1.0 if bids is None else bids[index]
    return _Decision(probabilities[indices].sum(), scores[index], bid, policy_score, max_bid)
