"""The linear models of text and embedding columns, as ONNX operators.

Like `DesignMatrix.compute_margins`, they add the terms in order and in float32. A matrix product
would round differently, and could move a row across a threshold.
"""

import numpy as np

from quickwood.export.graph import GraphBuilder, TensorName
from quickwood.export.operations import add_lookup
from quickwood.export.tokenizer import add_terms
from quickwood.features.vectorizers import EmbeddingVectorizer, TermVectorizer

_NAN = np.float32("nan")


def add_embedding_margins(
    graph: GraphBuilder,
    vectors: TensorName,
    vectorizer: EmbeddingVectorizer,
    coefficients: np.ndarray,
) -> TensorName:
    """Return `compute_value_margins` of the float32 matrix `vectors`."""
    centered = graph.add_node("Sub", vectors, vectorizer.mean)
    standardized = graph.add_node("Mul", centered, vectorizer.scale)
    elements = graph.add_node("Unsqueeze", graph.add_node("Transpose", standardized), [2])

    def add_step(body: GraphBuilder, margins: str, element: str, weights: str) -> TensorName:
        return body.add_node("Add", margins, body.add_node("Mul", element, weights))

    intercepts = graph.fill_rows(vectors, coefficients[-1])
    margins = graph.add_scan(add_step, intercepts, [elements, coefficients[:-1]], np.float32)
    # x - x is NaN unless x is finite.
    zeros = graph.add_node("ReduceSum", graph.add_node("Sub", vectors, vectors), [1])
    return graph.add_node("Where", graph.add_node("IsNaN", zeros), _NAN, margins)


def add_text_margins(
    graph: GraphBuilder,
    code_points: TensorName,
    vectorizer: TermVectorizer,
    coefficients: np.ndarray,
) -> TensorName:
    """Return `compute_value_margins` of the texts in the matrix `code_points`."""
    assert not vectorizer.words_only  # only a recommender's vectorizers are
    rows, terms = add_terms(graph, code_points)
    known_terms = vectorizer.terms.astype(np.int64)
    indices = add_lookup(graph, terms, known_terms, np.arange(len(known_terms)), -1)
    is_known = graph.add_node("GreaterOrEqual", indices, 0)
    rows, indices = (graph.add_node("Compress", tensor, is_known) for tensor in (rows, indices))

    zeros, ones = graph.fill_rows(code_points, 0.0), graph.fill_rows(rows, 1.0)
    counts = graph.add_node("ScatterElements", zeros, rows, ones, reduction="add")
    counts = graph.add_node("Unsqueeze", counts, [1])
    # Runtimes may approximate the float32 versions of these operators.
    norms = graph.cast_tensor(graph.add_node("Sqrt", counts), np.float32)
    values = graph.add_node("Div", 1.0, graph.cast_tensor(norms, np.float64))
    products = graph.add_node(
        "Mul",
        graph.add_node("Gather", graph.cast_tensor(values, np.float32), rows),
        graph.add_node("Gather", coefficients, indices),
    )
    product_rows = graph.add_node(
        "Expand", graph.add_node("Unsqueeze", rows, [1]), graph.add_node("Shape", products)
    )
    intercepts = graph.fill_rows(code_points, coefficients[-1])
    margins = graph.add_node("ScatterElements", intercepts, product_rows, products, reduction="add")
    return graph.add_node("Where", graph.add_node("Equal", counts, 0.0), _NAN, margins)
