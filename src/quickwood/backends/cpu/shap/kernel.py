"""The TreeSHAP kernel: one depth-first traversal per tree, for a SIMD vector of rows.

A player's Shapley value is an integral over t from 0 to 1 of its marginal contribution to the
tree's expected value, when every other player is known with probability t (Owen's multilinear
extension). The integrand is a polynomial whose degree is less than the number of players on a
path, so Gauss-Legendre quadrature with half that many points is exact.

At a split, let g = t + zero_fraction * (1 - t), the probability that the row passes the player's
earlier splits on the path. Let `deviation` be (1 if the row goes right, else 0) - right_fraction,
or 0 if the row left the path at one of those earlier splits. The row then goes right with
probability right_fraction + deviation * t / g, and the split adds

    deviation * zero_fraction / g^2 * P(reach the split) * (E[right subtree] - E[left subtree])

to its player's integrand. Probabilities are propagated down the tree, and expected values up.
"""

from typing import Annotated

import numpy as np

from quickwood.backends.cpu.shap.interactions import (
    ATTRIBUTION_DTYPE,
    NO_PLAYER,
    add_pair_values,
    compute_slopes,
)
from quickwood.backends.cpu.shap.paths import PathNodeSpan
from quickwood.core.limits import MAX_CATEGORIES
from quickwood.jit.compiler import NativeFunction, inline_function, literally
from quickwood.jit.spans import (
    Float64Span,
    Int32Span,
    Int64Span,
    RecordSpan,
    UInt8Span,
    allocate_aligned,
)
from quickwood.jit.structs import Struct, create_record_dtype
from quickwood.jit.vectors import broadcast, load, store, where
from quickwood.tree.buffer import is_right_bin

# The rows per vector of the two compiled kernels. `lanes` below is one of these constants.
BATCH_LANES = 32
SMALL_BATCH_LANES = 4
# The states of a split on the traversal stack: the next child to visit, or none.
_VISIT_LEFT, _VISIT_RIGHT, _CHILDREN_DONE = range(3)

# One traversal computes one output of one tree.
TRAVERSAL_DTYPE = create_record_dtype(
    first_split="i8",
    first_value="i8",
    output="i4",
    point_count="i4",
    first_point="i8",  # in the quadrature arrays
)
type TraversalSpan = Annotated[RecordSpan, TRAVERSAL_DTYPE]
type AttributionSpan = Annotated[RecordSpan, ATTRIBUTION_DTYPE]


class ShapModel(Struct):
    """The kernel's inputs that do not depend on the rows."""

    nodes: PathNodeSpan
    traversals: TraversalSpan
    attributions: AttributionSpan
    pair_indices: Int32Span  # (player_count, player_count); empty without interactions
    category_sets: UInt8Span
    leaf_values: Float64Span
    quadrature_points: Float64Span
    quadrature_weights: Float64Span
    values_per_leaf: int
    feature_count: int
    player_count: int
    accumulator_count: int  # the players, followed by their pairs
    output_count: int
    column_count: int  # of the results
    level_count: int  # the capacity of the traversal stack
    max_point_count: int


class ShapJob(Struct):
    """The rows to explain, their results, and scratch space for each thread."""

    model: ShapModel
    row_count: int
    inputs: Float64Span  # (vector_count, feature_count, lanes)
    results: Float64Span  # (row_count, output_count, column_count)
    player_values: Float64Span  # per output and accumulator
    # The remaining arrays have one entry per level of the current path.
    stack: Int64Span  # pairs of split index and state
    path_masks: Float64Span  # 1 if the row follows the path at all splits of the level's player
    right_masks: Float64Span  # the same, if the path goes right at this level
    factors: Float64Span  # per point: t / g, and quadrature weight * zero_fraction / g^2
    reach_probabilities: Float64Span  # per point
    expectations: Float64Span  # per point, for the left and the right subtree
    level_players: Int64Span  # `NO_PLAYER` if a later split on the path has the same player
    slopes: Float64Span  # per point; see `compute_slopes`

    def __init__(self, model: ShapModel, thread_count: int, lanes: int = BATCH_LANES) -> None:
        level_count = thread_count * model.level_count
        point_count = level_count * model.max_point_count
        value_count = thread_count * model.output_count * model.accumulator_count
        super().__init__(
            model=model,
            player_values=allocate_aligned(value_count * lanes, np.float64),
            stack=allocate_aligned(2 * level_count, np.int64),
            path_masks=allocate_aligned(level_count * BATCH_LANES, np.float64),
            right_masks=allocate_aligned(level_count * BATCH_LANES, np.float64),
            factors=allocate_aligned(2 * point_count, np.float64),
            reach_probabilities=allocate_aligned(point_count * BATCH_LANES, np.float64),
            expectations=allocate_aligned(2 * point_count * BATCH_LANES, np.float64),
            level_players=allocate_aligned(level_count, np.int64),
            slopes=allocate_aligned(point_count, np.float64),
        )


