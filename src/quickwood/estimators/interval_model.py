"""Conformal prediction intervals: a model of each row's residual scale, and the scores' quantiles.

A row's conformity score is its residual divided by its predicted scale.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.matrix import FeatureMatrix, take_columns, take_rows
from quickwood.estimators.root_split import RootSplit, find_segments
from quickwood.objectives.links import logistic
from quickwood.serialization import register_record, require_indices, require_valid

# The levels of the stored quantiles, which are dense in the tails. Part of the file format.
SCORE_LEVELS = logistic(np.linspace(-10, 10, 201))


@register_record("residual_model")
@dataclass(frozen=True, eq=False)
class ResidualModel:
    """The distribution of one target's residuals in one segment of rows.

    Attributes
    ----------
    feature_indices : ndarray
        The features of the pipeline that `scale_booster` reads, before the prediction itself.
    scale_booster : Booster
    prediction_power : float
        The scale is the booster's prediction times the model's prediction to this power.
    scores : ndarray of the shape of `SCORE_LEVELS`
        The quantiles of the conformity scores.
    row_count : float
        The effective number of calibration rows.
    is_non_negative : bool
        Whether the bounds are clipped at 0.
    """

    feature_indices: NDArray[np.int64]
    scale_booster: Booster
    prediction_power: float
    scores: NDArray[np.float64]
    row_count: float
    is_non_negative: bool

    def validate_fields(self) -> None:
        """Raise `InputError` unless the fields are consistent with each other."""
        booster = self.scale_booster
        require_valid(
            booster.feature_count == len(self.feature_indices) + 1 and booster.output_count == 1,
            "the scale of its intervals does not match their features",
        )
        require_valid(
            self.scores.shape == SCORE_LEVELS.shape and np.isfinite(self.scores).all(),
            f"its intervals need {len(SCORE_LEVELS)} finite scores",
        )
        require_valid(
            0 < self.row_count < math.inf and 0 <= self.prediction_power <= 1,
            f"its intervals have row_count={self.row_count} and "
            f"prediction_power={self.prediction_power}",
        )

    def predict_scales(
        self, matrix: FeatureMatrix, predictions: np.ndarray, context: ExecutionContext
    ) -> np.ndarray:
        """Return the residual scale of the rows with the features `matrix`."""
        columns = [*take_columns(matrix, self.feature_indices), np.ascontiguousarray(predictions)]
        scales = self.scale_booster.predict(columns, context)
        return scales * compute_prior_scales(predictions, self.prediction_power)

    def predict_bounds(
        self,
        matrix: FeatureMatrix,
        predictions: np.ndarray,
        coverage: float,
        context: ExecutionContext,
    ) -> np.ndarray:
        """Return equal-tailed intervals of shape (row_count, 2)."""
        # A further row is outside the range of n scores with probability 2 / (n + 1).
        required_row_count = round(2 / (1 - coverage) - 1)
        if round(self.row_count) < required_row_count:
            raise InputError(
                f"coverage={coverage} needs {required_row_count:,} calibration rows, but the model "
                f"has {self.row_count:,.0f}: lower it, or call calibrate_intervals with more rows"
            )
        scores = np.interp([(1 - coverage) / 2, (1 + coverage) / 2], SCORE_LEVELS, self.scores)
        scales = self.predict_scales(matrix, predictions, context)
        bounds = predictions[:, None] + scales[:, None] * scores
        return np.maximum(bounds, 0) if self.is_non_negative else bounds


def select_point_predictions(predictions: np.ndarray, target_count: int) -> np.ndarray:
    """Return shape (row_count, target_count), with the middle one of several quantiles."""
    if predictions.ndim == 1:
        return predictions[:, None]
    return predictions if target_count > 1 else predictions[:, [predictions.shape[1] // 2]]


def compute_prior_scales(predictions: np.ndarray, power: float) -> np.ndarray:
    """Return the positive factor of the residual scale that is not learned."""
    return np.maximum(predictions, np.finfo(np.float32).tiny) ** power


@register_record("interval_model")
@dataclass(frozen=True, eq=False)
class IntervalModel:
    """A `ResidualModel` for each segment and target.

    Attributes
    ----------
    root_splits : list of RootSplit
        The tests of the segments after the first, as `find_segments` takes them.
    segments : list of list of ResidualModel
    """

    root_splits: list[RootSplit]
    segments: list[list[ResidualModel]]

    def validate_shape(self, feature_count: int, target_count: int) -> None:
        """Raise `InputError` unless this suits a model of these dimensions."""
        require_valid(
            list(map(len, self.segments)) == [target_count] * (len(self.root_splits) + 1),
            "its intervals do not match its segments and targets",
        )
        indices = [split.feature_index for split in self.root_splits]
        indices += [i for models in self.segments for item in models for i in item.feature_indices]
        require_indices(np.array(indices), feature_count, "a feature of its intervals is")

    def predict_bounds(
        self,
        matrix: FeatureMatrix,
        predictions: np.ndarray,
        coverage: float,
        context: ExecutionContext,
    ) -> np.ndarray:
        """Return shape (row_count, target_count, 2), for 2-D `predictions`."""
        bounds = np.empty((*predictions.shape, 2))
        segment_indices = find_segments(self.root_splits, matrix)
        for index, models in enumerate(self.segments):
            rows = np.flatnonzero(segment_indices == index)
            if not len(rows):
                continue
            selected = matrix if len(rows) == len(bounds) else take_rows(matrix, rows)
            for target, model in enumerate(models):
                bounds[rows, target] = model.predict_bounds(
                    selected, predictions[rows, target], coverage, context
                )
        return bounds

    def renumber_features(self, new_indices: np.ndarray) -> Self:
        """Return a model that reads feature `i` from column `new_indices[i]` of a new matrix."""
        root_splits = [
            replace(split, feature_index=int(new_indices[split.feature_index]))
            for split in self.root_splits
        ]
        segments = [
            [replace(item, feature_indices=new_indices[item.feature_indices]) for item in models]
            for models in self.segments
        ]
        return replace(self, root_splits=root_splits, segments=segments)
