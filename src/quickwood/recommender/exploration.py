"""Promotes cold items into some lists, since their scores alone rarely earn a first event.

An item that `observe` adds is known to be new. One that has no event in `fit` is either new or
unsold, so it is promoted only as far as the catalog suggests that such items are new.
"""

import numpy as np

from quickwood.data.event_digests import hash_integers
from quickwood.retrieval.content import ContentModel
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.csr_operations import select_top_k
from quickwood.retrieval.user_profiles import UserProfiles

RESERVED_RANK = 10
# The fraction of the users who get an item of `observe` at RESERVED_RANK or better is those items'
# fraction of the catalog times RESERVED_FRACTION_PER_ITEM, up to a maximum.
RESERVED_FRACTION_PER_ITEM = 10
MAX_RESERVED_FRACTION = 0.35
# The fraction of the users who get a cold item of `fit`, at these estimated fractions of new items.
NEW_FRACTIONS, USER_FRACTIONS = (0.05, 0.15), (0, 0.4)
MAX_ODDS_RATIO = 12  # of the item at RESERVED_RANK to a cold item of `fit` that displaces it
# The users with the smallest ratios have a higher limit, so that cold items get some exposure.
MIN_USER_FRACTION, MAX_EXPLORATION_ODDS_RATIO = 0.08, 40
REFERENCE_FRACTION = 0.1  # of the catalog: the items whose content best predicts having events
MIN_REFERENCE_COUNT = 100
TOKEN_PRIOR_ITEM_COUNT = 3  # average items that are added to each token
_SCORE_MARGIN = 1e-4


def _average_over_token_peers(
    content: ContentModel, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return per item the log of the relative mean of `values` among others with its tokens.

    `weights` is 0 for an item that does not count. The result is 0 for an item without tokens.
    """
    values = values * weights / np.average(values, weights=weights)
    vectors = content.discrete_vectors
    sums, counts = (
        np.bincount(vectors.columns, terms)[vectors.columns] - terms + TOKEN_PRIOR_ITEM_COUNT
        for terms in map(vectors.repeat_per_entry, (values, weights))
    )
    with np.errstate(invalid="ignore"):
        estimates = vectors.scale_values(vectors.values).average_rows(np.log(sums / counts))
    return np.nan_to_num(estimates).astype(np.float32)


def estimate_new_fraction(content: ContentModel) -> float:
    """Return an upper estimate of the fraction of the catalog that is cold because it is new.

    Unsold items cluster in unpopular categories, whereas new ones occur in all. The estimate is
    therefore the cold fraction of the items whose token peers most often have events.
    """
    is_cold, item_count = content.is_cold[:-1], content.item_count
    # Each half is scored by the other, since leaving one item out would favor the cold ones.
    is_first_half = np.random.default_rng(0).random(item_count) < 0.5
    cold_fractions = []
    for is_scored in (is_first_half, ~is_first_half):
        if not is_scored.any() or (is_cold | is_scored).all():
            return float(is_cold.mean())
        scores = _average_over_token_peers(content, ~is_cold, ~is_scored)[is_scored]
        count = min(max(int(REFERENCE_FRACTION * len(scores)), MIN_REFERENCE_COUNT), len(scores))
        cold_fractions.append(is_cold[is_scored][scores >= np.sort(scores)[-count]].mean())
    return float(np.mean(cold_fractions))


def fit_max_score_gap(content: ContentModel, scored_candidates: CsrMatrix) -> float:
    """Return the `max_gap` of `promote_best_candidates` for the cold items of `fit`.

    `scored_candidates` has a row per sampled user, and its scores are log odds.
    """
    user_fraction = np.interp(estimate_new_fraction(content), NEW_FRACTIONS, USER_FRACTIONS)
    is_cold = content.is_cold[scored_candidates.columns]
    _, gaps = _find_score_gaps(scored_candidates, is_cold, 1)
    limits = [
        (user_fraction, MAX_ODDS_RATIO),
        (min(user_fraction, MIN_USER_FRACTION), MAX_EXPLORATION_ODDS_RATIO),
    ]
    gaps, user_count = np.sort(gaps), scored_candidates.row_count
    return max(
        float(min(gaps[: int(fraction * user_count)].max(initial=0), np.log(max_ratio)))
        for fraction, max_ratio in limits
    )


def _find_score_gaps(
    scored_candidates: CsrMatrix,
    is_eligible: np.ndarray,
    counts: int | np.ndarray,
    is_protected: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `counts` best eligible entries, and their score gaps to RESERVED_RANK.

    A gap is infinite if the entry at RESERVED_RANK `is_protected`.
    """
    entries = scored_candidates.replace_columns(np.arange(len(is_eligible), dtype=np.uint32))
    top_entries = select_top_k(entries, RESERVED_RANK, np.zeros(len(is_eligible), bool))
    best_entries = select_top_k(entries, counts, ~is_eligible)
    last_entries = best_entries.repeat_per_entry(top_entries.offsets[1:] - 1)
    gaps = top_entries.values[last_entries] - best_entries.values
    if is_protected is not None:
        gaps[is_protected[top_entries.columns[last_entries]]] = np.inf
    return best_entries.columns, gaps


def promote_best_candidates(
    scored_candidates: CsrMatrix,
    is_eligible: np.ndarray,
    max_gap: float,
    counts: int | np.ndarray = 1,
    is_protected: np.ndarray | None = None,
) -> None:
    """Raise each row's `counts` best eligible scores to RESERVED_RANK, by at most `max_gap`.

    An entry that `is_protected` is not displaced.
    """
    entries, gaps = _find_score_gaps(scored_candidates, is_eligible, counts, is_protected)
    is_promoted = (gaps > 0) & (gaps <= max_gap) & np.isfinite(gaps)
    scored_candidates.values[entries[is_promoted]] += gaps[is_promoted] + _SCORE_MARGIN


def reserve_slots(
    scored_candidates: CsrMatrix, is_new: np.ndarray, content: ContentModel, profiles: UserProfiles
) -> None:
    """Promote the best `is_new` candidate of a fraction of the users, whatever its score."""
    user_fraction = min(
        RESERVED_FRACTION_PER_ITEM * content.new_item_count / content.item_count,
        MAX_RESERVED_FRACTION,
    )
    history = profiles.uniform
    draws = hash_integers(history.sum_rows(history.columns).astype(np.int64) + 1) / 2**64
    counts = (draws < user_fraction).astype(np.int64)
    promote_best_candidates(scored_candidates, is_new, np.inf, counts)
