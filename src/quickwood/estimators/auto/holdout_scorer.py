"""Scoring of held-out margins as a total negative log-likelihood (NLL), in nats."""

import numpy as np

from quickwood.estimators.auto.trials import Trial, TrialRunner
from quickwood.metrics import list_eval_metrics
from quickwood.objectives import LINKS, create_objective


class HoldoutScorer:
    """Converts any loss to an NLL, so that one threshold of evidence suits every loss and size.

    Attributes
    ----------
    holdout_dataset : Dataset
        The labels of the held-out rows.
    base_score : float or ndarray
        The margin of the best constant model; an array if there are several outputs.
    can_calibrate : bool
        Whether the loss and the target are those of the final boosters, so that the scale of the
        margins can be fitted on the held-out rows.
    """

    def __init__(self, runner: TrialRunner, baseline: Trial) -> None:
        fit_context, holdout = runner.fit_context, runner.holdout_dataset
        self.holdout_dataset = holdout
        params = fit_context.resolve_params(baseline.config, baseline.features.pipeline)
        has_custom_loss = callable(params.loss)
        train_dataset = fit_context.train_set.to_dataset(None)
        objective = create_objective(params, train_dataset.labels, train_dataset.offset)
        eval_metric = list_eval_metrics(params.eval_metric)[0] if has_custom_loss else None
        self._metric = objective.select_metric(eval_metric, holdout.labels)
        self._compute_metric = self._metric.bind(holdout.target, holdout.weight, holdout.group)
        self._link = LINKS[objective.link]
        self._offset = 0.0 if holdout.offset is None else holdout.offset
        base_score = objective.estimate_base_score(train_dataset.labels, train_dataset.offset)
        self.base_score = base_score if objective.output_count > 1 else base_score[0]
        self.can_calibrate = not (has_custom_loss or runner.has_outliers) and holdout.group is None

        self._loss_shift = 0.0
        if fit_context.is_survival:
            # This NLL has an arbitrary constant. Shifted to 1/2, it has the scale of a squared
            # error: that of standard normal errors.
            self._loss_shift = 0.5 - self._compute_mean_loss(baseline.margins)

        # The mean loss is multiplied by Kish's effective sample size.
        weight = np.ones(len(holdout.target)) if holdout.weight is None else holdout.weight
        self._nll_scale = weight.sum() ** 2 / np.square(weight).sum() * fit_context.target_count
        if self._metric.name != "log_loss":  # assume normal errors with the baseline's variance
            self._nll_scale /= 2 * abs(self._compute_mean_loss(baseline.margins)) or 1.0

    def compute_total_nll(self, margins: np.ndarray) -> float:
        """Return the NLL of the held-out rows, up to an additive constant."""
        return self._nll_scale * self._compute_mean_loss(margins)

    def compute_relative_loss(self, trial: Trial) -> float:
        """Return the trial's loss divided by that of the best constant, capped at 1."""
        constant_loss = self._compute_mean_loss(np.zeros_like(trial.margins) + self.base_score)
        return min(abs(self._compute_mean_loss(trial.margins) / (constant_loss or np.inf)), 1.0)

    def compute_relative_gain(self, trial: Trial, reference: Trial) -> float:
        """Return the loss reduction from `reference` to `trial`, relative to the reference loss."""
        reference_loss = self._compute_mean_loss(reference.margins)
        gain = reference_loss - self._compute_mean_loss(trial.margins)
        return gain / (abs(reference_loss) or np.inf)

    def compute_overfit_fraction(self, trial: Trial) -> float:
        """Return (last loss - minimum loss) / last loss of the validation history of `trial`.

        That history must record the scorer's metric.
        """
        histories = [booster.eval_history["validation"] for booster in trial.boosters]
        round_count = min(map(len, histories))
        values = np.mean([history[:round_count] for history in histories], axis=0)
        losses = 1 - values if self._metric.higher_is_better else values + self._loss_shift
        return float((losses[-1] - losses.min()) / (abs(losses[-1]) or np.inf))

    def _compute_mean_loss(self, margins: np.ndarray) -> float:
        """Return the metric of `margins`, oriented so that lower is better."""
        value = self._compute_metric(self._link(margins + self._offset))
        return 1 - value if self._metric.higher_is_better else value + self._loss_shift
