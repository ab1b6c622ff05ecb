"""Fitting prediction intervals, and the shift of quantile predictions, to out-of-sample rows."""

from dataclasses import dataclass, replace

import numpy as np

from quickwood.boosting import Booster, BoostingParams, Dataset, train_booster
from quickwood.estimators.interval_model import (
    SCORE_LEVELS,
    ResidualModel,
    compute_prior_scales,
    select_point_predictions,
)
from quickwood.objectives import LINKS

MIN_CALIBRATION_ROWS = 10
MAX_CALIBRATION_ROWS = 20_000
_MAX_SCALE_FEATURES = 32
# The Poisson loss fits the logarithm of the mean absolute residual, so the scale is positive.
_SCALE_PARAMS = BoostingParams(
    loss="poisson",
    n_estimators=40,
    learning_rate=0.2,
    max_leaves=6,
    min_samples_leaf=30,
    max_bins=32,
    colsample_bynode=0.5,
    random_thresholds=True,
)
_RESIDUAL_CLIP_QUANTILE = 0.99
_MIN_RELATIVE_SCALE = 0.01  # of the mean absolute residual
_POISSON_POWER = 0.5


@dataclass(frozen=True)
class CalibrationRows:
    """Labeled rows, with the margins of a model that was not trained on them.

    Attributes
    ----------
    dataset : Dataset
        Its matrix is in this process, and its target encodings exclude these rows' labels.
    margins : ndarray of shape (row_count,) or (row_count, output_count)
        Without the dataset's offset.
    link : str
    blocks : int array of shape (row_count,)
        Rows with the same value may have dependent residuals, such as those of one entity.
    is_forecast : bool, default=False
        Whether the rows are one period, whose bias need not have the sign of a later period's.
    """

    dataset: Dataset
    margins: np.ndarray
    link: str
    blocks: np.ndarray
    is_forecast: bool = False

    def __len__(self) -> int:
        return len(self.margins)

    @property
    def total_margins(self) -> np.ndarray:
        """The margins plus the offset."""
        return self.margins if self.dataset.offset is None else self.margins + self.dataset.offset

    @property
    def targets(self) -> np.ndarray:
        """The labels, of shape (row_count, target_count)."""
        return self.dataset.labels.values

    @property
    def predictions(self) -> np.ndarray:
        """The point predictions, in the shape of `targets`."""
        predictions = LINKS[self.link](self.total_margins)
        return select_point_predictions(predictions, self.targets.shape[1])

    def compute_score_quantiles(self, scores: np.ndarray) -> np.ndarray:
        """Return the quantiles `SCORE_LEVELS` of the rows' `scores`; symmetric for a forecast."""
        weight = self.dataset.weight
        if not self.is_forecast:
            return compute_conformal_quantiles(scores, weight, SCORE_LEVELS)
        levels = 2 * SCORE_LEVELS - 1
        return np.sign(levels) * compute_conformal_quantiles(np.abs(scores), weight, np.abs(levels))

    def take_rows(self, rows: np.ndarray) -> "CalibrationRows":
        """Return the rows with the indices `rows`."""
        dataset = self.dataset.take_rows(rows)
        return replace(self, dataset=dataset, margins=self.margins[rows], blocks=self.blocks[rows])


def create_contiguous_blocks(row_count: int) -> np.ndarray:
    """Return `CalibrationRows.blocks` for rows that may be ordered by time or by entity."""
    block_count = 10
    return np.arange(row_count) * block_count // row_count


def compute_conformal_quantiles(
    values: np.ndarray, weight: np.ndarray | None, levels: np.ndarray
) -> np.ndarray:
    """Return the thresholds below which a further value falls with the probabilities `levels`.

    With equal weights, the i-th smallest of n values has the level i / (n + 1).
    """
    order = np.argsort(values, kind="stable")
    row_count = count_effective_rows(weight, len(values))
    weight = np.ones(len(values)) if weight is None else weight[order].astype(np.float64)
    midpoints = (np.cumsum(weight) - weight / 2) / weight.sum()
    return np.interp(levels, (midpoints * row_count + 0.5) / (row_count + 1), values[order])


def count_effective_rows(weight: np.ndarray | None, row_count: int) -> float:
    """Return Kish's effective sample size."""
    if weight is None:
        return float(row_count)
    fractions = weight / weight.sum(dtype=np.float64)
    return float(1 / np.square(fractions).sum())


def compute_quantile_shifts(rows: CalibrationRows, levels: np.ndarray) -> np.ndarray:
    """Return what to add to each output, so that the fractions `levels` of rows are below them."""
    residuals = rows.targets - rows.total_margins.reshape(len(rows), -1)
    return np.array(
        [
            compute_conformal_quantiles(column, rows.dataset.weight, level)
            for column, level in zip(residuals.T, levels, strict=True)
        ]
    )


def select_scale_features(importances: np.ndarray) -> np.ndarray:
    """Return the indices of the most important features, from which the scale is predicted."""
    feature_indices = np.argsort(-importances, kind="stable")[:_MAX_SCALE_FEATURES]
    return feature_indices[importances[feature_indices] > 0]


def fit_residual_models(
    rows: CalibrationRows, feature_indices: np.ndarray, error_ratio: float = 1.0
) -> list[ResidualModel]:
    """Return a model for each target. The matrix of `rows` lists the features `feature_indices`.

    `error_ratio` is the expected ratio of the final model's residuals to those of `rows`.
    """
    columns, weight = rows.dataset.matrix, rows.dataset.weight
    row_count = count_effective_rows(weight, len(rows))
    has_log_link = rows.link == "exp"
    power = _POISSON_POWER if has_log_link else 0.0
    models = []
    for target, predictions in zip(rows.targets.T, rows.predictions.T, strict=True):
        residuals = (target - predictions) / compute_prior_scales(predictions, power)
        booster, scales = _cross_fit_scales(
            Dataset([*columns, np.ascontiguousarray(predictions)], residuals, weight), rows.blocks
        )
        scores = error_ratio * rows.compute_score_quantiles(residuals / scales)
        is_non_negative = has_log_link or bool(target.min() >= 0)
        models.append(
            ResidualModel(feature_indices, booster, power, scores, row_count, is_non_negative)
        )
    return models


def _cross_fit_scales(residuals: Dataset, blocks: np.ndarray) -> tuple[Booster, np.ndarray]:
    """Fit the residuals' relative size on each half of `blocks`.

    Return the mean of both boosters, and each row's scale from the one that it did not train.
    """
    sizes = np.abs(residuals.target)
    if sizes.any():
        sizes = np.minimum(sizes, np.quantile(sizes[sizes > 0], _RESIDUAL_CLIP_QUANTILE))
        sizes /= sizes.mean()
    weight = None if residuals.weight is None else residuals.weight / residuals.weight.mean()
    dataset = replace(residuals, target=sizes + _MIN_RELATIVE_SCALE, weight=weight)
    halves = np.unique(blocks, return_inverse=True)[1] % 2
    if not halves.any():
        halves = create_contiguous_blocks(len(blocks)) % 2
    boosters, scales = [], np.empty(len(sizes))
    for half in (0, 1):
        train, test = (dataset.take_rows(np.flatnonzero(halves == i)) for i in (1 - half, half))
        booster = train_booster(replace(_SCALE_PARAMS, random_state=half), train)
        scales[halves == half] = booster.predict(test.matrix)
        boosters.append(booster.scale_margins(0.5))
    return Booster.sum_boosters(boosters), scales
