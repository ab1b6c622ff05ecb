"""Plots of a fitted model of any kind."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.validation import integer_in_range, validate_parameter
from quickwood.data import ColumnLike, ColumnName, TableLike
from quickwood.model_api import EvaluateOptions, LabeledPredictions, ModelMetadata, to_fitted_model
from quickwood.report import statistics
from quickwood.report.drawing import (
    COLORS,
    GRAY,
    add_legend,
    draw_bars,
    escape_label,
    label_axes,
    prepare_axes,
)
from quickwood.report.formatting import format_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LIFT_FRACTIONS = np.arange(1, 101) / 100
_MAX_MARKED_ROUNDS = 30
_MIN_QUANTILE_SCALE_POINTS = 5
_MIN_HALF_GRID_WIDTH = 0.1  # of the axis; below this, the axis has a quantile scale


def plot_learning_curves(model: object, *, ax: Axes | None = None) -> Axes:
    """Plot the evaluation metric after each round, for each `eval_set` or the internal holdout.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    booster = to_fitted_model(model).booster
    if not booster.eval_history:
        raise InputError("this model has no learning curve: fit it with an eval_set")
    ax = prepare_axes(ax)
    lines = []
    for scores in booster.learning_curves.values():
        marker = "." if len(scores) < _MAX_MARKED_ROUNDS else None
        lines += ax.plot(np.arange(len(scores)) + 1, scores, marker=marker)
    add_legend(ax, lines, [name.replace("_", " ") for name in booster.learning_curves])
    ax.locator_params(axis="x", integer=True)
    return label_axes(ax, "Learning curves", "round", booster.metric.replace("_", " "))


