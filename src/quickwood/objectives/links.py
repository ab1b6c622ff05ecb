"""Functions from margins to predictions (inverse link functions).

Margins have shape (row_count,) for one output, and otherwise (row_count, output_count).
"""

from collections.abc import Callable

import numpy as np

from quickwood.core.execution import ExecutionContext
from quickwood.jit.compiler import kernel

_MAX_EXPONENT = 700.0  # exp(700) is finite in float64
_MARGINS_PER_BLOCK = 1 << 16  # their link takes about 0.5 ms, which amortizes starting a thread
_MIN_PARALLEL_MARGINS = 4 * _MARGINS_PER_BLOCK


def logistic(margins: np.ndarray) -> np.ndarray:
    """Return `1 / (1 + exp(-margins))`, without overflow."""
    return 1 / (1 + np.exp(np.minimum(-margins, _MAX_EXPONENT)))


def softmax(margins: np.ndarray) -> np.ndarray:
    """Return the softmax of each row."""
    # NumPy's `exp` is fast, but its reductions over short rows are slow, so those are compiled.
    probabilities = np.array(margins, np.float64, order="C")
    _subtract_row_maxima(probabilities)
    np.exp(probabilities, out=probabilities)
    _normalize_rows(probabilities)
    return probabilities


@kernel
def _subtract_row_maxima(values: np.ndarray) -> None:
    for row in range(len(values)):
        row_max = values[row, 0]
        for column in range(values.shape[1]):
            row_max = max(row_max, values[row, column])
        for column in range(values.shape[1]):
            values[row, column] -= row_max


@kernel
def _normalize_rows(values: np.ndarray) -> None:
    for row in range(len(values)):
        row_sum = 0.0
        for column in range(values.shape[1]):
            row_sum += values[row, column]
        for column in range(values.shape[1]):
            values[row, column] /= row_sum


def _to_proportions(margins: np.ndarray) -> np.ndarray:
    """Clip a forest's mean class frequencies to [0, 1], and normalize each row."""
    frequencies = np.clip(margins, 0, 1)
    if frequencies.ndim == 1:
        return frequencies
    # A row that reached only empty leaves gets the uniform distribution.
    frequencies += ~frequencies.any(axis=1, keepdims=True)
    return frequencies / frequencies.sum(axis=1, keepdims=True)


# The keys are stored in model files.
LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda margins: margins,
    "logistic": logistic,
    "softmax": softmax,
    "exp": lambda margins: np.exp(np.minimum(margins, _MAX_EXPONENT)),
    "sorted": lambda margins: np.sort(margins, axis=1),  # prevents quantile crossing
    "proportions": _to_proportions,
    "clipped": lambda margins: np.clip(margins, 0, 1),  # a forest's frequencies of several labels
}


def apply_link_in_blocks(
    link: Callable[[np.ndarray], np.ndarray], margins: np.ndarray, context: ExecutionContext
) -> np.ndarray:
    """Return `link(margins)`, computed in parallel on blocks of rows if there are many."""
    if margins.size < _MIN_PARALLEL_MARGINS:
        return link(margins)
    predictions = np.empty((len(margins), *link(margins[:1]).shape[1:]))
    block_rows = max(1, _MARGINS_PER_BLOCK // margins[0].size)

    def write_block(start: int) -> None:
        predictions[start : start + block_rows] = link(margins[start : start + block_rows])

    context.map_threads(write_block, range(0, len(margins), block_rows))
    return predictions


def compute_binary_probabilities(link: str, margins: np.ndarray) -> np.ndarray:
    """Return the probabilities of classes 0 and 1, with shape (row_count, 2)."""
    if link != "logistic":
        positive_probabilities = LINKS[link](margins)
        return np.column_stack([1 - positive_probabilities, positive_probabilities])
    probabilities = np.empty((len(margins), 2))
    # For one row, the equivalent NumPy calls have a higher latency than tree traversal.
    _write_logistic_pairs(margins, probabilities)
    return probabilities


@kernel
def _write_logistic_pairs(margins: np.ndarray, probabilities: np.ndarray) -> None:
    for row in range(len(margins)):
        negative_odds = np.exp(min(-margins[row], _MAX_EXPONENT))
        probabilities[row, 0] = negative_odds / (1 + negative_odds)
        probabilities[row, 1] = 1 / (1 + negative_odds)
