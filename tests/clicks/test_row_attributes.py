"""A side-table attribute in a row overrides the side table, in every method."""

import copy

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.model_api import to_fitted_model

CONTEXT = {"timestamp": "2026-02-03 19:30:00", "device": "ios", "position": 1}
ROW = CONTEXT | {"user_id": "u1", "item_id": "i3"}


@pytest.mark.parametrize("method", ["predict", "transform", "shap_values", "evaluate"])
def test_row_attributes_equal_a_changed_side_table(model, mutable_model, dataset, method):
    items = dataset.items.assign(price=dataset.items.price * 9, genres="drama|music")
    users = dataset.users.assign(age=18)
    mutable_model.observe(users=users, items=items)
    rows = dataset.test[-300:]
    joined_rows = rows.merge(items, how="left").merge(users, how="left")

    def call_method(model, rows):
        result = getattr(model, method)(rows)
        return result["log_loss"] if method == "evaluate" else np.asarray(result)

    np.testing.assert_array_equal(call_method(model, joined_rows), call_method(mutable_model, rows))
    assert not np.allclose(
        call_method(model, joined_rows), call_method(model, rows), equal_nan=True
    )


@pytest.mark.parametrize(
    "attributes", [{"price": 500.0}, {"age": 18}, {"genres": "unseen"}, {"price": None}]
)
def test_predict_and_rank_agree_on_row_attributes(model, attributes):
    [expected] = model.predict(ROW | attributes)
    assert (expected == model.predict(ROW)[0]) == (attributes == {"price": None})
    assert (
        model.rank("u1", [{"item_id": "i3"} | attributes], CONTEXT)["score"][0].as_py() == expected
    )
    assert model.rank("u1", ["i3"], CONTEXT | attributes)["score"][0].as_py() == expected


def test_missing_attribute_does_not_depend_on_the_other_rows(model):
    rows = [ROW, ROW | {"price": 500.0}, ROW | {"genres": "sport"}]
    assert model.predict(rows).tolist() == [model.predict(row)[0] for row in rows]


def test_missing_candidate_attribute_is_taken_from_the_context(model):
    candidates = {"item_id": ["i3", "i3"], "price": [1.0, None]}
    actual = model.rank("u1", candidates, CONTEXT | {"price": 500.0})["score"].to_pylist()
    expected = model.predict([ROW | {"price": 1.0}, ROW | {"price": 500.0}])
    assert sorted(actual) == sorted(expected)


def test_observe_counts_row_attributes(model, mutable_model, dataset, tmp_path):
    rows = dataset.test[:300]
    other_model = copy.deepcopy(model)
    other_model.observe(rows, items=dataset.items.assign(genres="opera"))
    mutable_model.observe(rows.assign(genres="opera"))
    assert mutable_model.observe(rows.assign(genres="opera"))["duplicates"] == 300
    mutable_model.save(tmp_path / "model.qw")
    actual = qw.load(tmp_path / "model.qw").predict(ROW | {"genres": "opera"})
    assert actual == other_model.predict(ROW)


def test_log_column_does_not_override_an_attribute_that_differs_in_case(fit_model, dataset):
    log = dataset.train.assign(Price=np.arange(len(dataset.train)) % 7)
    features = fit_model(log, n_estimators=1).transform(ROW | {"Price": 3})
    assert features["price"][0].as_py() == pytest.approx(dataset.items.price[2])


def test_file_rows_override_attributes(model, tmp_path):
    rows = [ROW | {"price": 500.0}, ROW]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    actual = to_fitted_model(model).predict_columns(tmp_path / "rows.csv")["probability"]
    np.testing.assert_array_equal(actual, model.predict(rows))


def test_unknown_candidate_column_is_refused(model, dataset):
    with pytest.raises(qw.InputError, match=r"items: there is no column 'prise'.*price"):
        model.rank("u1", {"item_id": ["i3"], "prise": [2.0]})
    assert len(model.rank("u1", dataset.test[:5])) == 5  # every column of the log is known
