"""Enables the content-based retrievers only where they contribute, since each slows a request."""

from dataclasses import replace

import numpy as np

from quickwood.recommender.cold_items import ColdItemModel, sample_users, split_histories
from quickwood.recommender.exploration import fit_max_score_gap, promote_best_candidates
from quickwood.recommender.feature_extractor import FeatureExtractor
from quickwood.recommender.ranker import CandidateRanker
from quickwood.retrieval.candidate_generator import DEFAULT_DEPTH
from quickwood.retrieval.content import ContentModel
from quickwood.retrieval.csr import find_entries, stack_rows
from quickwood.retrieval.csr_operations import select_top_k
from quickwood.retrieval.linear_algebra import find_largest_indices

SAMPLED_USER_COUNT = 1000
MIN_HIT_RATIO = 0.5  # the hits of the content retriever over those of the most popular items
RANKED_USER_COUNT = 256
LIST_LENGTH = 10
MIN_COLD_EXPOSURE = 0.02  # the cold items' fraction of the lists over their fraction of the catalog


def add_content(extractor: FeatureExtractor, content: ContentModel | None) -> FeatureExtractor:
    """Return `extractor` with `content`, which is a retriever if it finds users' latest items."""
    if content is None:
        return extractor
    generator, log, rng = extractor.generator, extractor.log, np.random.default_rng(0)
    popular_items = find_largest_indices(log.item_user_counts, DEFAULT_DEPTH)
    content_hit_count = popularity_hit_count = 0
    for block in sample_users(log, SAMPLED_USER_COUNT, rng):
        past, labels = split_histories(log.get_histories(block), log.has_timestamps, rng)
        profiles = generator.build_profiles(past)
        new_items = labels.filter_entries(
            find_entries(profiles.seen_items, labels, log.item_count) < 0
        )
        scores = content.search_items(profiles)
        items = select_top_k(
            scores, DEFAULT_DEPTH, extractor.missing_item_mask, profiles.seen_items
        )
        content_hit_count += int((find_entries(items, new_items, log.item_count) >= 0).sum())
        popularity_hit_count += int(np.isin(new_items.columns, popular_items).sum())
    is_retriever = content_hit_count >= MIN_HIT_RATIO * popularity_hit_count
    return extractor.replace_content(replace(content, retrieves_warm_items=is_retriever))


def add_cold_item_model(ranker: CandidateRanker) -> CandidateRanker:
    """Return `ranker` with the retriever and the model of the items that have no event."""
    extractor, log = ranker.extractor, ranker.extractor.log
    if (content := extractor.generator.content) is None:
        return ranker
    cold_item_model, content = ColdItemModel.fit(extractor.generator).update_items(
        extractor.generator, content, log.item_user_counts == 0
    )
    extractor = extractor.replace_content(content)
    ranker = replace(ranker, extractor=extractor, cold_item_model=cold_item_model)
    blocks = sample_users(log, RANKED_USER_COUNT, np.random.default_rng(0))
    if not blocks or not len(content.cold_items):
        extractor.build_caches()
        return ranker
    is_excluded = extractor.missing_item_mask
    pools = stack_rows(
        [
            ranker.rank_candidates(
                log.get_histories(block), is_excluded, LIST_LENGTH, pool_size=log.item_count
            ).top_items
            for block in blocks
        ]
    )
    if ranker.booster is None:  # a fallback's scores are reciprocal ranks
        pools = pools.replace_values(np.log(pools.values.clip(min=np.finfo(np.float32).tiny)))
    max_gap = fit_max_score_gap(content, pools)
    ranker = replace(ranker, cold_item_model=replace(cold_item_model, max_score_gap=max_gap))
    promote_best_candidates(pools, content.is_cold[pools.columns], max_gap)
    slots = content.is_cold[select_top_k(pools, LIST_LENGTH, is_excluded).columns]
    min_slot_count = MIN_COLD_EXPOSURE * len(slots) * len(content.cold_items) / content.item_count
    if not max_gap and slots.sum() < int(min_slot_count):
        extractor = extractor.replace_content(replace(content, retrieves_cold_items=False))
    extractor.build_caches()
    return replace(ranker, extractor=extractor)
