"""Randomized cut selection: `random_strength` (CatBoost) and `random_thresholds` (extra trees)."""

import math

import numpy as np

from quickwood.backends.cpu.learner.records import MAX_BIN_COUNT
from quickwood.backends.cpu.learner.split.criterion import GAIN_COUNT
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.cross_lane import reduce_max
from quickwood.jit.random import draw_uniform, hash_index
from quickwood.jit.spans import Float32Span
from quickwood.jit.vectors import LANE_COUNT, broadcast, load, sqrt, where

# Where `choose_random_cut` writes its results in `gains`.
CHOSEN_GAIN_INDEX, FEATURE_SCORE_INDEX = GAIN_COUNT, GAIN_COUNT + 1

_TRIANGULAR_SCALE = math.sqrt(6)  # the difference of two uniform variables has variance 1/6
_HASH_TO_UNIFORM = 2.0**-31


@NativeFunction
def choose_random_cut(
    gains: Float32Span,
    width: int,
    side_count: int,
    min_gain: float,
    parent_score: float,
    noise_std: float,
    is_uniform: bool,
    leaf_seed: int,
    feature: int,
) -> None:
    """Choose one of a feature's cuts above `min_gain`: uniformly, or else by a noisy score.

    Writes the cut's gain and the feature's score to `gains`. As in CatBoost, the noise is added to
    the square root of the objective, and is drawn again to compare features.
    """
    seed = hash_index(leaf_seed, feature)
    noise_scale = noise_std * _TRIANGULAR_SCALE
    best_scores = broadcast(-np.inf, np.float32, LANE_COUNT)
    best_gains = broadcast(0, np.float32, LANE_COUNT)
    for bin_index in range(0, width, LANE_COUNT):
        cut_gains = load(gains, bin_index, LANE_COUNT)
        if side_count == 2:
            missing_right_gains = load(gains, MAX_BIN_COUNT + bin_index, LANE_COUNT)
            cut_gains = where(missing_right_gains > cut_gains, missing_right_gains, cut_gains)
        scores = draw_uniform(seed, bin_index)
        if not is_uniform:
            # sqrt(gain + parent_score) - sqrt(parent_score), without cancellation
            increases = cut_gains / (sqrt(cut_gains + parent_score) + math.sqrt(parent_score))
            scores = increases + (scores - draw_uniform(seed, GAIN_COUNT + bin_index)) * noise_scale
        is_better = (cut_gains > min_gain) & (scores > best_scores)
        best_scores = where(is_better, scores, best_scores)
        best_gains = where(is_better, cut_gains, best_gains)
    gain = reduce_max(where(best_scores == reduce_max(best_scores), best_gains, 0))
    noise = (hash_index(seed, 0) - hash_index(seed, 1)) * _HASH_TO_UNIFORM * noise_scale
    increase = gain / (math.sqrt(gain + parent_score) + math.sqrt(parent_score))
    gains[CHOSEN_GAIN_INDEX] = gain
    gains[FEATURE_SCORE_INDEX] = increase + noise
