"""The metric history of a fit, its callbacks, and the stopping rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from quickwood.boosting.params import BoostingParams
from quickwood.metrics import Metric


@dataclass(frozen=True)
class RoundResult:
    """The argument of a callback, after each round.

    Attributes
    ----------
    round : int
        The number of completed rounds.
    metric : str
        The name of the evaluation metric; of several, the first.
    scores : dict of str to float
        Its value on each evaluation set: "validation", "validation_2" and so on, or "training" if
        there are none.
    scores_by_metric : dict of str to dict
        The same for every metric, by name.
    """

    round: int
    metric: str
    scores: dict[str, float]
    scores_by_metric: dict[str, dict[str, float]]


type RoundCallback = Callable[[RoundResult], bool | None]  # returns True to stop training


class EarlyStopping:
    """Records `metrics` after each round. The first, on the last set, decides when to stop."""

    def __init__(
        self,
        params: BoostingParams,
        metrics: Sequence[Metric],
        set_names: Sequence[str],
        callbacks: Sequence[RoundCallback],
    ) -> None:
        self.metric_name = metrics[0].name
        self._metric_names = _make_names_unique([metric.name for metric in metrics])
        self._set_names = set_names
        self._round_values: list[Sequence[float]] = []
        self._callbacks = callbacks
        self._sign = -1 if metrics[0].higher_is_better else 1  # turns the metric into a loss
        self._stop_loss = params.stop_loss
        has_validation_set = "validation" in set_names
        self._early_stopping_rounds = params.early_stopping_rounds if has_validation_set else None
        self._round_count = 0
        self._best_round_count = 1
        self._best_loss = math.inf

    @property
    def kept_round_count(self) -> int:
        """The number of rounds in the final model."""
        return self._best_round_count if self._early_stopping_rounds else self._round_count

    @property
    def rounds_after_best(self) -> int:
        """The number of kept rounds that follow the best one on the last validation set."""
        return (
            self.kept_round_count - self._best_round_count if "validation" in self._set_names else 0
        )

    def build_history(self) -> dict[str, np.ndarray]:
        """Return the value of `Booster.eval_history`."""
        shape = len(self._round_values), len(self._metric_names), len(self._set_names)
        curves = np.reshape(self._round_values, shape).transpose(2, 1, 0).copy()
        history = {name: curves[index, 0] for index, name in enumerate(self._set_names)}
        if len(self._metric_names) > 1:
            for set_name, set_curves in zip(self._set_names, curves, strict=True):
                for metric_name, curve in zip(self._metric_names, set_curves, strict=True):
                    history[f"{set_name}:{metric_name}"] = curve
        return history

    def record_round(self, metric_values: Sequence[float]) -> bool:
        """Record one round's values, ordered by metric and then by set. Return True to stop."""
        self._round_count += 1
        if not metric_values:
            return False
        self._round_values.append(metric_values)
        value_groups = batched(metric_values, len(self._set_names))
        scores_by_metric = {
            name: dict(zip(self._set_names, values, strict=True))
            for name, values in zip(self._metric_names, value_groups, strict=True)
        }
        scores = scores_by_metric[self.metric_name]

        loss = self._sign * scores[self._set_names[-1]]
        if loss < self._best_loss or math.isnan(loss):  # an undefined metric never stops training
            self._best_loss = min(self._best_loss, loss)
            self._best_round_count = self._round_count
        result = RoundResult(self._round_count, self.metric_name, scores, scores_by_metric)
        stop_requests = [callback(result) for callback in self._callbacks]  # calls every callback
        rounds_since_best = self._round_count - self._best_round_count
        return (
            any(stop_requests)
            or rounds_since_best >= (self._early_stopping_rounds or math.inf)
            or (self._stop_loss is not None and loss <= self._sign * self._stop_loss)
        )


def _make_names_unique(names: list[str]) -> list[str]:
    """Return `names` with a number after each repeated one, such as that of two lambdas."""
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [
        name if count == 1 else f"{name}_{count}" for name, count in zip(names, counts, strict=True)
    ]
