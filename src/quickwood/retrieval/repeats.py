"""The repeat retriever: the items in the user's own history, for repeat consumption."""

from typing import override

from quickwood.retrieval.base import REPEAT_RETRIEVER, RetrievalRequest, Retriever
from quickwood.retrieval.csr import CsrMatrix
from quickwood.retrieval.user_profiles import LONG_TERM_VISITS


class RepeatRetriever(Retriever):
    """Scores seen items by time-decayed visit count, or by event count without timestamps."""

    name = REPEAT_RETRIEVER
    depth_multiplier = 3  # these candidates are cheap and contain many of the positives
    fusion_weight = 4  # where repeats are allowed, they predict better than any other retriever

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        profiles = request.profiles
        if not request.log.has_timestamps:
            return profiles.seen_items
        visit_counts = profiles.user_item_statistics[:, LONG_TERM_VISITS].copy()
        return profiles.seen_items.replace_values(visit_counts)
