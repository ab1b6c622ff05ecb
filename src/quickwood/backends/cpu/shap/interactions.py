"""The pairs of players whose SHAP interaction values the kernel computes, and their attribution.

The Shapley interaction index of two players is the integral of the mixed second derivative of the
tree's expected value, where a Shapley value is that of the first derivative. So a split's integrand
(see `kernel.py`) is multiplied by the logarithmic derivative of P(reach the split) with respect to
each other player on the path. If the player's branch fractions have the product z, that is

    (1 - z) / (t + z * (1 - t))    if the row follows the path at all splits of the player,
    -1 / (1 - t)                   otherwise.

The kernel accumulates each pair as one more player.
"""

from collections.abc import Sequence

import numpy as np

from quickwood.core.ragged import compute_offsets, compute_row_indices
from quickwood.jit.compiler import inline_function, literally
from quickwood.jit.spans import Float64Span, Int32Span, Int64Span
from quickwood.jit.structs import create_record_dtype
from quickwood.jit.vectors import broadcast, load, store
from quickwood.tree.topology import NO_PARENT

NO_PLAYER = -1
# A result column receives `fraction` of a player's value.
ATTRIBUTION_DTYPE = create_record_dtype(player="i4", column="i8", fraction="f8")


def find_player_pairs(nodes: np.ndarray, player_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of players that share a path, and a symmetric table of their indices.

    The pairs have shape (2, pair_count). Their indices start at `player_count`.
    """
    roots = np.flatnonzero(nodes["parent"] == NO_PARENT)
    first_splits = np.repeat(roots, np.diff(roots, append=len(nodes)))
    parents = np.where(nodes["parent"] == NO_PARENT, NO_PARENT, first_splits + nodes["parent"])
    all_players = players = np.ascontiguousarray(nodes["player"])
    shares_path = np.zeros((player_count, player_count), bool)
    ancestors = parents
    while len(ancestors):
        has_ancestor = ancestors != NO_PARENT
        players, ancestors = players[has_ancestor], ancestors[has_ancestor]
        shares_path[players, all_players[ancestors]] = True
        ancestors = parents[ancestors]
    pairs = np.array(np.nonzero(np.triu(shares_path | shares_path.T, 1)))
    pair_indices = np.zeros((player_count, player_count), np.int32)
    first, second = pairs
    pair_indices[first, second] = pair_indices[second, first] = player_count + np.arange(len(first))
    return pairs, pair_indices


def attribute_interactions(
    player_columns: Sequence[Sequence[int]], pairs: np.ndarray, column_count: int
) -> np.ndarray:
    """Return the attributions of the players and `pairs` to a flat matrix of pairs of columns.

    As in the shap package, each side of the diagonal gets half of a pair's index, and the diagonal
    gets the rest of a player's Shapley value. The value of two players is divided equally among all
    combinations of their columns.
    """
    players = np.arange(len(player_columns))
    first, second = pairs
    pair_indices = len(players) + np.arange(len(first))
    # Each block is the columns of one player by those of another.
    sources = np.concatenate([players, np.repeat(pair_indices, 4)])
    fractions = np.concatenate([np.ones(len(players)), np.tile([0.5, 0.5, -0.5, -0.5], len(first))])
    row_players = np.concatenate([players, np.c_[first, second, first, second].ravel()])
    column_players = np.concatenate([players, np.c_[second, first, first, second].ravel()])

    sizes = np.array([len(columns) for columns in player_columns], np.int64)
    offsets = compute_offsets(sizes)
    columns = np.array([column for item in player_columns for column in item], np.int64)
    block_sizes = sizes[row_players] * sizes[column_players]
    block_offsets = compute_offsets(block_sizes)
    blocks = compute_row_indices(block_offsets)
    row_players, column_players = row_players[blocks], column_players[blocks]
    block_rows, block_columns = np.divmod(
        np.arange(len(blocks)) - block_offsets[blocks], sizes[column_players]
    )
    attributions = np.zeros(len(blocks), ATTRIBUTION_DTYPE)
    attributions["player"] = sources[blocks]
    attributions["column"] = (
        columns[offsets[row_players] + block_rows] * column_count
        + columns[offsets[column_players] + block_columns]
    )
    attributions["fraction"] = fractions[blocks] / block_sizes[blocks]
    return attributions


@inline_function
def compute_slopes(
    points: Float64Span, point_count: int, zero_fraction: float, slopes: Float64Span
) -> None:
    """Write the difference of the two logarithmic derivatives for each quadrature point."""
    for point in range(point_count):
        complement = 1 - points[point]
        slopes[point] = 1 / ((points[point] + zero_fraction * complement) * complement)


@inline_function
def add_pair_values(
    integrands: Float64Span,
    point_count: int,
    level: int,
    level_players: Int64Span,
    path_masks: Float64Span,
    slopes: Float64Span,
    pair_indices: Int32Span,
    player_values: Float64Span,
    lanes: int,
) -> None:
    """Add the interactions of the split at `level` with the other players on its path.

    `pair_indices` is the row of the split's player. `slopes` has `point_count` values per level,
    and those of level 0 are 1 / (1 - t).
    """
    literally(lanes)
    off_path_value = broadcast(0, np.float64, lanes)
    for point in range(point_count):
        off_path_value -= load(integrands, point * lanes, lanes) * slopes[point]
    for ancestor in range(1, level):
        player = level_players[ancestor]
        if player == NO_PLAYER:
            continue
        difference = broadcast(0, np.float64, lanes)
        for point in range(point_count):
            slope = slopes[ancestor * point_count + point]
            difference += load(integrands, point * lanes, lanes) * slope
        offset = pair_indices[player] * lanes
        total = load(player_values, offset, lanes) + off_path_value
        store(player_values, offset, total + difference * load(path_masks, ancestor * lanes, lanes))
