"""Pipelined transfer of a feature matrix to the device, in chunks of rows.

Host threads gather chunks into page-locked buffers while earlier chunks are copied and processed,
so the device never holds more than one chunk of raw values.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Literal

import numpy as np

from quickwood.backends.cuda.device import Device
from quickwood.backends.cuda.language import DeviceArray
from quickwood.core.matrix import (
    FeatureMatrix,
    get_shape,
    is_device_array,
    is_sparse,
    to_float_array,
)

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 1 << 21, 1 << 24
_TARGET_CHUNK_COUNT = 32
_MAX_HOST_THREADS = 12  # these saturate a PCIe 5 link


def iterate_chunks(
    device: Device, matrix: FeatureMatrix, features: np.ndarray, thread_count: int
) -> Iterator[tuple[int, DeviceArray]]:
    """Yield the first row index of each chunk, and its ascending columns `features` as floats.

    A chunk is valid for the work that is enqueued before the next one is requested.
    """
    row_count = get_shape(matrix)[0]
    if not row_count:
        return
    if is_device_array(matrix):
        yield from _iterate_device_chunks(device.xp.asarray(matrix), features)
        return
    reader = _HostReader(matrix, features)
    row_bytes = max(len(features), 1) * reader.dtype.itemsize
    chunk_bytes = 1 << (row_count * row_bytes // _TARGET_CHUNK_COUNT).bit_length()
    chunk_bytes = min(max(chunk_bytes, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    chunk_row_count = min(max(chunk_bytes // row_bytes, 1), row_count)
    staging = device.xp.empty(chunk_row_count * row_bytes, np.uint8)

    def fill_buffer(
        first_row: int, buffer: np.ndarray, wait_for_copy: Callable[[], None]
    ) -> tuple[int, np.ndarray]:
        wait_for_copy()
        chunk = reader.view_rows(buffer, min(chunk_row_count, row_count - first_row))
        reader.read_rows(first_row, chunk)
        return first_row, buffer

    first_rows = iter(range(0, row_count, chunk_row_count))
    thread_count = min(thread_count, _MAX_HOST_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        futures = deque(
            executor.submit(fill_buffer, row, device.allocate_pinned(len(staging)), lambda: None)
            for row in islice(first_rows, thread_count + 1)
        )
        copied_buffers = []  # they must stay allocated until their copies finish
        while futures:
            first_row, buffer = futures.popleft().result()
            wait_for_copy = device.copy_pinned(staging, buffer)
            if (next_row := next(first_rows, None)) is None:
                copied_buffers.append(buffer)
            else:
                futures.append(executor.submit(fill_buffer, next_row, buffer, wait_for_copy))
            try:
                yield (
                    first_row,
                    reader.view_rows(staging, min(chunk_row_count, row_count - first_row)),
                )
            except GeneratorExit:
                wait_for_copy()
                raise
        wait_for_copy()


def _iterate_device_chunks(
    matrix: DeviceArray, features: np.ndarray
) -> Iterator[tuple[int, DeviceArray]]:
    """Yield the first row index and the float columns `features` of each chunk of `matrix`."""
    has_all_features = len(features) == matrix.shape[1]
    if has_all_features and matrix.dtype in (np.float32, np.float64):
        yield 0, matrix
        return
    chunk_row_count = _MAX_CHUNK_BYTES // (matrix.shape[1] * matrix.itemsize + 1) + 1
    for first_row in range(0, len(matrix), chunk_row_count):
        chunk = matrix[first_row : first_row + chunk_row_count]
        yield first_row, to_float_array(chunk if has_all_features else chunk[:, features])


class _HostReader:
    """Copies rows of the columns `features` of any host matrix, in its own memory order."""

    def __init__(self, matrix: FeatureMatrix, features: np.ndarray) -> None:
        self._column_count = len(features)
        self._features = features if len(features) < get_shape(matrix)[1] else slice(None)
        self._order: Literal["C", "F"] = "C"
        self._matrix: FeatureMatrix = matrix
        if isinstance(matrix, list):
            self._matrix = [matrix[feature] for feature in features.tolist()]
            self._order = "F"
            dtypes = {column.dtype for column in self._matrix}
        else:
            dtypes = {matrix.dtype}
            if is_sparse(matrix):
                self._matrix = matrix.tocsr()[:, self._features]
            elif abs(matrix.strides[0]) < abs(matrix.strides[1]):
                self._order = "F"
        float_dtypes = [to_float_array(np.empty(0, dtype)).dtype for dtype in dtypes]
        self.dtype = np.result_type(np.float32, *float_dtypes)

    def view_rows(self, buffer: DeviceArray, row_count: int) -> DeviceArray:
        """Return the start of the bytes `buffer` as a matrix of `row_count` rows."""
        values = buffer.view(self.dtype)[: row_count * self._column_count]
        if self._order == "F":
            return values.reshape(self._column_count, row_count).T
        return values.reshape(row_count, self._column_count)

    def read_rows(self, first_row: int, chunk: np.ndarray) -> None:
        """Fill `chunk` with the rows from `first_row`."""
        matrix, rows = self._matrix, slice(first_row, first_row + len(chunk))
        if isinstance(matrix, list):
            for index, column in enumerate(matrix):
                chunk[:, index] = column[rows]
        elif is_sparse(matrix):
            matrix[rows].astype(self.dtype).toarray(out=chunk)
        else:
            chunk[:] = matrix[rows, self._features]