@inline_function
def _route_rows(
    node: np.record,
    category_sets: UInt8Span,
    inputs: Float64Span,
    path_mask: Float64Span,
    right_mask: Float64Span,
    lanes: int,
) -> None:
    """Set `right_mask` to `path_mask` for the rows that go right at `node`, and to 0 otherwise."""
    literally(lanes)
    values = inputs[node.feature * lanes :]
    if node.category_set >= 0:
        for row in range(lanes):
            bin_index = 0 if np.isnan(values[row]) else int(min(values[row], MAX_CATEGORIES)) + 1
            goes_right = is_right_bin(0, 0, node.category_set, category_sets, max(bin_index, 0))
            right_mask[row] = path_mask[row] * goes_right
    elif node.missing_right:  # a comparison with NaN is false
        is_below = load(values, 0, lanes) < node.threshold
        store(right_mask, 0, where(is_below, 0.0, load(path_mask, 0, lanes)))
    else:
        is_at_or_above = load(values, 0, lanes) >= node.threshold
        store(right_mask, 0, where(is_at_or_above, load(path_mask, 0, lanes), 0.0))


@inline_function
def _compute_factors(
    model: ShapModel, traversal: np.record, zero_fraction: float, factors: Float64Span
) -> None:
    """Write t / g and weight * zero_fraction / g^2 for each quadrature point t."""
    points = model.quadrature_points[traversal.first_point :]
    weights = model.quadrature_weights[traversal.first_point :]
    for point in range(traversal.point_count):
        inverse = 1 / (points[point] + zero_fraction * (1 - points[point]))
        factors[2 * point] = points[point] * inverse
        factors[2 * point + 1] = weights[point] * zero_fraction * inverse * inverse


@inline_function
def _prepare_expectation(
    child: int, leaf_values: Float64Span, values_per_leaf: int, expectation: Float64Span, lanes: int
) -> int:
    """Return the stride between the quadrature points in the `expectation` of `child`.

    A subtree's expectation is already stored. A leaf's value is stored once, with stride 0.
    """
    literally(lanes)
    if child >= 0:
        return lanes
    store(expectation, 0, broadcast(leaf_values[~child * values_per_leaf], np.float64, lanes))
    return 0


