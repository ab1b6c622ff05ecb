"""Selection among more side-table columns than the ranker reads."""

import numpy as np
import pytest

from quickwood.data import CategoricalColumn, NumericColumn
from quickwood.recommender.attributes import SideAttributes
from quickwood.retrieval import EventLog


def test_predictive_column_is_selected_at_any_index():
    rng = np.random.default_rng(0)
    users = rng.integers(0, 400, 5000)
    items = 4 * rng.integers(0, 100, 5000) + users % 4
    log = EventLog.from_events(users, items, None, 400, 400)
    segments = np.arange(400, dtype=np.int32) % 4
    numbers = {f"noise{index}": NumericColumn(rng.random(400)) for index in range(30)}
    numbers["size"] = NumericColumn(segments + rng.random(400))
    categories = {
        f"label{index}": CategoricalColumn(1 + rng.permutation(segments), 5) for index in range(30)
    }
    categories["segment"] = CategoricalColumn(1 + segments, 5)
    with pytest.warns(
        UserWarning, match="16 most predictive of the 31 .* Unused: "
    ) as warning_records:
        attributes = SideAttributes.from_columns(numbers | categories, numbers, log)
    assert len(warning_records) == 3
    assert "size" in attributes.item_numbers
    assert "size" in attributes.user_numbers
    assert "segment" in attributes.user_tags
