"""Content-based similarity between items, from a categorical column such as a genre or a brand.

A *tag* is one value of a categorical or multi-categorical column of the items table.
"""

import numpy as np
from numpy.typing import NDArray

from quickwood.data import MultiCategoricalColumn
from quickwood.jit.compiler import kernel
from quickwood.retrieval.csr import CsrMatrix

_MIN_WEIGHT_SUM = 1e-9  # avoids division by zero for an empty history


@kernel
def _fill_affinities(
    item_weights: CsrMatrix,
    candidates: CsrMatrix,
    item_tags: CsrMatrix,
    tag_weights: np.ndarray,
    output: np.ndarray,
) -> None:
    """Compute `TagSimilarity.compute_affinities`. `tag_weights` is a zeroed buffer."""
    offsets, tags, values = item_tags
    for row in range(len(item_weights.offsets) - 1):
        weight_sum = _MIN_WEIGHT_SUM
        for entry in range(item_weights.offsets[row], item_weights.offsets[row + 1]):
            item = item_weights.columns[entry]
            weight_sum += item_weights.values[entry]
            for index in range(offsets[item], offsets[item + 1]):
                tag_weights[tags[index]] += item_weights.values[entry] * values[index]
        for entry in range(candidates.offsets[row], candidates.offsets[row + 1]):
            item = candidates.columns[entry]
            dot_product = 0.0
            for index in range(offsets[item], offsets[item + 1]):
                dot_product += tag_weights[tags[index]] * values[index]
            has_tags = offsets[item + 1] > offsets[item]
            output[entry] = dot_product / weight_sum if has_tags else np.nan
        for entry in range(item_weights.offsets[row], item_weights.offsets[row + 1]):
            item = item_weights.columns[entry]
            for index in range(offsets[item], offsets[item + 1]):
                tag_weights[tags[index]] = 0


class TagSimilarity:
    """The cosine similarity of the tag sets of a log's items, in one column.

    `event_counts` has one value per item. `event_fractions[i]` is the similarity-weighted fraction
    of all events that resemble item `i`.
    """

    def __init__(self, column: MultiCategoricalColumn, event_counts: np.ndarray) -> None:
        tag_counts = np.diff(column.offsets)
        unit_norm_values = np.repeat(tag_counts, tag_counts).astype(np.float32) ** -0.5
        item_tags = CsrMatrix(column.offsets, column.codes.view(np.uint32), unit_norm_values)
        self._item_tags = item_tags.pad_rows(len(event_counts))
        self._vocabulary_size = column.vocabulary_size
        self.event_fractions = self.sum_similar_items(event_counts) / max(
            int(event_counts.sum()), 1
        )

    def sum_similar_items(self, item_values: np.ndarray) -> NDArray[np.float32]:
        """Return, for each item, the sum of `item_values` weighted by similarity to that item."""
        item_tags = self._item_tags
        weights = item_tags.repeat_per_entry(item_values) * item_tags.values
        tag_sums = np.bincount(item_tags.columns, weights, self._vocabulary_size)
        return item_tags.sum_rows(tag_sums[item_tags.columns] * item_tags.values).astype(np.float32)

    def compute_affinities(
        self, item_weights: CsrMatrix, candidates: CsrMatrix
    ) -> NDArray[np.float32]:
        """Return each candidate's weighted mean similarity to its row of `item_weights`.

        The result is NaN for a candidate without tags.
        """
        output = np.empty(len(candidates.columns), np.float32)
        tag_weights = np.zeros(self._vocabulary_size, np.float32)
        _fill_affinities(item_weights, candidates, self._item_tags, tag_weights, output)
        return output
