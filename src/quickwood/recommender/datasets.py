"""Builds the ranker's training data: retrieved candidates, labeled by the user's later events.

A *query* is one user in one label window.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quickwood.boosting import Dataset
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.jit.random import hash_index
from quickwood.recommender.feature_extractor import FeatureExtractor
from quickwood.recommender.label_windows import (
    has_ordered_histories,
    plan_label_windows,
)
from quickwood.recommender.metrics import get_relevant_items
from quickwood.retrieval import EventLog, SegmentedLog
from quickwood.retrieval.candidate_generator import DEFAULT_DEPTH, split_into_user_blocks
from quickwood.retrieval.csr import CsrMatrix, find_entries, gather_values
from quickwood.retrieval.sequence_trainer import SequenceTrainer

MAX_VALIDATION_QUERIES = 2_000
# Negatives are sampled at a rate proportional to their fusion score, because the hard negatives
# determine the order at the top of a list.
SAMPLING_RATE_PER_FUSION_SCORE = 2.0
MIN_SAMPLING_RATE = 0.05
# A label's weight is (1 + the number of the user's label visits before it) to minus this power.
# A time window is a short horizon already, so its labels decay more slowly.
LABEL_DECAY_EXPONENT = 1.0
TIME_WINDOW_DECAY_EXPONENT = 0.25
# Fractions of the sequence model's training budget: from scratch, over all later time windows,
# and for the final model, which continues from that of the last window.
INITIAL_BUDGET_FRACTION = 0.7
WINDOW_BUDGET_FRACTION = 0.3
FINAL_BUDGET_FRACTION = 0.4


class ValidationBatch(NamedTuple):
    """A block of validation queries with all of their candidates, without negative sampling."""

    relevant_items: CsrMatrix
    top_items: dict[str, CsrMatrix]  # by retriever name
    candidates: CsrMatrix
    matrix: NDArray[np.float32]  # (candidates, features)


class RankerDatasets(NamedTuple):
    """The batches of all label windows."""

    training_batches: list[Dataset]
    holdout_batches: list[Dataset]  # sampled rows of the validation queries, for the final fit
    validation_batches: list[ValidationBatch]


def concatenate_batches(batches: list[Dataset]) -> Dataset:
    """Concatenate `batches` into one column-major dataset, with weights normalized to mean 1."""
    matrix = np.concatenate([np.transpose(batch.matrix) for batch in batches], axis=1).T
    target = np.concatenate([batch.target for batch in batches])
    weight = np.concatenate([batch.weight for batch in batches])
    offset = np.concatenate([batch.offset for batch in batches])
    return Dataset(matrix, target, weight / weight.mean(), offset)


def weight_labels(label_log: EventLog, exponent: float) -> EventLog:
    """Return `label_log` with weights that decay with the user's number of earlier visits in it."""
    offsets, events, _ = label_log.by_user
    visit_indices = np.cumsum(np.diff(label_log.times[events], prepend=0) != 0)
    earlier_counts = visit_indices - visit_indices[offsets[label_log.users[events]]]
    weights = np.empty(len(events), np.float32)
    weights[events] = (1.0 + earlier_counts) ** -exponent
    if label_log.weights is not None:
        weights *= label_log.weights
    return replace(label_log, weights=weights)


def _sample_negatives(
    candidates: CsrMatrix, label_weights: np.ndarray, uniform_draws: np.ndarray
) -> tuple[NDArray[np.bool_], Dataset]:
    """Return the mask of the sampled candidates, and their dataset without its matrix.

    Queries without a positive are dropped. The offset corrects for the sampling rate and
    includes the query's base rate, so that the trees need not model user activity.
    """
    is_positive = label_weights > 0
    positive_sums = candidates.repeat_per_entry(candidates.sum_rows(label_weights))
    negative_counts = candidates.repeat_per_entry(candidates.sum_rows(~is_positive))
    rates = (SAMPLING_RATE_PER_FUSION_SCORE * candidates.values).clip(MIN_SAMPLING_RATE, 1)
    is_sampled = (is_positive | (uniform_draws < rates)) & (positive_sums > 0)
    positive_sums = positive_sums[is_sampled]
    offset = np.log(positive_sums / (negative_counts[is_sampled] + 1) / rates[is_sampled])
    # The square root keeps very active users from dominating the loss.
    weight = np.where(is_positive, label_weights, 1)[is_sampled] / np.sqrt(positive_sums)
    return is_sampled, Dataset(None, is_positive[is_sampled].astype(np.float32), weight, offset)


