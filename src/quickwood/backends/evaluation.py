"""Metric evaluation with NumPy, for any back end."""

from collections.abc import Sequence

import numpy as np

from quickwood.backends.base import EvalSet
from quickwood.metrics.registry import MetricScorer
from quickwood.objectives import LINKS, Objective


class HostEvaluator:
    """A `MetricEvaluator` that reads the margins of each evaluation set to the host."""

    def __init__(
        self, objective: Objective, base_score: np.ndarray, eval_sets: Sequence[EvalSet]
    ) -> None:
        self._link = LINKS[objective.link]
        self._base_score = base_score
        self._eval_sets = eval_sets
        self._scorers = [self._create_scorer(eval_set) for eval_set in eval_sets]

    def _create_scorer(self, eval_set: EvalSet) -> MetricScorer:
        labels = eval_set.labels
        return eval_set.metric.bind(labels.target, labels.weight, labels.group)

    def compute_metrics(self, ensemble_scale: float) -> list[float]:
        """Return each set's metric, with the sum of trees multiplied by `ensemble_scale`."""
        return [self._compute_metric(index, ensemble_scale) for index in range(len(self._scorers))]

    def _compute_metric(self, set_index: int, ensemble_scale: float) -> float:
        margins = self._get_margins(self._eval_sets[set_index], ensemble_scale)
        return self._scorers[set_index](self._link(margins))

    def _get_margins(self, eval_set: EvalSet, ensemble_scale: float) -> np.ndarray:
        margins = eval_set.shard.allgather_rows(eval_set.scores.to_host())
        if ensemble_scale == 1:
            return margins
        initial_margins = self._base_score + (0 if eval_set.offset is None else eval_set.offset)
        return initial_margins + (margins - initial_margins) * ensemble_scale
