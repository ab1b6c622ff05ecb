"""Item cold start: a Poisson regression that scores items without events by their content alone.

The ranker cannot score them, since all its positives have events. The regression is fitted on a
simulated cold start: the events of one fold of the items at a time are hidden, except as labels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quickwood.core.blas import limit_blas_threads
from quickwood.core.ragged import compute_offsets
from quickwood.recommender.cold_item_features import ITEM_FEATURE_COUNT, mark_cold_items
from quickwood.recommender.content_features import PROFILE_NAMES, compute_content_similarities
from quickwood.recommender.exploration import promote_best_candidates, reserve_slots
from quickwood.retrieval import CandidateGenerator, SegmentedLog
from quickwood.retrieval.candidate_generator import split_into_user_blocks
from quickwood.retrieval.content import ContentModel
from quickwood.retrieval.csr import CsrMatrix, find_entries
from quickwood.retrieval.csr_operations import select_top_k
from quickwood.retrieval.event_log import UserHistories
from quickwood.retrieval.user_profiles import UserProfiles
from quickwood.serialization import Array2D, register_record, require_valid

ITEM_FOLD_COUNT = 6
MAX_USERS_PER_FOLD = 1500
TRAINING_DEPTH = 40
LABEL_FRACTION = 0.1  # of a user's events, the latest ones
NEGATIVE_SAMPLING_RATE = 0.1
MIN_POSITIVE_COUNT = 30
L2_PENALTY = 0.3
DEFAULT_SLOPE = 1.0  # of each similarity, if there are too few positives to fit them
# The least fraction of a user's next items that the other candidates are assumed to cover.
MIN_CANDIDATE_RECALL = 0.4
# The rate of a user's n-th best cold item is divided by n to this power. Content gives similar
# items equal rates, so an overestimate would otherwise fill the list.
RANK_DISCOUNT_EXPONENT = 0.5
_SIMILARITY_COUNT = 2 * len(PROFILE_NAMES)
_PAIR_FEATURE_COUNT = _SIMILARITY_COUNT + 1
_FEATURE_COUNT = _PAIR_FEATURE_COUNT + ITEM_FEATURE_COUNT
# The two regressions. A cold item of `fit` may be unsold, whereas one that `observe` adds is new.
_FITTED_ITEM, _NEW_ITEM = range(2)


def _get_popularity(generator: CandidateGenerator) -> np.ndarray:
    log = generator.log
    return generator.popularity if generator.has_global_query_time else log.item_user_counts


def _build_pair_features(
    content: ContentModel, profiles: UserProfiles, items: CsrMatrix
) -> np.ndarray:
    """Return shape (_PAIR_FEATURE_COUNT, entries of `items`)."""
    similarities = compute_content_similarities(content, profiles, items)
    features = np.empty((_PAIR_FEATURE_COUNT, len(items.columns)))
    features[:-1] = np.sqrt(np.fmax(similarities, 0)).reshape(_SIMILARITY_COUNT, -1)
    features[-1] = items.repeat_per_entry(np.log1p(profiles.uniform.row_lengths))
    return features


def sample_users(log: SegmentedLog, max_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return blocks of up to `max_count` users in all, each with at least two items."""
    users = rng.permutation(np.flatnonzero(log.user_items.row_lengths > 1))[:max_count]
    return split_into_user_blocks(np.sort(users))


def split_histories(
    histories: UserHistories, has_timestamps: bool, rng: np.random.Generator
) -> tuple[UserHistories, CsrMatrix]:
    """Return `histories` without their latest events, and those events. Unordered: random ones."""
    events = CsrMatrix(
        histories.offsets, histories.items, np.ones(len(histories.items), np.float32)
    )
    if has_timestamps:
        cutoffs = events.offsets[1:] - np.ceil(LABEL_FRACTION * events.row_lengths).astype(np.int64)
        is_label = histories.times >= events.repeat_per_entry(histories.times[cutoffs])
    else:
        is_label = rng.random(len(events.columns)) < LABEL_FRACTION
    return _filter_histories(histories, ~is_label), events.filter_entries(is_label)


def _filter_histories(histories: UserHistories, mask: np.ndarray) -> UserHistories:
    return UserHistories(
        histories.users,
        compute_offsets(mask)[histories.offsets],
        histories.items[mask],
        histories.times[mask],
        histories.weights[mask] if len(histories.weights) else histories.weights,
    )