@inline_function
def _traverse_tree(
    job: ShapJob,
    traversal: np.record,
    inputs: Float64Span,
    player_values: Float64Span,
    thread_index: int,
    lanes: int,
) -> None:
    """Add the Shapley values of one output of one tree, and any pairs', to `player_values`."""
    literally(lanes)
    model, point_count = job.model, traversal.point_count
    nodes = model.nodes[traversal.first_split :]
    leaf_values = model.leaf_values[traversal.first_value :]
    level_stride = point_count * lanes
    first_level = thread_index * model.level_count
    stack = job.stack[2 * first_level :]
    path_masks = job.path_masks[first_level * lanes :]
    right_masks = job.right_masks[first_level * lanes :]
    first_point = first_level * model.max_point_count
    all_factors = job.factors[2 * first_point :]
    reach_probabilities = job.reach_probabilities[first_point * lanes :]
    expectations = job.expectations[2 * first_point * lanes :]
    has_interactions = len(model.pair_indices) > 0
    points = model.quadrature_points[traversal.first_point :]
    level_players = job.level_players[first_level:]
    slopes = job.slopes[first_point:]
    if has_interactions:
        compute_slopes(points, point_count, 1.0, slopes)

    # Level 0 is a sentinel that all rows pass, with the root as its left child.
    store(path_masks, 0, broadcast(1, np.float64, lanes))
    for point in range(point_count):
        store(reach_probabilities, level_stride + point * lanes, load(path_masks, 0, lanes))
    stack[1] = _VISIT_RIGHT
    stack[2], stack[3] = 0, _VISIT_LEFT
    level = 1
    while level:
        node, state = nodes[stack[2 * level]], stack[2 * level + 1]
        factors = all_factors[2 * level * point_count :]
        probabilities = reach_probabilities[level * level_stride :]
        previous_mask = path_masks[node.previous_level * lanes :]
        right_mask = right_masks[level * lanes :]
        if state == _VISIT_LEFT:
            _route_rows(node, model.category_sets, inputs, previous_mask, right_mask, lanes)
            _compute_factors(model, traversal, node.zero_fraction, factors)
            level_players[node.previous_level] = NO_PLAYER
            level_players[level] = node.player
        # Skip the children that are leaves.
        state += (state == _VISIT_LEFT) & (node.left < 0)
        state += (state == _VISIT_RIGHT) & (node.right < 0)
        on_path, goes_right = load(previous_mask, 0, lanes), load(right_mask, 0, lanes)

        if state < _CHILDREN_DONE:  # descend, with the probabilities of reaching the child
            is_right = state == _VISIT_RIGHT
            fraction = node.right_fraction if is_right else 1 - node.right_fraction
            follows_branch = goes_right if is_right else on_path - goes_right
            deviation = follows_branch - on_path * fraction
            store(path_masks, level * lanes, follows_branch)
            for point in range(point_count):
                branch_probability = deviation * factors[2 * point] + fraction
                probability = load(probabilities, point * lanes, lanes) * branch_probability
                store(probabilities, level_stride + point * lanes, probability)
            if has_interactions:
                zero_fraction = node.zero_fraction * fraction
                compute_slopes(points, point_count, zero_fraction, slopes[level * point_count :])
            stack[2 * level + 1] = state + 1
            level += 1
            stack[2 * level] = node.right if is_right else node.left
            stack[2 * level + 1] = _VISIT_LEFT
            continue

        # Ascend: integrate the split's contribution, and store its expectation for the parent.
        left = expectations[2 * level * level_stride :]
        right = expectations[(2 * level + 1) * level_stride :]
        values_per_leaf = model.values_per_leaf
        left_stride = _prepare_expectation(node.left, leaf_values, values_per_leaf, left, lanes)
        right_stride = _prepare_expectation(node.right, leaf_values, values_per_leaf, right, lanes)
        integrands = probabilities[level_stride:]  # the children no longer need this level
        level -= 1
        side_in_parent = stack[2 * level + 1] - 1
        expectation = expectations[(2 * level + side_in_parent) * level_stride :]
        fraction = node.right_fraction
        integral = broadcast(0, np.float64, lanes)
        deviation = goes_right - on_path * fraction
        for point in range(point_count):
            left_value = load(left, point * left_stride, lanes)
            difference = load(right, point * right_stride, lanes) - left_value
            probability = load(probabilities, point * lanes, lanes)
            integrand = probability * difference * factors[2 * point + 1]
            integral += integrand
            if has_interactions:
                store(integrands, point * lanes, integrand * deviation)
            right_probability = deviation * factors[2 * point] + fraction
            store(expectation, point * lanes, left_value + difference * right_probability)
        offset = node.player * lanes
        store(player_values, offset, load(player_values, offset, lanes) + integral * deviation)
        if has_interactions:
            add_pair_values(
                integrands,
                point_count,
                level + 1,
                level_players,
                path_masks,
                slopes,
                model.pair_indices[node.player * model.player_count :],
                player_values,
                lanes,
            )
            level_players[node.previous_level] = node.player


def _create_kernel(lanes: int) -> NativeFunction:
    """Return the parallel task that explains one vector of `lanes` rows."""

    def explain_vector(job: ShapJob, vector_index: int, thread_index: int) -> None:
        model = job.model
        first_row = vector_index * lanes
        inputs = job.inputs[first_row * model.feature_count :]
        output_stride = model.accumulator_count * lanes
        player_values = job.player_values[thread_index * model.output_count * output_stride :]
        for index in range(model.output_count * output_stride):
            player_values[index] = 0
        for index in range(len(model.traversals)):
            traversal = model.traversals[index]
            output_values = player_values[traversal.output * output_stride :]
            _traverse_tree(job, traversal, inputs, output_values, thread_index, lanes)
        for lane in range(min(lanes, job.row_count - first_row)):
            for output in range(model.output_count):
                result_index = (first_row + lane) * model.output_count + output
                result = job.results[result_index * model.column_count :]
                lane_values = player_values[output * output_stride + lane :]
                for index in range(len(model.attributions)):
                    attribution = model.attributions[index]
                    player_value = lane_values[attribution.player * lanes]
                    result[attribution.column] += attribution.fraction * player_value

    return NativeFunction(explain_vector, variant=f"_{lanes}")


SHAP_KERNELS = {lanes: _create_kernel(lanes) for lanes in (SMALL_BATCH_LANES, BATCH_LANES)}
