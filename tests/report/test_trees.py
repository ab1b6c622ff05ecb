import numpy as np
import pandas as pd
import pytest

import quickwood as qw


def evaluate_condition(split, row):
    """Evaluate a split on `row` by parsing the text of its condition."""
    if " in {" in split["condition"]:
        column, _, listed = split["condition"][:-1].partition(" in {")
        return row[column] in listed.split(", ")
    if pd.isna(value := row[split["feature"]]):
        return split["missing"] == "right"
    if split["condition"].endswith("is not missing"):
        return True
    return value >= type(value)(split["condition"].partition(" ≥ ")[2])


@pytest.mark.parametrize("preset", ["lightgbm", "gbm"])
def test_tree_table_conditions_reproduce_predictions(homes, preset):
    X = homes[["size", "city"]]
    model = qw.QuickwoodRegressor(preset=preset, n_estimators=5, n_jobs=1).fit(X, homes.price)
    nodes = {(node["tree"], node["node"]): node for node in qw.tree_table(model).to_pylist()}
    rows = X[:60].assign(city=["Oslo", "Lima", "Pune", "Kyiv", "Graz", "(unseen)"] * 10)
    totals = np.zeros(len(rows))
    for index, row in enumerate(rows.to_dict("records")):
        for tree in range(5):
            node = nodes[tree, 0]
            assert node["rows"] == len(homes)
            while node["value"] is None:
                child = nodes[tree, node["right" if evaluate_condition(node, row) else "left"]]
                assert child["depth"] == node["depth"] + 1
                node = child
            totals[index] += node["value"]
    np.testing.assert_allclose(totals + homes.price.mean(), model.predict(rows))


def test_conditions_keep_timestamps_and_large_integers_exact():
    days = np.repeat([0, 2], 50)
    for column, expected in (
        (np.datetime64("2024-03-01") + days.astype("m8[D]"), "2024-03-02T00:00:00"),
        (2**60 + days, str(2**60 + 1)),
    ):
        model = qw.QuickwoodRegressor(preset="gbm", n_estimators=1).fit({"x": column}, days)
        assert qw.tree_table(model)["condition"][0].as_py() == f"x ≥ {expected}"


def test_vector_leaf_lists_one_value_per_class(homes):
    model = qw.QuickwoodClassifier(preset="catboost", n_estimators=1, max_depth=2)
    table = qw.tree_table(model.fit(homes[["size", "price"]], homes.city))
    assert [value and len(value) for value in table["value"].to_pylist()] == [None] * 3 + [5] * 4


def test_plot_tree_shows_column_and_category_names(price_model):
    texts = [text.get_text() for text in qw.plot_tree(price_model, max_depth=1).texts]
    root = next(text for text in texts if text.endswith("3,000 rows"))
    assert root.startswith("city in {")
    assert any("leaves" in text for text in texts)
    with pytest.raises(qw.InputError, match="tree must be an integer from 0 to 59"):
        qw.plot_tree(price_model, 60)
