"""Learning-to-rank objectives, which compare the rows within each query."""

import math
from itertools import pairwise
from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import NdcgMetric
from quickwood.metrics.ranking import discount_gains
from quickwood.objectives.base import Objective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand, absolute, exp, to_float32, where

TRUNCATION_LEVEL = 30  # a LambdaMART pair must include a row that is ranked above this
SCORE_GAP_SMOOTHING = 0.01  # added to the score difference that divides a pair's NDCG change


class RankingObjective(Objective):
    """The base class of objectives that need query groups and non-negative relevance."""

    default_metric = NdcgMetric(10)

    @override
    def validate_labels(self, labels: Labels) -> None:
        if labels.group is None:
            raise InputError(
                f"loss={self.params.loss!r} requires a query id for each row: "
                "use QuickwoodRanker and pass group"
            )
        if not labels.target.min() >= 0:
            raise self.create_target_error("of 0 or more", labels)

    @override
    def get_coupled_groups(self, labels: Labels) -> np.ndarray | None:
        return labels.group


class LambdaRankObjective(RankingObjective):
    """LambdaMART: pairwise log loss, weighted by the change in NDCG from swapping the pair.

    The truncation and normalization follow LightGBM's `lambdarank`.
    """

    @staticmethod
    def compute_pair_derivatives(
        score_gap: Operand, gain_gap: Operand, discount_gap: Operand, smoothing: float
    ) -> tuple[Operand, Operand]:
        """Return a pair's gradient and hessian for its lower-ranked row.

        Each float32 gap is the value of the higher-ranked row minus that of the lower-ranked row.
        The higher-ranked row gets the opposite gradient and the same hessian. Back ends compile
        this formula like that of a `PointwiseObjective`.
        """
        ndcg_change = gain_gap * discount_gap / (score_gap + smoothing)
        inversion_probability = 1 / (1 + exp(where(gain_gap > 0, score_gap, 0 - score_gap)))
        gradient = ndcg_change * inversion_probability
        return gradient, absolute(gradient) * (1 - inversion_probability)

    @staticmethod
    def compute_normalized_gains(labels: Labels) -> np.ndarray:
        """Return each row's gain divided by the ideal DCG of its query, as float32."""
        queries = labels.queries
        inverse_ideal_dcg = queries.compute_inverse_ideal_dcg(TRUNCATION_LEVEL)
        gains = np.empty(len(labels), np.float32)
        gains[queries.order] = queries.gains * np.repeat(inverse_ideal_dcg, queries.sizes)
        return gains

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives from a NumPy loop over queries: the reference for kernels."""
        gains = self.compute_normalized_gains(labels)
        gradients, hessians = np.zeros((2, len(labels)))
        for start, stop in pairwise(labels.queries.offsets):
            rows = labels.queries.order[start:stop]
            rows = rows[np.argsort(-margins[rows], kind="stable")]
            scores = to_float32(margins[rows])
            discounts = to_float32(discount_gains(1, np.arange(len(rows))))
            higher, lower = np.triu_indices(min(len(rows), TRUNCATION_LEVEL), 1, len(rows))
            pair_gradients, pair_hessians = self.compute_pair_derivatives(
                scores[higher] - scores[lower],
                gains[rows[higher]] - gains[rows[lower]],
                discounts[higher] - discounts[lower],
                SCORE_GAP_SMOOTHING if scores[0] != scores[-1] else 1.0,
            )
            lambda_sum = 2 * float(np.abs(pair_gradients).sum())
            scale = math.log2(1 + lambda_sum) / lambda_sum if lambda_sum > 0 else 0.0
            for ranks, sign in ((lower, 1), (higher, -1)):
                np.add.at(gradients, rows[ranks], sign * scale * pair_gradients)
                np.add.at(hessians, rows[ranks], scale * pair_hessians)
        return gradients, hessians


class ListwiseObjective(RankingObjective):
    """Cross-entropy between the softmax of a query's margins and its normalized gains."""

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        queries = labels.queries
        scores = margins[queries.order]
        probabilities = np.exp(scores - queries.reduce_by_query(np.maximum, scores))
        has_relevant_row = queries.total_gains > 0  # other queries get zero derivatives
        probabilities *= has_relevant_row / queries.reduce_by_query(np.add, probabilities)
        gradients, hessians = np.empty((2, len(labels)), np.float32)
        gradients[queries.order] = probabilities - queries.gain_fractions
        hessians[queries.order] = probabilities * (1 - probabilities)
        return gradients, hessians