def plot_importance(
    model: object, data: TableLike | None = None, *, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Plot the importance of each column.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.
    data : table or path, default=None
        If given, the importance is the mean absolute SHAP value on up to 1,000 of its rows.
        Otherwise it is the fraction of the total split gain.
    top : int, default=15
        Maximum number of bars.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    validate_parameter("top", top, integer_in_range(1))
    fitted = to_fitted_model(model)
    if data is None:
        importances = statistics.compute_gain_importance(fitted)
    else:
        sample = fitted.sample_table(data, statistics.SAMPLE_ROW_COUNT)
        importances = statistics.compute_shap_importance(fitted, sample)
    return draw_importance(importances, data is not None, top, ax)


def draw_importance(
    importances: dict[ColumnName, float], is_shap: bool, max_bar_count: int, ax: Axes | None
) -> Axes:
    ax = prepare_axes(ax)
    draw_bars(ax, importances, max_bar_count)
    x_label = "mean absolute SHAP value" if is_shap else "fraction of total gain"
    return label_axes(ax, "Importance", x_label, "", grid="x")


def plot_partial_dependence(
    model: object, data: TableLike, column: ColumnName, *, ax: Axes | None = None
) -> Axes:
    """Plot the mean prediction as a function of one column.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.
    data : table or path
        The mean is over up to 1,000 of its rows.
    column : str or int
        The column to vary, over up to 32 quantiles or 12 frequent categories.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted = to_fitted_model(model)
    sample = fitted.sample_table(data, statistics.SAMPLE_ROW_COUNT)
    dependence = statistics.compute_partial_dependence(fitted, sample, column)
    return draw_partial_dependence(fitted.metadata, dependence, ax)


def draw_partial_dependence(
    metadata: ModelMetadata, dependence: statistics.PartialDependence, ax: Axes | None
) -> Axes:
    ax = prepare_axes(ax)
    column, grid, means, outlier_fraction = dependence
    outputs = np.empty(0, np.intp)
    if len(grid):  # show the outputs that vary most
        outputs = np.sort(np.argsort(-np.ptp(means, axis=0))[: len(COLORS)])
    title, prediction_label = f"Partial dependence on {column}", f"mean {metadata.prediction_name}"
    if grid.dtype.kind == "U":
        order = np.argsort(means[:, outputs[-1]])
        lines = ax.plot(means[order][:, outputs], range(len(order)), "o")
        ax.set_yticks(range(len(order)), [escape_label(value, 24) for value in grid[order]])
        ax.locator_params(axis="x", nbins=4)  # long category labels leave a narrow axis
        ax.set_ylim(-0.6, len(order) - 0.4)
        label_axes(ax, title, prediction_label, "", grid="both")
    else:
        lines = ax.plot(grid, means[:, outputs], marker=".")
        x_label = str(column)
        if grid.dtype.kind == "M":
            from matplotlib.dates import ConciseDateFormatter

            ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
        elif _is_skewed(grid):
            _set_quantile_scale(ax, grid)
            x_label += " (quantile scale)"
        elif (grid % 1 == 0).all():
            ax.locator_params(axis="x", integer=True)
        if outlier_fraction:
            x_label += f", {outlier_fraction:.1%} outliers omitted"
        label_axes(ax, title, x_label, prediction_label)
    if means.shape[1] > 1:
        add_legend(ax, lines, [metadata.get_output_name(output) for output in outputs.tolist()])
    return ax


def _is_skewed(grid: np.ndarray) -> bool:
    """Return whether a linear axis would compress half of the ascending `grid` into a corner."""
    if len(grid) < _MIN_QUANTILE_SCALE_POINTS:
        return False
    half_widths = grid[len(grid) // 2 :] - grid[: (len(grid) + 1) // 2]
    return bool(half_widths.min() < _MIN_HALF_GRID_WIDTH * (grid[-1] - grid[0]))


def _set_quantile_scale(ax: Axes, grid: np.ndarray) -> None:
    """Space the values of `grid` evenly on the x axis."""
    ranks = np.arange(len(grid))
    ax.set_xscale(
        "function",
        functions=(lambda x: np.interp(x, grid, ranks), lambda x: np.interp(x, ranks, grid)),
    )
    ax.set_xlim(grid[0], grid[-1])
    ticks = grid[np.linspace(0, len(grid) - 1, _MIN_QUANTILE_SCALE_POINTS).astype(int)]
    ax.set_xticks(ticks, [format_value(tick) for tick in ticks.tolist()])


def plot_calibration(
    model: object,
    data: TableLike,
    y: ColumnName | ColumnLike | None = None,
    *,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean outcome against the mean prediction (a reliability diagram).

    Parameters
    ----------
    model : classifier, regressor or ClickModel
        A fitted model. With three or more classes, the most probable class is plotted.
    data : table or path
        Labeled rows.
    y : column name or array-like of shape (rows,), default=None
        The labels. By default, the column that the model was trained on.
    bins : int, default=10
        Number of quantile bins of the predictions.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    validate_parameter("bins", bins, integer_in_range(1, 1000))
    fitted = to_fitted_model(model)
    if fitted.kind == "QuickwoodRanker":
        raise InputError("a QuickwoodRanker's scores only order rows, so they have no calibration")
    labeled = fitted.predict_labeled(data, EvaluateOptions(target=y))
    return draw_calibration(fitted.metadata, labeled, bins, ax)


def draw_calibration(
    metadata: ModelMetadata, labeled: LabeledPredictions, bin_count: int, ax: Axes | None
) -> Axes:
    ax = prepare_axes(ax)
    predicted, observed, margin_of_error = statistics.compute_calibration_curve(labeled, bin_count)
    points = ax.errorbar(
        predicted, observed, margin_of_error, marker="o", markersize=4, elinewidth=0.8
    )
    limits = [min(predicted.min(), observed.min()), max(predicted.max(), observed.max())]
    (diagonal,) = ax.plot(limits, limits, color=GRAY, linestyle="--", linewidth=1, zorder=1)
    add_legend(ax, [points, diagonal], ["model, with 95% intervals", "perfect calibration"])
    if labeled.is_multiclass:
        return label_axes(ax, "Calibration", "probability of the predicted class", "accuracy")
    y_label = "observed frequency" if metadata.class_names else "mean outcome"
    title = "Calibration"
    if labeled.is_multi_target:
        title += " of all labels" if metadata.class_names else " of all targets, standardized"
    return label_axes(ax, title, f"mean {metadata.prediction_name}", y_label, grid="both")


def plot_lift(
    model: object,
    data: TableLike,
    y: ColumnName | ColumnLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean outcome of the top-scored rows, relative to that of all rows.

    Parameters
    ----------
    model : estimator or ClickModel
        A fitted model.
    data : table or path
        Labeled rows.
    y : column name or array-like of shape (rows,), default=None
        The labels. By default, the column that the model was trained on.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted = to_fitted_model(model)
    return draw_lift(fitted.metadata, fitted.predict_labeled(data, EvaluateOptions(target=y)), ax)


def draw_lift(metadata: ModelMetadata, labeled: LabeledPredictions, ax: Axes | None) -> Axes:
    labeled = labeled.standardize_targets()
    ax, labels, predictions = prepare_axes(ax), labeled.labels, labeled.predictions
    curves = {"model": (labels, predictions)}
    if labeled.is_multi_target:
        curves = {
            metadata.get_output_name(output): (labels[:, output], predictions[:, output])
            for output in np.flatnonzero(labels.any(axis=0))[: len(COLORS)]
        }
    if labeled.is_multiclass:
        counts = np.bincount(labels)
        class_count = min(len(COLORS), int(np.count_nonzero(counts)))
        curves = {
            metadata.get_output_name(output): (labels == output, predictions[:, output])
            for output in np.sort(np.argsort(-counts, kind="stable")[:class_count])
        }
    # A ratio to the overall mean is undefined if that mean may be zero or negative.
    is_ratio = labels.min() >= 0 and (labels.any() or labeled.is_multiclass)
    lines = []
    for outcomes, scores in curves.values():
        means = statistics.compute_top_means(outcomes, scores, _LIFT_FRACTIONS, labeled.weights)
        overall_mean = np.average(outcomes, weights=labeled.weights)
        lines += ax.plot(100 * _LIFT_FRACTIONS, means / (overall_mean if is_ratio else 1))
    baseline = ax.axhline(1 if is_ratio else labels.mean(), color=GRAY, linestyle="--", linewidth=1)
    add_legend(ax, [*lines, baseline], [*curves, "random order"])
    y_label = "mean outcome / overall mean" if is_ratio else "mean outcome"
    if labeled.is_multi_target and not metadata.class_names:
        y_label += ", standardized"
    return label_axes(ax, "Lift", "% of rows, highest predictions first", y_label)
