"""The end of a graph: the margins, the link function and the outputs."""

import json
from dataclasses import replace

import numpy as np

from quickwood.boosting import Booster
from quickwood.core.errors import InputError
from quickwood.export.ensemble import add_tree_ensemble
from quickwood.export.graph import GraphBuilder, TensorName

_BINARY_SIGNS = np.array([-1.0, 1.0])  # of the two classes' margins


def add_margins(
    graph: GraphBuilder, features: TensorName, booster: Booster, offset: TensorName | None = None
) -> TensorName:
    """Return the margins of `booster` plus `offset`, of shape (rows, output_count)."""
    if booster.estimator_weights is not None:
        raise InputError(
            "AdaBoostRegressor cannot be exported: ONNX has no weighted median of trees. "
            "Fit a QuickwoodRegressor instead"
        )
    margins = add_tree_ensemble(graph, features, booster.trees, booster.base_score)
    return margins if offset is None else graph.add_node("Add", margins, offset)


def add_link(graph: GraphBuilder, link: str, margins: TensorName, output_count: int) -> TensorName:
    """Apply the function `LINKS[link]` to `margins` of shape (rows, output_count)."""
    match link:
        case "identity":
            return margins
        case "exp":
            return graph.add_node("Exp", margins)
        case "logistic":  # runtimes approximate Sigmoid, with large relative errors near 0
            inverse_odds = graph.add_node("Exp", graph.add_node("Neg", margins))
            return graph.add_node("Div", 1.0, graph.add_node("Add", inverse_odds, 1.0))
        case "softmax":
            return graph.add_node("Softmax", margins, axis=1)
        case "sorted":
            return graph.add_multi_output_node("TopK", 2, margins, [output_count], largest=0)[0]
        case "clipped":
            return graph.add_node("Clip", margins, 0.0, 1.0)
        case "proportions":
            clipped = graph.add_node("Clip", margins, 0.0, 1.0)
            if output_count == 1:
                return clipped
            is_empty = graph.add_node("Equal", graph.add_node("ReduceSum", clipped, [1]), 0.0)
            clipped = graph.add_node("Where", is_empty, 1.0, clipped)
            return graph.add_node("Div", clipped, graph.add_node("ReduceSum", clipped, [1]))
    raise InputError(f"link {link!r} cannot be exported to ONNX")


def _add_float_output(
    graph: GraphBuilder, name: str, values: TensorName, column_count: int
) -> None:
    """Declare an output of shape (rows, column_count), or (rows,) for one column."""
    if column_count == 1:
        graph.add_output(name, graph.add_node("Squeeze", values, [1]), np.float64)
    else:
        graph.add_output(name, values, np.float64, column_count)


def add_prediction_outputs(graph: GraphBuilder, booster: Booster, margins: TensorName) -> None:
    """Declare the outputs "prediction" and "raw"."""
    predictions = add_link(graph, booster.link, margins, booster.output_count)
    _add_float_output(graph, "prediction", predictions, booster.output_count)
    _add_float_output(graph, "raw", margins, booster.output_count)


def add_classifier_outputs(
    graph: GraphBuilder,
    booster: Booster,
    features: TensorName,
    classes: np.ndarray,
    offset: TensorName | None,
    is_multi_label: bool,
) -> None:
    """Add the trees, and declare the outputs "prediction", "probabilities" and "raw"."""
    if booster.output_count > 1:
        margins = class_margins = add_margins(graph, features, booster)
    elif booster.link == "logistic":
        margins = add_margins(graph, features, booster, offset)
        class_margins = graph.add_node("Mul", margins, _BINARY_SIGNS)
    else:
        if offset is not None:
            offset = graph.add_node("Mul", offset, _BINARY_SIGNS)
        class_margins = add_margins(graph, features, _to_two_outputs(booster), offset)
        margins = graph.select_column(class_margins, 1)
    column_count = max(booster.output_count, 2)
    probabilities = add_link(graph, booster.link, class_margins, column_count)
    if classes.dtype.kind not in "biuf":
        classes = classes.astype(str).astype(object)
    if is_multi_label:
        class_indices = graph.cast_tensor(graph.add_node("Greater", probabilities, 0.5), np.int64)
    else:
        class_indices = graph.add_node("ArgMax", probabilities, axis=1, keepdims=0)
    labels = graph.add_node("Gather", classes, class_indices)
    row_shape = [column_count] if is_multi_label else []
    graph.add_output("prediction", labels, classes.dtype, *row_shape)
    _add_float_output(graph, "probabilities", probabilities, column_count)
    _add_float_output(graph, "raw", margins, booster.output_count)
    graph.model.metadata_props.add(key="classes", value=json.dumps(classes.tolist()))


def _to_two_outputs(booster: Booster) -> Booster:
    """Give a binary classifier one margin per class: 1 - p is imprecise for a rounded p near 1."""
    shifts = np.array([1.0 if booster.link == "proportions" else 0.0, 0.0])
    trees = replace(booster.trees, values=booster.trees.values * _BINARY_SIGNS)
    return replace(booster, trees=trees, base_score=booster.base_score * _BINARY_SIGNS + shifts)
