"""The HTML report: one file that loads nothing from the network and runs no script."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

from quickwood.core.progress import report_progress
from quickwood.data import ColumnLike, ColumnName, RawTable, Table, TableLike, to_raw_table
from quickwood.data.multi_target import find_target_columns
from quickwood.model_api import (
    BaselineComparison,
    EvaluateOptions,
    FittedModel,
    MetricValues,
    to_fitted_model,
)
from quickwood.model_api.comparison import compare_fitted_models
from quickwood.report import monitoring, plots, statistics
from quickwood.report.description import describe_model
from quickwood.report.drawing import draw_bars, label_axes, prepare_axes
from quickwood.report.formatting import METRIC_LABELS, format_metric_title
from quickwood.report.html import (
    create_element,
    create_image,
    create_image_grid,
    create_table,
    render_document,
    require_matplotlib,
)
from quickwood.report.slices import find_slices
from quickwood.report.tree_diagram import TreeDiagram
from quickwood.serialization import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SLICED_COLUMNS = 50
_MAX_DEPENDENCE_PLOTS = 3
_MAX_LISTED_COLUMNS = 200
_MAX_IMPORTANCE_BARS = 12
_CALIBRATION_BIN_COUNT = 10
_TREE_DIAGRAM_DEPTH = 3
_COUNT_KEYS = ("rows", "events", "queries", "clicks", "users")


def write_report(
    model: object,
    data: TableLike,
    path: str | PathLike[str],
    y: ColumnName | ColumnLike | None = None,
    *,
    group: ColumnName | ColumnLike | None = None,
    event: ColumnName | ColumnLike | None = None,
    k: int | None = None,
    replay: bool | None = None,
    by: list[ColumnName] | None = None,
    old_model: object = None,
    cluster: ColumnName | ColumnLike | None = None,
) -> MetricValues:
    """Evaluate a model on labeled rows, and write an HTML report.

    Parameters
    ----------
    model : estimator, ClickModel or Recommender
        A fitted model.
    data : table or path
        Labeled rows, or later events for a recommender.
    path : str or path-like
        The file to write.
    y : column name or array-like of shape (rows,), default=None
        The labels. By default, the column that the model was trained on.
    group : column name or array-like of shape (rows,), default=None
        A ranker's query ids. By default, the column that it was trained with.
    event : column name or array-like of shape (rows,), default=None
        A survival model's event indicators. By default, the column that it was trained with.
    k : int, default=None
        The cutoff of a ranker's or recommender's metrics. By default 10.
    replay, by : default=None
        As in `ClickModel.evaluate`.
    old_model, cluster : default=None
        With `old_model`, the report includes `compare_models(old_model, model, data, cluster)`.

    Returns
    -------
    dict
        The metrics, as `quickwood evaluate --json` writes them.
    """
    options = EvaluateOptions(y, group, k, by, replay, event)
    fitted, raw_table, model_comparison = to_fitted_model(model), to_raw_table(data), None
    if old_model is not None:
        old = to_fitted_model(old_model)
        model_comparison = compare_fitted_models(
            old, fitted, raw_table, replace(options, by=None), cluster
        )
    return evaluate_with_report(fitted, raw_table, options, path, model_comparison)


def evaluate_with_report(
    model: FittedModel,
    data: RawTable,
    options: EvaluateOptions,
    path: str | PathLike[str],
    model_comparison: dict[str, Any] | None = None,
) -> MetricValues:
    """Return `model.evaluate(data, options)`, and write the report to `path`."""
    require_matplotlib()
    metrics = model.evaluate(data, options)
    report_progress("writing the report")
    sections = _build_sections(model, data, options, metrics, model_comparison)
    page = render_document(f"{model.kind} report", sections)
    with write_atomically(path) as stream:
        stream.write(page)
    return metrics


def _build_sections(
    model: FittedModel,
    data: RawTable,
    options: EvaluateOptions,
    metrics: MetricValues,
    model_comparison: dict[str, Any] | None,
) -> Iterator[Element]:
    label_columns: list[ColumnName] = [
        *find_target_columns(data, options.target),
        *(
            name
            for name in (options.target, options.group, options.event)
            if isinstance(name, str | int)
        ),
    ]
    sample = model.sample_table(data.drop(label_columns), statistics.SAMPLE_ROW_COUNT)
    # SHAP values need a sum of trees, and AdaBoost.R2 takes their weighted median.
    has_shap = model.has_trees and model.booster.estimator_weights is None
    if has_shap:
        importances = statistics.compute_shap_importance(model, sample)
    else:
        importances = statistics.compute_gain_importance(model) if model.has_trees else {}
    ranked_columns = sorted(importances, key=importances.__getitem__, reverse=True)
    slice_columns = ranked_columns[:_MAX_SLICED_COLUMNS]
    comparison = model.compare_with_baseline(data, options, metrics, slice_columns)
    counts = ", ".join(f"{metrics[key]:,} {key}" for key in _COUNT_KEYS if key in metrics)
    yield create_element("p", f"Evaluated on {counts}.")
    if model_comparison is not None:
        yield from monitoring.build_comparison_section(model_comparison)
    yield from _build_metrics_section(model, metrics, comparison)
    yield from monitoring.build_time_section(comparison)
    yield from monitoring.build_cold_start_section(comparison, metrics)
    yield from _build_slices_section(comparison)
    yield from monitoring.build_drift_section(model, data.drop(label_columns))
    if model.has_trees:
        draw = partial(plots.draw_importance, importances, has_shap, _MAX_IMPORTANCE_BARS)
        used_columns = [name for name in ranked_columns if importances[name]]
        yield from _build_importance_section(model, sample, create_image(draw), used_columns)
        yield from _build_training_section(model)
    yield from _build_model_section(model)


def _build_metrics_section(
    model: FittedModel, metrics: MetricValues, comparison: BaselineComparison
) -> Iterator[Element]:
    yield create_element("h2", "Against a baseline")
    cutoff_note = f" Lists have {metrics['k']} items." if "k" in metrics else ""
    yield create_element("p", f"The baseline {comparison.baseline_description}.{cutoff_note}")
    rows = []
    for key, baseline_value in comparison.baseline_metrics.items():
        metric = key.partition("@")[0]
        if metric in METRIC_LABELS and metrics[key] is not None:
            _, direction = METRIC_LABELS[metric]
            rows.append([format_metric_title(key), metrics[key], baseline_value, direction])
    yield create_table(["Metric", "Model", "Baseline", "Better is"], rows)
    if "targets" in metrics:
        yield create_element("p", "These metrics are means over the targets.")
        titles = map(format_metric_title, comparison.baseline_metrics)
        rows = [[name, *values.values()] for name, values in metrics["targets"].items()]
        yield create_table(["Target", *titles], rows)

    images = []
    if "retrievers" in metrics:
        images.append(create_image(partial(_draw_retriever_scores, metrics)))
    if labeled := comparison.labeled_predictions:
        if comparison.unit == "rows":
            draw = partial(plots.draw_calibration, model.metadata, labeled, _CALIBRATION_BIN_COUNT)
            images.append(create_image(draw))
        images.append(create_image(partial(plots.draw_lift, model.metadata, labeled)))
    yield create_image_grid(images)


def _draw_retriever_scores(metrics: MetricValues, ax: Axes) -> Axes:
    scores = {name: values["ndcg"] for name, values in metrics["retrievers"].items()}
    draw_bars(prepare_axes(ax), scores | {"this model": metrics["ndcg"]})
    return label_axes(ax, "Beside each retriever", f"NDCG@{metrics['k']}", "", grid="x")


def _build_slices_section(comparison: BaselineComparison) -> Iterator[Element]:
    worst_slices, biased_slices = find_slices(comparison)
    header, metric = ["Column", "Value", comparison.unit.capitalize()], comparison.metric_name
    yield create_element("h2", "Slices that do worst")
    mean_score = comparison.compute_mean(comparison.model_scores)
    overall = f"Over all {comparison.unit}, the {metric} is {mean_score:.4g}."
    if not math.isnan(comparison.gain):
        loss = metric if comparison.unit == "rows" else f"1 - {metric}"
        overall += f" The gain (relative reduction in {loss}) is {comparison.gain:.3g}."
    if worst_slices:
        note = "These slices gain least, ranked after adding one standard error."
        yield create_element("p", f"{overall} {note}")
        rows = [
            [
                str(row.column),
                row.label,
                row.unit_count,
                row.model_score,
                row.baseline_score,
                row.gain,
            ]
            for row in worst_slices
        ]
        yield create_table([*header, f"Model's {metric}", "Baseline's", "Gain"], rows)
    else:
        yield create_element("p", f"{overall} No slice of sufficient size gains less.")
    if comparison.labeled_predictions is None or comparison.unit != "rows":
        return
    yield create_element("h3", "Slices with biased predictions")
    if not biased_slices:
        yield create_element("p", "No slice has a statistically significant bias.")
        return
    is_multiclass = comparison.labeled_predictions.is_multiclass
    header += (
        ["Mean confidence", "Accuracy"] if is_multiclass else ["Mean prediction", "Mean outcome"]
    )
    if comparison.labeled_predictions.is_multi_target:
        yield create_element("p", "The means are over all targets. Numeric ones are standardized.")
    rows = [
        [str(row.column), row.label, row.unit_count, row.mean_prediction, row.mean_outcome]
        for row in biased_slices
    ]
    yield create_table(header, rows)


def _build_importance_section(
    model: FittedModel, sample: Table, importance_image: Element, ranked_columns: list[ColumnName]
) -> Iterator[Element]:
    yield create_element("h2", "Importance and partial dependence")
    yield create_element("p", f"From a sample of {sample.row_count:,} rows.")
    metadata, images = model.metadata, [importance_image]
    columns = [
        name for name in ranked_columns if metadata.column_roles.get(name) not in ("user", "item")
    ]
    for name in columns[:_MAX_DEPENDENCE_PLOTS]:
        dependence = statistics.compute_partial_dependence(model, sample, name)
        images.append(create_image(partial(plots.draw_partial_dependence, metadata, dependence)))
    yield create_image_grid(images)


def _build_training_section(model: FittedModel) -> Iterator[Element]:
    yield create_element("h2", "Training")
    if model.booster.eval_history:
        image = create_image(lambda ax: plots.plot_learning_curves(model, ax=ax))
        yield create_image_grid([image])
    if model.booster.trees.values.any():
        diagram = TreeDiagram(model, 0, _TREE_DIAGRAM_DEPTH)
        image = create_image(diagram.draw_tree, diagram.size)
        yield create_element("div", children=[image], class_="scroll")
    else:
        yield create_element(
            "p", "The trees did not lower the holdout loss, so their values are 0."
        )


def _build_model_section(model: FittedModel) -> Iterator[Element]:
    description = describe_model(model)
    yield create_element("h2", "The model")
    if model.has_trees:
        sizes = (f"{description[key]:,} {key}" for key in ("trees", "leaves", "features"))
        yield create_element("p", f"{', '.join(sizes)}.")
    columns = description["columns"][:_MAX_LISTED_COLUMNS]
    rows = [list((column | {"column": str(column["column"])}).values()) for column in columns]
    yield create_table([key.capitalize() for key in columns[0]], rows)
    if omitted_count := len(description["columns"]) - len(columns):
        yield create_element("p", f"And {omitted_count:,} more columns.")
    setting_rows = [
        (name, item)
        for name, value in description["settings"].items()
        for item in (value if isinstance(value, list) else [value])
    ]
    summary = create_element("summary", "Settings")
    settings_table = create_table(["Setting", "Value"], setting_rows)
    yield create_element("details", children=[summary, settings_table])
