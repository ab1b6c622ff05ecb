"""Content-based retrieval: items whose titles, attributes or embeddings resemble a user's items.

An item is a sparse vector of unit length over *tokens*, such as title words and categories.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np
from numpy.typing import NDArray

from quickwood.core.ragged import compute_offsets
from quickwood.retrieval.base import (
    COLD_ITEM_RETRIEVER,
    CONTENT_RETRIEVER,
    RetrievalRequest,
    Retriever,
)
from quickwood.retrieval.csr import CsrMatrix, allocate_matrix, trim_matrix
from quickwood.retrieval.csr_operations import multiply_matrices, select_top_k
from quickwood.retrieval.user_profiles import UserProfiles
from quickwood.serialization import register_record, require_indices, require_valid

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A query reads the first postings of its top-weighted tokens, which bounds its cost.
MAX_QUERY_ITEMS = 24
MAX_COLD_QUERY_ITEMS = 100
MAX_QUERY_TOKENS = 32
MAX_POSTINGS_PER_TOKEN = 200
NEW_ITEM_FACTOR = 2  # of the postings of an item that was added after training
COLD_RARITY_EXPONENT = 0.25  # a cold query divides a token by its item count to this power
COLD_DEPTH_DIVISOR = 2  # the cold-item retriever contributes half as many candidates as the others


@register_record("item_content")
@dataclass(frozen=True, eq=False)
class ContentModel:
    """The content vector of each item, in CSR form. An item added later has an empty vector.

    Tokens below `word_count` are words. Those from `discrete_token_count` on are the dimensions of
    embeddings, whose values may be negative.
    """

    offsets: NDArray[np.int64]
    tokens: NDArray[np.uint32]
    values: NDArray[np.float16]
    word_count: int
    discrete_token_count: int
    token_count: int
    has_word_features: bool  # whether `word_count` was positive in training
    # The items that had no event in training, and that `ColdItemRetriever` searches.
    cold_items: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    # The expected relative popularity of each of `cold_items`, which multiplies its postings.
    cold_weights: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    new_item_count: int = 0  # the last item codes, which were added after training
    retrieves_warm_items: bool = True  # whether `ContentRetriever` is used
    retrieves_cold_items: bool = True  # false if the cold items of training hardly reach a list

    def validate_fields(self) -> None:
        """Validate a loaded record, whose arrays kernels index without bounds checks."""
        require_valid(
            len(self.offsets) > 1
            and self.offsets[0] == 0
            and self.offsets[-1] == len(self.tokens) == len(self.values)
            and (np.diff(self.offsets) >= 0).all(),
            "ContentModel.offsets must ascend from 0 to the number of tokens and values",
        )
        require_valid(
            0 <= self.word_count <= self.discrete_token_count <= self.token_count
            and self.token_count <= len(self.tokens),
            f"ContentModel.token_count is out of range: {self.token_count}",
        )
        require_indices(self.tokens, self.token_count, "ContentModel.tokens")
        require_indices(self.cold_items, self.item_count, "ContentModel.cold_items")
        require_valid(
            len(self.cold_weights) == len(self.cold_items),
            "ContentModel.cold_weights must have one value per cold item",
        )

    @property
    def item_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def new_item_start(self) -> int:
        return self.item_count - self.new_item_count

    @cached_property
    def vectors(self) -> CsrMatrix:
        """The (item, token) matrix. Its extra last row is empty, for items added later."""
        matrix = CsrMatrix(self.offsets, self.tokens, self.values.astype(np.float32))
        return matrix.pad_rows(self.item_count + 1)

    @cached_property
    def discrete_vectors(self) -> CsrMatrix:
        """The (item, token) matrix without the dimensions of embeddings."""
        matrix = self.vectors._replace(offsets=self.offsets)
        if self.discrete_token_count == self.token_count:
            return matrix
        return matrix.filter_entries(self.tokens < self.discrete_token_count)

    @cached_property
    def token_item_counts(self) -> NDArray[np.intp]:
        return np.bincount(self.tokens, minlength=self.token_count)

    @cached_property
    def sparse_vectors(self) -> "csr_array":
        """The (item, token) matrix in SciPy's form, for a product with all items."""
        from scipy.sparse import csr_array

        arrays = self.vectors.values, self.tokens, self.offsets
        return csr_array(arrays, (self.item_count, self.token_count))

    def get_vectors(self, items: np.ndarray) -> CsrMatrix:
        """Return the vectors of the item codes `items`."""
        return self.vectors.take_rows(np.minimum(items, self.item_count).astype(np.int64))

    def clip_items(self, matrix: CsrMatrix) -> CsrMatrix:
        """Return `matrix` with each column replaced by its item's row in `vectors`."""
        return matrix.replace_columns(np.minimum(matrix.columns, np.uint32(self.item_count)))

    def build_postings(self, items: np.ndarray, factors: np.ndarray) -> CsrMatrix:
        """Return the (token, item) inverted index of `items`, by descending value, newest first.

        Each item's values are multiplied by its element of `factors`.
        """
        items = items[::-1]
        vectors = self.discrete_vectors.take_rows(items.astype(np.int64))
        vectors = vectors.scale_values(vectors.repeat_per_entry(factors[::-1]))
        # The bits of a positive float16 ascend with its value.
        inverse_values = ~vectors.values.astype(np.float16).view(np.uint16)
        order = np.argsort((vectors.columns.astype(np.int64) << 16) | inverse_values, kind="stable")
        return CsrMatrix(
            compute_offsets(np.bincount(vectors.columns, minlength=self.token_count)),
            vectors.repeat_per_entry(items.astype(np.uint32))[order],
            vectors.values[order],
        )

    @cached_property
    def postings(self) -> CsrMatrix:
        return self.build_postings(np.arange(self.item_count), np.ones(self.item_count))

    @cached_property
    def cold_postings(self) -> CsrMatrix:
        # The other cold items may be discontinued, and must not displace the new ones.
        is_new = self.cold_items >= self.new_item_start
        factors = np.where(
            is_new, NEW_ITEM_FACTOR * self.cold_weights.clip(min=1), self.cold_weights
        )
        return self.build_postings(self.cold_items, factors)

    @cached_property
    def is_cold(self) -> NDArray[np.bool_]:
        """The mask of `cold_items` over the rows of `vectors`."""
        mask = np.zeros(self.item_count + 1, bool)
        mask[self.cold_items] = True
        return mask

    def needs_cold_items(self, is_excluded: np.ndarray) -> bool:
        """Return whether cold items can reach a list, as they can if most items are excluded."""
        return len(self.cold_items) > 0 and bool(
            self.retrieves_cold_items
            or self.new_item_count
            or 2 * np.count_nonzero(is_excluded) > len(is_excluded)
        )

    def with_cold_items(self, is_cold: np.ndarray) -> "ContentModel":
        """Return the model whose cold items are those in mask `is_cold` that have content."""
        items = np.flatnonzero(is_cold & (np.diff(self.offsets) > 0))
        weights = np.ones(len(items), np.float32)
        return replace(self, cold_items=items.astype(np.uint32), cold_weights=weights)

    def with_cold_weights(self, weights: NDArray[np.float32]) -> "ContentModel":
        return replace(self, cold_weights=weights)

    @cached_property
    def _is_dimension(self) -> NDArray[np.bool_]:
        return np.arange(self.token_count) >= self.discrete_token_count

    def _sum_vectors(self, item_weights: CsrMatrix, max_item_count: int) -> CsrMatrix:
        if len(item_weights.columns) > max_item_count:
            rows = np.arange(item_weights.row_count)
            item_weights = item_weights.take_rows(rows, max_item_count)
        return multiply_matrices(self.clip_items(item_weights), self.vectors, self.token_count)

    def _search_postings(self, token_weights: CsrMatrix, postings: CsrMatrix) -> CsrMatrix:
        queries = select_top_k(token_weights, MAX_QUERY_TOKENS, self._is_dimension)
        return multiply_matrices(queries, postings, self.item_count, MAX_POSTINGS_PER_TOKEN)

    def search_items(self, profiles: UserProfiles) -> CsrMatrix:
        """Return the approximate dot products of the items with each user's latest items."""
        sums = self._sum_vectors(profiles.latest, MAX_QUERY_ITEMS)
        return self._search_postings(sums, self.postings)

    def search_cold_items(self, profiles: UserProfiles) -> CsrMatrix:
        """Score the cold items by `cold_weights` and the rare tokens of a user's recent items."""
        sums = self._sum_vectors(profiles.recent, MAX_COLD_QUERY_ITEMS)
        sums = sums.scale_values(self.token_item_counts[sums.columns] ** -COLD_RARITY_EXPONENT)
        return self._search_postings(sums, self.cold_postings)


class ContentRetriever(Retriever):
    """Scores the whole catalog by its similarity to each user's latest items."""

    name = CONTENT_RETRIEVER

    def __init__(self, model: ContentModel) -> None:
        self._model = model

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        return self._model.search_items(request.profiles)


class ColdItemRetriever(Retriever):
    """Scores only the cold items, which no collaborative retriever can return."""

    name = COLD_ITEM_RETRIEVER
    fusion_weight = 0  # the ranker is trained without this retriever

    def __init__(self, model: ContentModel) -> None:
        self._model = model

    @override
    def score_items(self, request: RetrievalRequest) -> CsrMatrix:
        model = self._model
        if not model.needs_cold_items(request.is_excluded):
            return trim_matrix(allocate_matrix(len(request.event_cutoffs), 0))
        scores = model.search_cold_items(request.profiles)
        return select_top_k(scores, request.depth // COLD_DEPTH_DIVISOR, request.is_excluded)
