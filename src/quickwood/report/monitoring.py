"""The report's sections on time, cold start, drift and an earlier model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import numpy as np

from quickwood.data import MISSING_TIMESTAMP, RawTable
from quickwood.metrics.aggregation import divide_or_nan
from quickwood.model_api import BaselineComparison, FittedModel, MetricValues
from quickwood.model_api.drift import PSI_THRESHOLD, measure_drift
from quickwood.report.drawing import GRAY, add_legend, label_axes, prepare_axes
from quickwood.report.formatting import format_metric_title
from quickwood.report.html import create_element, create_image, create_image_grid, create_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PERIOD_COUNT = 120
_PERIOD_NAMES = {"D": "day", "M": "month", "Y": "year"}
_MAX_LISTED_COLUMNS = 30
_DRIFT_HEADERS = {
    "psi": "PSI",
    "drifted": "Drifted",
    "mean": "Mean",
    "reference_mean": "Reference",
    "mean_shift": "Shift, in standard deviations",
    "largest_increase": "Largest increase",
    "missing_rate": "Missing",
    "reference_missing_rate": "Reference",
    "unseen_rate": "Unseen",
    "reference_unseen_rate": "Reference",
}


def build_comparison_section(comparison: dict[str, Any]) -> Iterator[Element]:
    """Show the result of `compare_models`."""
    yield create_element("h2", "Against the old model")
    note = f"Paired differences, with {comparison['confidence'] * 100:g}% intervals"
    if comparison["cluster"] is not None:
        note += f" clustered by {comparison['cluster']} ({comparison['clusters']:,} clusters)"
    yield create_element("p", f"{note}.")
    keys = "old", "new", "difference", "lower", "upper"
    rows = [
        [format_metric_title(name), *(row[key] for key in keys), row["better"] or "undecided"]
        for name, row in comparison["metrics"].items()
    ]
    yield create_table(["Metric", *map(str.capitalize, keys), "Better"], rows)


def _compute_group_means(comparison: BaselineComparison, groups: np.ndarray) -> dict[str, Any]:
    """Return, by table header, the size and the means of each of `groups` that is not empty."""
    unit_values = {
        f"Model's {comparison.metric_name}": comparison.model_scores,
        "Baseline's": comparison.baseline_scores,
    }
    labeled = comparison.labeled_predictions
    if labeled and comparison.unit == "rows" and labeled.predictions.ndim == 1:
        unit_values |= {"Mean prediction": labeled.predictions, "Mean outcome": labeled.labels}
    _, indices, counts = np.unique(groups, return_inverse=True, return_counts=True)
    weights = comparison.weights
    means = {
        name: divide_or_nan(np.bincount(indices, weights * values), np.bincount(indices, weights))
        for name, values in unit_values.items()
    }
    return {comparison.unit.capitalize(): counts, **means}


def _create_group_table(header: str, labels: list[str], columns: dict[str, Any]) -> Element:
    return create_table([header, *columns], list(zip(labels, *columns.values(), strict=True)))


def build_time_section(comparison: BaselineComparison) -> Iterator[Element]:
    """Show the metric by day or, if there are too many days, by month or year."""
    if comparison.times is None or (comparison.times.timestamps_us == MISSING_TIMESTAMP).all():
        return
    times = comparison.times.to_local_timestamps().view("M8[us]")
    for unit in _PERIOD_NAMES:
        unit_periods = times.astype(f"M8[{unit}]")
        periods = np.unique(unit_periods.view(np.int64)).view(unit_periods.dtype)
        if len(periods) <= _MAX_PERIOD_COUNT:
            break
    period_name = _PERIOD_NAMES[unit]
    columns = _compute_group_means(comparison, unit_periods.view(np.int64))
    labels = ["(missing)" if np.isnat(period) else str(period) for period in periods]
    yield create_element("h2", f"By {period_name}")
    if comparison.unit != "rows":
        note = f"Each of the {comparison.unit} counts in the {period_name} of its first row."
        yield create_element("p", note)
    _, *curves = columns.values()
    metric = comparison.metric_name
    panels = [(f"{metric[0].upper()}{metric[1:]}", metric, ["model", "baseline"], curves[:2])]
    if curves[2:]:
        panels.append(("Calibration", "mean", ["predicted", "observed"], curves[2:]))
    yield create_image_grid(
        create_image(
            partial(_draw_curves, labels, f"{title} by {period_name}", y_label, names, pair)
        )
        for title, y_label, names, pair in panels
    )
    summary = create_element("summary", "Table")
    table = _create_group_table(period_name.capitalize(), labels, columns)
    yield create_element("details", children=[summary, table])


def _draw_curves(
    labels: list[str], title: str, y_label: str, names: list[str], curves: list[Any], ax: Axes
) -> Axes:
    """Draw two curves over evenly spaced periods, so an outlying date does not stretch the axis."""
    ax = prepare_axes(ax)
    lines = ax.plot(curves[0], marker=".") + ax.plot(curves[1], ".--", color=GRAY, linewidth=1)
    ticks = range(0, len(labels), (len(labels) + 3) // 4)
    ax.set_xticks(ticks, [labels[tick] for tick in ticks])
    add_legend(ax, lines, names)
    return label_axes(ax, title, "", y_label)


def build_cold_start_section(
    comparison: BaselineComparison, metrics: MetricValues
) -> Iterator[Element]:
    if comparison.cold_start is not None:
        indices, labels, description = comparison.cold_start
        present_labels = [str(labels[index]) for index in np.unique(indices)]
        table = _create_group_table(
            "Group", present_labels, _compute_group_means(comparison, indices)
        )
    elif "cold_users" in metrics:  # a recommender's groups are of events, not of its units
        description = "A cold user or item has no earlier event. Intervals are 95%."
        groups = {
            "warm users, any item": metrics,
            "warm users, cold items": metrics["cold_items"],
            "cold users": metrics["cold_users"],
        }
        keys = "users", "ndcg", "ndcg_lower", "ndcg_upper"
        rows = [[label, *map(values.get, keys)] for label, values in groups.items()]
        table = create_table(["Group", "Users", comparison.metric_name, "Lower", "Upper"], rows)
    else:
        return
    yield from (create_element("h2", "Cold or warm"), create_element("p", description), table)


def build_drift_section(model: FittedModel, data: RawTable) -> Iterator[Element]:
    yield create_element("h2", "Drift")
    if model.profile is None:
        note = "This model has no reference profile: run quickwood drift with --reference."
        yield create_element("p", note)
        return
    drift = measure_drift(model, data, None)
    drifted_count = sum(row["drifted"] for row in drift["columns"])
    yield create_element(
        "p",
        f"{drifted_count:,} of {len(drift['columns']):,} columns have drifted from the training "
        f"data: their population stability index (PSI) is above {PSI_THRESHOLD}, and significant.",
    )
    for key in ("score", "column"):
        if rows := drift[f"{key}s"][:_MAX_LISTED_COLUMNS]:
            header = [_DRIFT_HEADERS.get(name, key.capitalize()) for name in rows[0]]
            cells = [
                row | {key: str(row[key]), "drifted": "yes" if row["drifted"] else "no"}
                for row in rows
            ]
            yield create_table(header, [list(row.values()) for row in cells])
