"""Candidate generation: retrievers that reduce a catalog to a few hundred items per user.

Each retriever is one module that implements `base.Retriever`. `CandidateGenerator` selects the
retrievers that apply to an `EventLog` and merges their results by reciprocal rank fusion.
"""

from quickwood.retrieval.candidate_generator import CandidateGenerator
from quickwood.retrieval.event_log import EventLog
from quickwood.retrieval.segmented_log import SegmentedLog

__all__ = ["CandidateGenerator", "EventLog", "SegmentedLog"]
