"""The final learning rate and number of rounds, derived from a trial's total step.

The total step is rounds times learning rate at the best round. It changes little with the rate.
"""

import math

import numpy as np

from quickwood.estimators.auto.budget import compute_search_fraction
from quickwood.estimators.auto.configs import LARGE_ROW_COUNT
from quickwood.estimators.auto.trials import Trial
from quickwood.estimators.fit_context import FitContext
from quickwood.estimators.params import ParamOverrides

MAX_ROUNDS = 10_000
MAX_LEARNING_RATE = 0.5  # when the number of rounds is fixed
MAX_CHOSEN_LEARNING_RATE = 0.3  # when the number of rounds is free
# Rates 1.6 times as high saved 19% of the fit time on 24 real tables, for 0.2% more error.
_MIN_CHOSEN_LEARNING_RATE = 0.02
_LEARNING_RATE_AT_UNIT_STEP = 0.016
_EXPENSIVE_RATE_MULTIPLIER = 2  # for many rows, outputs or columns
_SMALL_ROW_COUNT = 5000  # below this, trees that targets share are cheap, and their splits noisy
# Training on all rows, and averaging boosters, both delay overfitting compared with one trial.
_FINAL_STEP_MULTIPLIER = 1.2


def choose_learning_rate(fit_context: FitContext, total_step: float) -> float:
    """Return a learning rate that grows with the square root of `total_step` / effort."""
    learning_rate = _LEARNING_RATE_AT_UNIT_STEP * math.sqrt(total_step / fit_context.effort)
    row_count = fit_context.train_set.row_count
    is_small_shared_fit = fit_context.target_config.vector_leaves and row_count < _SMALL_ROW_COUNT
    if row_count >= LARGE_ROW_COUNT or (fit_context.is_multi_output and not is_small_shared_fit):
        learning_rate *= _EXPENSIVE_RATE_MULTIPLIER
    else:
        multiplier = compute_search_fraction(fit_context) ** -0.5
        learning_rate *= min(multiplier, _EXPENSIVE_RATE_MULTIPLIER)
    min_rate = _MIN_CHOSEN_LEARNING_RATE / math.sqrt(max(1, fit_context.effort))
    clipped_rate = np.clip(learning_rate, min_rate, MAX_CHOSEN_LEARNING_RATE)
    return round(float(clipped_rate), 3)


def build_final_config(fit_context: FitContext, trial: Trial) -> ParamOverrides:
    """Return the trial's config with rounds and a learning rate that reach its total step.

    A value that the user set is kept, and the other one is derived from it.
    """
    user_params = fit_context.user_params
    total_step = _FINAL_STEP_MULTIPLIER * trial.total_step
    if user_params.n_estimators is not None and user_params.early_stopping_rounds is None:
        round_count = user_params.n_estimators
        derived_rate = float(f"{min(total_step / round_count, MAX_LEARNING_RATE):.3g}")
        learning_rate = user_params.learning_rate or derived_rate
    else:
        chosen_rate = choose_learning_rate(fit_context, trial.total_step)
        learning_rate = user_params.learning_rate or chosen_rate
        max_rounds = user_params.n_estimators or MAX_ROUNDS
        round_count = min(math.ceil(total_step / learning_rate), max_rounds)
    schedule = ParamOverrides(learning_rate=learning_rate, n_estimators=round_count)
    return trial.stopped_config | schedule
