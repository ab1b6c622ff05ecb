"""Ranker features from a kernel density estimate of the user's items in the latent factor space.

A user with several interests has a mean embedding that is near none of them. The density is high
near each.
"""

import numpy as np

from quickwood.jit.compiler import kernel
from quickwood.jit.cross_lane import reduce_add, reduce_max
from quickwood.jit.intrinsics import to_span
from quickwood.jit.vector_math import exp
from quickwood.jit.vectors import broadcast, load
from quickwood.recommender.factors import FULL_RANK, ItemFactors
from quickwood.recommender.feature_specs import FeatureSet
from quickwood.retrieval.csr import CsrMatrix

MAX_HISTORY_ITEMS = 256
CONCENTRATION = 4  # the wide kernel is exp(this * (cosine - 1)), and the narrow one is its cube
_TILE_SIZE = 64  # history items whose cosines with a candidate are one SIMD vector
_MAX_COSINE, _COSINE_SUM, _WIDE_SUM, _NARROW_SUM, _WEIGHT_SUM = range(5)


@kernel
def _fill_densities(
    item_weights: CsrMatrix,
    candidates: CsrMatrix,
    vectors: np.ndarray,
    tile: np.ndarray,
    weights: np.ndarray,
    output: np.ndarray,
) -> None:
    """Accumulate into the zeroed `output`. The last row of `vectors` is for later items.

    `tile` and `weights` are buffers for the vectors and weights of _TILE_SIZE history items.
    """
    last_item, zeros = len(vectors) - 1, broadcast(0, np.float32, _TILE_SIZE)
    for row in range(len(candidates.offsets) - 1):
        start = item_weights.offsets[row]
        stop = min(item_weights.offsets[row + 1], start + MAX_HISTORY_ITEMS)
        for first in range(start, stop, _TILE_SIZE):
            weights[:] = 0
            for lane in range(min(_TILE_SIZE, stop - first)):
                item = min(item_weights.columns[first + lane], last_item)
                weights[lane] = item_weights.values[first + lane]
                for factor in range(FULL_RANK):
                    tile[factor, lane] = vectors[item, factor]
            for entry in range(candidates.offsets[row], candidates.offsets[row + 1]):
                item, cosines = min(candidates.columns[entry], last_item), zeros
                for factor in range(FULL_RANK):
                    values = load(to_span(tile), factor * _TILE_SIZE, _TILE_SIZE)
                    cosines = cosines + values * vectors[item, factor]
                lane_weights = load(to_span(weights), 0, _TILE_SIZE)
                max_cosine = reduce_max(cosines * lane_weights)
                densities = exp((cosines - 1) * CONCENTRATION)
                weighted_densities = densities * lane_weights
                output[_MAX_COSINE, entry] = max(output[_MAX_COSINE, entry], max_cosine)
                output[_COSINE_SUM, entry] += reduce_add(cosines * lane_weights)
                output[_WIDE_SUM, entry] += reduce_add(weighted_densities)
                output[_NARROW_SUM, entry] += reduce_add(weighted_densities * densities * densities)
                output[_WEIGHT_SUM, entry] += reduce_add(lane_weights)


def add_density_features(
    features: FeatureSet, factors: ItemFactors, item_weights: CsrMatrix, candidates: CsrMatrix
) -> None:
    """Add the maximum and mean of the weighted cosines, and two kernels' sums and means."""
    output = np.zeros((5, len(candidates.columns)), np.float32)
    tile, weights = np.zeros((FULL_RANK, _TILE_SIZE), np.float32), np.zeros(_TILE_SIZE, np.float32)
    _fill_densities(item_weights, candidates, factors.unit_vectors, tile, weights, output)
    features.add_column("factor_max_cosine", output[_MAX_COSINE])
    features.add_column("factor_mean_cosine", output[_COSINE_SUM] / output[_WEIGHT_SUM])
    for name, row in (("wide", _WIDE_SUM), ("narrow", _NARROW_SUM)):
        features.add_column("factor_kernel_sum", output[row], name)
        features.add_column("factor_kernel_mean", output[row] / output[_WEIGHT_SUM], name)
