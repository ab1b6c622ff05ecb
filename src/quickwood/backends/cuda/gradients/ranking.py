"""Gradient kernels for learning to rank.

A position is an index into the rows grouped by query. Each thread sums all the terms of its own
row, so that no floating-point atomics are needed.
"""

import math
from typing import NamedTuple

import numpy as np

from quickwood.backends.cuda.device import Device, Launch, get_grid_size
from quickwood.backends.cuda.gradients.buffer import GradientBuffer, store_derivatives
from quickwood.backends.cuda.gradients.formulas import scalarize_formula
from quickwood.backends.cuda.language import DeviceArray, Kernel, get_thread_count, get_thread_index
from quickwood.metrics.ranking import discount_gains
from quickwood.objectives import Labels
from quickwood.objectives.ranking import SCORE_GAP_SMOOTHING, TRUNCATION_LEVEL, LambdaRankObjective

_compute_pair_derivatives = scalarize_formula(LambdaRankObjective.compute_pair_derivatives)


class Queries(NamedTuple):
    """Rows grouped by query."""

    rows: DeviceArray  # by position
    query_indices: DeviceArray  # by position
    offsets: DeviceArray  # the first position of each query, followed by the row count


class RankedRows(NamedTuple):
    """By position, with each query in descending order of margins."""

    rows: DeviceArray
    scores: DeviceArray
    gains: DeviceArray
    gradients: DeviceArray  # before normalization
    hessians: DeviceArray
    lambda_sums: DeviceArray  # of the absolute gradients of the pairs with lower-ranked rows


def upload_queries(device: Device, labels: Labels) -> Queries:
    """Return the queries of `labels` on the device."""
    queries = labels.queries
    query_indices = np.repeat(np.arange(len(queries.sizes)), queries.sizes)
    arrays = (queries.order, query_indices, queries.offsets)
    return Queries(*(device.xp.asarray(array.astype(np.int32)) for array in arrays))


def get_query_range(queries: Queries, position: int) -> tuple[int, int]:
    """Return the first and the end position of the query that contains `position`."""
    query = queries.query_indices[position]
    return int(queries.offsets[query]), int(queries.offsets[query + 1])


@Kernel
def rank_rows(
    queries: Queries, margins: DeviceArray, gains: DeviceArray, ranked: RankedRows
) -> None:
    """Sort each query by counting the rows that precede each row. Ties keep their order."""
    for position in range(get_thread_index(), len(queries.rows), get_thread_count()):
        start, stop = get_query_range(queries, position)
        row = queries.rows[position]
        margin = margins[row]
        target = start
        for other in range(start, stop):
            other_margin = margins[queries.rows[other]]
            if other_margin > margin or (other_margin == margin and other < position):
                target += 1
        ranked.rows[target] = row
        ranked.scores[target] = margin
        ranked.gains[target] = gains[row]


@Kernel
def sum_pair_derivatives(queries: Queries, discounts: DeviceArray, ranked: RankedRows) -> None:
    """Sum the derivatives of each row's pairs that include one of the top TRUNCATION_LEVEL rows."""
    scores, gains = ranked.scores, ranked.gains
    for position in range(get_thread_index(), len(queries.rows), get_thread_count()):
        start, stop = get_query_range(queries, position)
        smoothing = np.float32(SCORE_GAP_SMOOTHING if scores[start] != scores[stop - 1] else 1.0)
        top_stop = start + TRUNCATION_LEVEL
        gradient_sum = hessian_sum = lambda_sum = 0.0
        for other in range(start, stop if position < top_stop else top_stop):
            higher, lower = min(position, other), max(position, other)
            if gains[higher] != gains[lower]:
                gradient, hessian = _compute_pair_derivatives(
                    scores[higher] - scores[lower],
                    gains[higher] - gains[lower],
                    discounts[higher - start] - discounts[lower - start],
                    smoothing,
                )
                hessian_sum += hessian
                if position == lower:
                    gradient_sum += gradient
                else:
                    gradient_sum -= gradient
                    lambda_sum += abs(gradient)
        ranked.gradients[position] = gradient_sum
        ranked.hessians[position] = hessian_sum
        ranked.lambda_sums[position] = lambda_sum


@Kernel
def normalize_derivatives(queries: Queries, ranked: RankedRows, buffer: GradientBuffer) -> None:
    """Scale each query logarithmically, so that long queries do not dominate short ones."""
    for position in range(get_thread_index(), len(queries.rows), get_thread_count()):
        start, stop = get_query_range(queries, position)
        lambda_sum = 0.0
        for other in range(start, min(stop, start + TRUNCATION_LEVEL)):
            lambda_sum += 2.0 * ranked.lambda_sums[other]
        scale = math.log2(1 + lambda_sum) / lambda_sum if lambda_sum > 0 else 0.0
        gradient, hessian = ranked.gradients[position], ranked.hessians[position]
        store_derivatives(buffer, 0, int(ranked.rows[position]), gradient * scale, hessian * scale)


@Kernel
def compute_listwise_gradients(
    queries: Queries, margins: DeviceArray, gain_fractions: DeviceArray, buffer: GradientBuffer
) -> None:
    """Write the `ListwiseObjective` derivatives to `buffer`, with one thread per query."""
    for query in range(get_thread_index(), len(queries.offsets) - 1, get_thread_count()):
        start, stop = int(queries.offsets[query]), int(queries.offsets[query + 1])
        max_margin = -math.inf
        has_relevant_row = False
        for position in range(start, stop):
            max_margin = max(max_margin, margins[queries.rows[position]])
            if gain_fractions[position] > 0:
                has_relevant_row = True
        exp_sum = 0.0
        for position in range(start, stop):
            exp_sum += math.exp(margins[queries.rows[position]] - max_margin)
        for position in range(start, stop):
            row = int(queries.rows[position])
            probability = math.exp(margins[row] - max_margin) / exp_sum if has_relevant_row else 0.0
            gradient = probability - gain_fractions[position]
            store_derivatives(buffer, 0, row, gradient, probability * (1 - probability))


def bind_lambdarank(
    device: Device, labels: Labels, margins: DeviceArray, buffer: GradientBuffer
) -> list[Launch]:
    """Return the launches that compute `LambdaRankObjective.compute_gradients`."""
    xp, row_count = device.xp, len(labels)
    queries = upload_queries(device, labels)
    gains = xp.asarray(LambdaRankObjective.compute_normalized_gains(labels))
    discounts = discount_gains(1, np.arange(labels.queries.sizes.max())).astype(np.float32)
    ranked = RankedRows(xp.zeros(row_count, np.int32), *xp.zeros((5, row_count), np.float32))
    grid = get_grid_size(device, row_count)
    return [
        device.bind_kernel(rank_rows, queries, margins, gains, ranked, grid=grid),
        device.bind_kernel(sum_pair_derivatives, queries, xp.asarray(discounts), ranked, grid=grid),
        device.bind_kernel(normalize_derivatives, queries, ranked, buffer, grid=grid),
    ]


def bind_listwise(
    device: Device, labels: Labels, margins: DeviceArray, buffer: GradientBuffer
) -> list[Launch]:
    """Return the launches that compute `ListwiseObjective.compute_gradients`."""
    gain_fractions = device.xp.asarray(labels.queries.gain_fractions, np.float64)
    arguments = upload_queries(device, labels), margins, gain_fractions, buffer
    grid = get_grid_size(device, len(labels.queries.sizes))
    return [device.bind_kernel(compute_listwise_gradients, *arguments, grid=grid)]