def _build_batch(
    extractor: FeatureExtractor,
    relevant_items: CsrMatrix,
    seed: int,
    users: np.ndarray,
    *,
    is_validation: bool,
) -> tuple[Dataset, ValidationBatch | None]:
    """Return the sampled rows of `users` and, if `is_validation`, all of their candidates too."""
    profiles, retrieval = extractor.retrieve_candidates(
        extractor.log.get_histories(users), extractor.missing_item_mask, DEFAULT_DEPTH
    )
    candidates = retrieval.candidates
    relevant_items = relevant_items.take_rows(users)
    entries = find_entries(relevant_items, candidates, extractor.log.item_count)
    label_weights = gather_values(relevant_items.values, entries, 0)
    uniform_draws = np.random.default_rng([seed, users[0]]).random(len(entries))
    is_sampled, batch = _sample_negatives(candidates, label_weights, uniform_draws)
    if not is_validation:
        sampled_candidates = candidates.filter_entries(is_sampled)
        matrix = extractor.extract_features(profiles, retrieval, sampled_candidates).to_matrix()
        return replace(batch, matrix=matrix), None
    matrix = extractor.extract_features(profiles, retrieval, candidates).to_matrix()
    validation_batch = ValidationBatch(relevant_items, retrieval.top_items, candidates, matrix)
    return replace(batch, matrix=matrix[is_sampled]), validation_batch


def _sample_user_blocks(
    user_mask: np.ndarray, max_user_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Sample up to `max_user_count` of the users in `user_mask`, and split them into blocks."""
    users = rng.permutation(np.flatnonzero(user_mask))[:max_user_count]
    return split_into_user_blocks(np.sort(users))


def build_ranker_datasets(
    extractor: FeatureExtractor, seed: int, context: ExecutionContext
) -> tuple[RankerDatasets, FeatureExtractor]:
    """Retrieve and label candidates point-in-time in each label window of `extractor.log`.

    Also returns `extractor` with a sequence model of the whole log, if its histories are ordered.
    """
    log = extractor.log.to_event_log()
    rng = np.random.default_rng(seed)
    plan = plan_label_windows(log, extractor.generator.statistics, rng)
    datasets = RankerDatasets([], [], [])
    is_ordered = has_ordered_histories(log)
    decay_exponent = TIME_WINDOW_DECAY_EXPONENT if plan.is_nested else LABEL_DECAY_EXPONENT
    refitted_extractor = trainer = None
    trained_window_index, remaining_query_count = 0, plan.max_query_count
    for window_index, window in enumerate(plan.windows):
        report_progress("retrieving past candidates", window_index, plan.window_count)
        feature_log = SegmentedLog.from_single_segment(log.filter_events(window.feature_mask))
        label_log = weight_labels(log.filter_events(window.label_mask), decay_exponent)
        relevant_items = get_relevant_items(feature_log, label_log, extractor.exclude_seen)
        has_positives = relevant_items.row_lengths > 0
        if window.needs_refit:
            refitted_extractor = None  # deferred to the next window that has positives
        if not has_positives.any():
            continue
        if refitted_extractor is None and not is_ordered:
            refitted_extractor = extractor.refit_models(feature_log.base, context)
        elif refitted_extractor is None:
            if trainer is None or not plan.is_nested:  # otherwise it has not seen these labels
                trainer, budget = SequenceTrainer(seed), INITIAL_BUDGET_FRACTION
            else:
                new_window_count = window_index - trained_window_index
                budget = WINDOW_BUDGET_FRACTION * new_window_count / plan.window_count
            trained_window_index = window_index
            refitted_extractor = extractor.refit_models(feature_log.base, context)
            sequence_model = trainer.train(feature_log.base, budget, context)
            refitted_extractor = refitted_extractor.replace_sequence_model(sequence_model)
        window_extractor = refitted_extractor.replace_log(feature_log)
        window_extractor.build_caches()
        build_batch = partial(
            _build_batch, window_extractor, relevant_items, hash_index(seed, window_index)
        )

        blocks = _sample_user_blocks(
            has_positives & ~window.validation_user_mask,
            remaining_query_count // (plan.window_count - window_index),
            rng,
        )
        remaining_query_count -= sum(map(len, blocks))
        for batch, _ in context.map_threads(partial(build_batch, is_validation=False), blocks):
            datasets.training_batches.append(batch)

        blocks = _sample_user_blocks(
            has_positives & window.validation_user_mask,
            MAX_VALIDATION_QUERIES // plan.validation_window_count,
            rng,
        )
        results = context.map_threads(partial(build_batch, is_validation=True), blocks)
        for batch, validation_batch in results:
            assert validation_batch is not None
            datasets.holdout_batches.append(batch)
            datasets.validation_batches.append(validation_batch)
    if not is_ordered:
        return datasets, extractor
    sequence_model = (trainer or SequenceTrainer(seed)).train(log, FINAL_BUDGET_FRACTION, context)
    return datasets, extractor.replace_sequence_model(sequence_model)