def _simulate_cold_start(
    generator: CandidateGenerator, is_hidden: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield blocks with a column per sampled cold candidate, if the items `is_hidden` were cold.

    The rows are the features, the label, the user's label count, and whether the item has events.
    """
    assert generator.content is not None
    log, has_events = generator.log, generator.log.item_user_counts > 0
    is_cold = is_hidden | ~has_events
    content, item_features = mark_cold_items(generator.content, _get_popularity(generator), is_cold)
    for block in sample_users(log, MAX_USERS_PER_FOLD, rng):
        past, labels = split_histories(log.get_histories(block), log.has_timestamps, rng)
        profiles = generator.build_profiles(_filter_histories(past, ~is_hidden[past.items]))
        items = select_top_k(content.search_cold_items(profiles), TRAINING_DEPTH, ~is_cold)
        is_positive = find_entries(labels, items, log.item_count) >= 0
        exposures = items.repeat_per_entry(labels.row_lengths)
        is_sampled = is_positive | (rng.random(len(exposures)) < NEGATIVE_SAMPLING_RATE)
        is_sampled &= exposures > 0
        items = items.filter_entries(is_sampled)
        yield np.vstack(
            [
                _build_pair_features(content, profiles, items),
                item_features[:, content.cold_items.searchsorted(items.columns)],
                is_positive[is_sampled],
                exposures[is_sampled],
                has_events[items.columns],
            ]
        )


def _fit_coefficients(rows: np.ndarray, item_count: int) -> np.ndarray:
    """Return the slopes and the intercept of the log probability of being a user's next item."""
    from sklearn.linear_model import PoissonRegressor

    features, (is_positive, exposures) = rows[:-2].T, rows[-2:]
    if is_positive.sum() < MIN_POSITIVE_COUNT:
        coefficients = np.zeros(_FEATURE_COUNT + 1)
        coefficients[:_SIMILARITY_COUNT] = DEFAULT_SLOPE
        coefficients[-1] = -np.log(item_count) - 2 * DEFAULT_SLOPE
        return coefficients
    weights = exposures**0.5 / np.where(is_positive, 1, NEGATIVE_SAMPLING_RATE)
    rates = is_positive / exposures
    mean_rate = np.average(rates, weights=weights)
    alpha = L2_PENALTY / is_positive.sum()
    model = PoissonRegressor(alpha=alpha, solver="newton-cholesky")
    with limit_blas_threads():
        model.fit(features, rates / mean_rate, weights)
    return np.append(model.coef_, model.intercept_ + np.log(mean_rate))


@register_record("cold_item_model")
@dataclass(frozen=True, eq=False)
class ColdItemModel:
    """Estimates the probability that a cold item is a user's next item."""

    # A row per regression: the slopes of the pair and the item features, then the intercept.
    coefficients: Array2D[np.float64]
    item_terms: NDArray[np.float32]  # by item code: the intercept plus the item features' terms
    max_score_gap: float = 0.0  # over which a cold item of `fit` is promoted into a list

    @classmethod
    def fit(cls, generator: CandidateGenerator) -> Self:
        """Fit on the log and the content model of `generator`. Then call `update_items`."""
        item_count, rng = generator.log.item_count, np.random.default_rng(0)
        folds = rng.integers(ITEM_FOLD_COUNT, size=item_count)
        blocks = [np.empty((_FEATURE_COUNT + 3, 0))]
        for fold in range(ITEM_FOLD_COUNT):
            blocks += _simulate_cold_start(generator, folds == fold, rng)
        rows = np.hstack(blocks)
        subsets = rows[:-1], rows[:-1, rows[-1] > 0]  # for _FITTED_ITEM and _NEW_ITEM
        coefficients = np.array([_fit_coefficients(subset, item_count) for subset in subsets])
        return cls(coefficients, np.empty(0, np.float32))

    def validate_fields(self) -> None:
        require_valid(
            self.coefficients.shape == (2, _FEATURE_COUNT + 1),
            f"ColdItemModel.coefficients has the wrong shape: {self.coefficients.shape}",
        )

    def update_items(
        self, generator: CandidateGenerator, content: ContentModel, is_cold: np.ndarray
    ) -> tuple[Self, ContentModel]:
        """Return this model and `content`, both for the cold items in mask `is_cold`."""
        content, features = mark_cold_items(content, _get_popularity(generator), is_cold)
        coefficients = self._get_coefficients(content, content.cold_items)
        item_terms = np.zeros(content.item_count, np.float32)
        slopes, intercepts = coefficients[_PAIR_FEATURE_COUNT:-1], coefficients[-1]
        item_terms[content.cold_items] = (slopes * features).sum(axis=0) + intercepts
        return replace(self, item_terms=item_terms), content

    def _get_coefficients(self, content: ContentModel, items: np.ndarray) -> np.ndarray:
        """Return the coefficients that apply to each of `items`, as columns."""
        return self.coefficients[
            np.where(items < content.new_item_start, _FITTED_ITEM, _NEW_ITEM)
        ].T

    def update_scores(
        self,
        scores: np.ndarray,
        generator: CandidateGenerator,
        profiles: UserProfiles,
        candidates: CsrMatrix,
    ) -> None:
        """Overwrite the `scores` of the cold `candidates`, on the scale of the others' log odds.

        A cold item that has received events keeps its score if that is higher.
        """
        content = generator.content
        assert content is not None
        is_cold = content.is_cold.take(candidates.columns, mode="clip")
        items = candidates.filter_entries(is_cold)
        slopes = self._get_coefficients(content, items.columns)[:_PAIR_FEATURE_COUNT]
        log_rates = (slopes * _build_pair_features(content, profiles, items)).sum(axis=0)
        log_rates += self.item_terms[items.columns]
        candidate_odds = candidates.sum_rows(np.exp(scores, dtype=np.float64))
        covered_counts = candidates.sum_rows(generator.log.item_user_counts[candidates.columns])
        recalls = covered_counts / generator.log.item_user_counts.sum()
        total_odds = candidate_odds / recalls.clip(MIN_CANDIDATE_RECALL, 1)
        cold_scores = np.log(items.repeat_per_entry(total_odds))
        cold_scores += np.minimum(log_rates, 0)
        order = np.lexsort((-cold_scores, items.get_row_indices()))
        cold_scores[order] -= RANK_DISCOUNT_EXPONENT * np.log1p(items.get_indices_in_row())
        has_events = generator.log.item_user_counts[items.columns] > 0
        scores[is_cold] = np.maximum(cold_scores, np.where(has_events, scores[is_cold], -np.inf))
        is_cold[is_cold] = ~has_events
        is_new = candidates.columns >= content.new_item_start
        scored_candidates = candidates.replace_values(scores)
        if self.max_score_gap:
            is_repeat = find_entries(profiles.seen_items, candidates, generator.log.item_count) >= 0
            promote_best_candidates(
                scored_candidates, is_cold & ~is_new, self.max_score_gap, is_protected=is_repeat
            )
        if content.new_item_count:
            reserve_slots(scored_candidates, is_cold & is_new, content, profiles)
