"""Batch prediction: each thread traverses all trees for one row, on raw feature values."""

import math
from typing import NamedTuple

import numpy as np

from quickwood.backends.cuda.device import Device, DeviceFactory, get_grid_size
from quickwood.backends.cuda.language import DeviceArray, Kernel, get_thread_count, get_thread_index
from quickwood.backends.cuda.transfer import iterate_chunks
from quickwood.core.execution import ExecutionContext
from quickwood.core.limits import MAX_CATEGORIES
from quickwood.core.matrix import FeatureMatrix, get_shape, is_sparse
from quickwood.tree.ensemble import TreeEnsemble

_MAX_RESULT_VALUES = 1 << 25  # per launch, which bounds the device memory of the results


class EnsembleArrays(NamedTuple):
    """The arrays of a `TreeEnsemble`, with child links."""

    split_offsets: DeviceArray
    first_output: DeviceArray
    columns: DeviceArray  # of the transferred matrix
    thresholds: DeviceArray
    missing_right: DeviceArray
    set_indices: DeviceArray
    category_sets: DeviceArray
    children: DeviceArray  # shape (split_count, 2): a split within the tree, or ~leaf
    values: DeviceArray
    base_score: DeviceArray


def _get_category_bin(code: float) -> int:
    """Return the bin of a category code, as `create_category_thresholds` defines it."""
    if math.isnan(code):
        return 0
    return int(min(max(code + 0.5, 0.0), float(MAX_CATEGORIES))) + 1


def _find_leaf(ensemble: EnsembleArrays, tree: int, matrix: DeviceArray, row: int) -> int:
    first_split = int(ensemble.split_offsets[tree])
    node = 0 if ensemble.split_offsets[tree + 1] > first_split else -1
    while node >= 0:
        split = first_split + node
        value = np.float64(matrix[row, ensemble.columns[split]])
        threshold = ensemble.thresholds[split]
        branch = 1 if value >= threshold else 0
        if math.isnan(threshold):
            bin_index = _get_category_bin(value)
            byte = int(ensemble.category_sets[ensemble.set_indices[split], bin_index >> 3])
            branch = (byte >> (bin_index & 7)) & 1
        elif math.isnan(value):
            branch = int(ensemble.missing_right[split])
        node = int(ensemble.children[split, branch])
    return -1 - node


@Kernel
def predict_margins(ensemble: EnsembleArrays, matrix: DeviceArray, margins: DeviceArray) -> None:
    """Write the base score plus the sum of the trees."""
    for row in range(get_thread_index(), matrix.shape[0], get_thread_count()):
        for output in range(len(ensemble.base_score)):
            margins[row, output] = ensemble.base_score[output]
        for tree in range(len(ensemble.first_output)):
            leaf = ensemble.split_offsets[tree] + tree + _find_leaf(ensemble, tree, matrix, row)
            for output in range(ensemble.values.shape[1]):
                margins[row, ensemble.first_output[tree] + output] += ensemble.values[leaf, output]


@Kernel
def predict_leaves(ensemble: EnsembleArrays, matrix: DeviceArray, leaves: DeviceArray) -> None:
    """Write the leaf of each row in each tree."""
    for row in range(get_thread_index(), matrix.shape[0], get_thread_count()):
        for tree in range(len(ensemble.first_output)):
            leaves[row, tree] = _find_leaf(ensemble, tree, matrix, row)


class CudaPredictor:
    """The CUDA `Predictor`. Each call has its own stream and its own copy of the trees."""

    def __init__(
        self, open_device: DeviceFactory, ensemble: TreeEnsemble, base_score: np.ndarray
    ) -> None:
        self._open_device = open_device
        nodes = ensemble.compute_topology().nodes
        self._used_features, self._used_columns = np.unique(ensemble.feature, return_inverse=True)
        self._arrays = EnsembleArrays(
            split_offsets=ensemble.split_offsets,
            first_output=ensemble.first_output,
            columns=ensemble.feature,
            thresholds=ensemble.threshold,
            missing_right=ensemble.missing_right.astype(np.uint8),
            set_indices=ensemble.compute_category_set_indices(),
            category_sets=ensemble.category_sets,
            children=np.column_stack([nodes["left"], nodes["right"]]),
            values=ensemble.values,
            base_score=base_score,
        )

    def predict_margins(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return the base score plus the sum of the trees, shape (row_count, output_count)."""
        margins = np.empty((get_shape(matrix)[0], len(self._arrays.base_score)))
        with self._open_device() as device:
            self._fill_results(device, predict_margins, matrix, context, margins)
        return margins

    def predict_leaves(self, matrix: FeatureMatrix, context: ExecutionContext) -> np.ndarray:
        """Return each row's leaf index in each tree, shape (row_count, tree_count)."""
        leaves = np.empty((get_shape(matrix)[0], len(self._arrays.first_output)), np.int32)
        with self._open_device() as device:
            self._fill_results(device, predict_leaves, matrix, context, leaves)
        return leaves

    def _fill_results(
        self,
        device: Device,
        kernel: Kernel,
        matrix: FeatureMatrix,
        context: ExecutionContext,
        results: np.ndarray,
    ) -> None:
        features: np.ndarray = np.arange(get_shape(matrix)[1])
        arrays = self._arrays
        if isinstance(matrix, list) or is_sparse(matrix):  # these can skip columns cheaply
            features = self._used_features
            arrays = arrays._replace(columns=self._used_columns.astype(np.int32))
        arrays = EnsembleArrays(*map(device.xp.asarray, arrays))
        max_row_count = _MAX_RESULT_VALUES // max(results.shape[1], 1) + 1
        for first_row, chunk in iterate_chunks(device, matrix, features, context.thread_count):
            for start in range(0, len(chunk), max_row_count):
                rows = chunk[start : start + max_row_count]
                output = device.xp.empty((len(rows), results.shape[1]), results.dtype)
                grid = get_grid_size(device, len(rows))
                device.bind_kernel(kernel, arrays, rows, output, grid=grid)()
                results[first_row + start :][: len(rows)] = device.to_host(output)
