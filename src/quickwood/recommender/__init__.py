"""Top-k recommendation from implicit feedback: candidate retrieval, then a boosted ranker."""

from quickwood.recommender.model import Recommender

__all__ = ["Recommender"]
