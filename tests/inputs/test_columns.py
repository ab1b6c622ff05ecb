"""Each column type, through every entry point."""

import datetime as dt
import tracemalloc
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import quickwood as qw
from quickwood.simulation import simulate

# The synthetic data triggers the warnings for target leakage and for small logs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROW_COUNT = 600
LABELS = np.random.default_rng(0).permutation(ROW_COUNT) % 2
NOON = dt.datetime(2026, 1, 30, 12, tzinfo=ZoneInfo("Asia/Tokyo"))
# For each column: the default value, and the value that implies a positive label.
VALUE_PAIRS = {
    "string": ("a", "b"),
    "flag": (False, True),
    "nullable": (3, None),
    "price": (Decimal("0.10"), Decimal("0.11")),
    "day": (dt.date(2026, 1, 30), dt.date(2026, 1, 31)),
    "timestamp": (NOON, NOON + dt.timedelta(minutes=10)),
    "duration": (dt.timedelta(seconds=1), dt.timedelta(seconds=2)),
}


def select_predictors(*names):
    return pytest.mark.parametrize("predictor", names, indirect=True)


def create_predictive_column(negative_values, positive_values):
    """Sample each row's value from the list that corresponds to its label in LABELS."""
    draws = np.random.default_rng(1).integers(1000, size=ROW_COUNT)
    candidates = [positive_values if label else negative_values for label in LABELS]
    return [values[draw % len(values)] for values, draw in zip(candidates, draws, strict=True)]


def create_mixed_columns(positive_column_names):
    """Give row i the positive value in column `positive_column_names[i]`, which may be None."""
    return {
        name: [pair[name == positive_name] for positive_name in positive_column_names]
        for name, pair in VALUE_PAIRS.items()
    }


def assert_classes_separated(scores, labels):
    is_positive = np.array(labels, bool)
    assert scores[is_positive].min() - scores[~is_positive].max() > 0.5 * np.ptp(scores)


def to_nullable_pandas(table):
    return table.to_pandas().astype({"nullable": "Int64"})


@select_predictors("classifier", "ranker", "preset", "clicks", "cli", "server")
def test_all_column_types_give_the_same_model_from_every_library(predictor):
    table = pa.table(create_mixed_columns(create_predictive_column([None], list(VALUE_PAIRS))))
    test_rows = pa.table(create_mixed_columns([None, *VALUE_PAIRS]))
    expected = predictor.fit(table, LABELS).predict_scores(test_rows)
    assert expected[1:].min() > expected[0]
    for convert_table in (to_nullable_pandas, pl.DataFrame):
        predictor.fit(convert_table(table), LABELS)
        assert_array_equal(predictor.predict_scores(convert_table(test_rows)), expected)


def test_calendar_features_use_the_training_time_zone(predictor):
    day_offsets = np.random.default_rng(2).integers(300, size=ROW_COUNT)
    times = [NOON + dt.timedelta(hours=int(hours)) for hours in 24 * day_offsets + 6 * LABELS]
    predictor.fit(pa.table({"seen": times}), LABELS)
    test_times = pa.array([NOON + dt.timedelta(days=150, hours=hours) for hours in (0, 6)])
    expected = predictor.predict_scores({"seen": test_times})
    assert_classes_separated(expected, [0, 1])
    for unit, time_zone in (("s", "America/New_York"), ("ns", "UTC")):
        converted_times = test_times.cast(pa.timestamp(unit, time_zone))
        assert_array_equal(predictor.predict_scores({"seen": converted_times}), expected)


def test_list_column_is_a_set_of_categories(predictor):
    tags = create_predictive_column(
        [["a"], ["a", "b"], ["b", "c"], []], [["x"], ["b", "x"], ["x", "a", "c"]]
    )
    test_tags = [["b", "x"], ["x", "new", "b", "x"], ["b", "a"], [], None]
    scores = predictor.fit({"tags": tags}, LABELS).predict_scores({"tags": test_tags})
    assert_classes_separated(scores, [1, 1, 0, 0, 0])
    assert scores[0] == scores[1]


def test_columns_match_by_name_and_an_absent_column_raises(predictor):
    table = {"size": create_predictive_column([1], [2]), "noise": np.arange(ROW_COUNT) % 7 / 2}
    # A click model excludes a column that implies the label, unless it is trusted.
    create_model = predictor.create_model
    is_click_model = create_model is not None and isinstance(create_model(), qw.ClickModel)
    predictor.fit(table, LABELS, **({"trusted_features": ["size"]} if is_click_model else {}))
    scores = predictor.predict_scores({"extra": ["?", "!"], "noise": [2, 1], "size": [1, 2]})
    assert_classes_separated(scores, [0, 1])
    with pytest.raises(qw.InputError, match="no column 'size'"):
        predictor.predict_scores({"noise": [2, 1]})


def test_categories_match_by_value_for_any_batch_size(predictor):
    shops = pd.Categorical(create_predictive_column(["a", "c"], ["b"]), ["unused", "c", "b", "a"])
    predictor.fit(pd.DataFrame({"shop": shops}), LABELS)
    test_shops = ["b", "a", "c"]
    expected = predictor.predict_scores({"shop": test_shops})
    assert_classes_separated(expected, [1, 0, 0])
    categorical_rows = pd.DataFrame({"shop": pd.Categorical(test_shops)})
    assert_array_equal(predictor.predict_scores(categorical_rows), expected)
    assert_array_equal(predictor.predict_scores({"shop": test_shops * 300}), np.tile(expected, 300))
    single_row_scores = [predictor.predict_scores({"shop": [shop]})[0] for shop in test_shops]
    assert single_row_scores == expected.tolist()


def test_id_matches_as_integer_float_and_string(predictor):
    predictor.fit({"id": create_predictive_column(["007", "8"], ["7"])}, LABELS)
    scores = [predictor.predict_scores({"id": [value]})[0] for value in (7, 7.0, "7", "007", 8.0)]
    assert_classes_separated(np.array(scores), [1, 1, 1, 0, 0])
    assert scores[0] == scores[1] == scores[2]


@select_predictors("classifier", "regressor", "ranker", "clicks", "cli", "server")
def test_unseen_category_gets_the_prior_and_missing_is_a_category(predictor):
    frequent_shops = create_predictive_column(["a", "b"], ["c", None])
    unique_shops = [f"once {row}" for row in range(ROW_COUNT)]
    shops = np.where(np.arange(ROW_COUNT) % 3, frequent_shops, unique_shops).tolist()
    predictor.fit({"shop": shops}, LABELS)
    scores = predictor.predict_scores({"shop": ["a", "new", "newer", None]})
    negative_score, unseen_score, other_unseen_score, missing_score = scores
    assert unseen_score == other_unseen_score
    relative_score = (unseen_score - negative_score) / (missing_score - negative_score)
    assert relative_score == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize(
    "start", [np.int64(2**62), np.uint64(2**64 - 4), np.int64(1_769_774_400), np.int64(20260128)]
)
def test_consecutive_integers_of_any_magnitude_stay_distinct(predictor, start):
    values = start + np.arange(4, dtype=start.dtype)
    predictor.fit({"number": np.array(create_predictive_column(values[:2], values[2:]))}, LABELS)
    assert_classes_separated(predictor.predict_scores({"number": values}), [0, 0, 1, 1])


def test_infinity_is_ordered_and_empty_or_constant_columns_are_ignored(predictor):
    table = {"x": create_predictive_column([-np.inf, 1.0, 2.0], [3.0, np.inf])}
    predictor.fit(table | {"empty": [None] * ROW_COUNT, "constant": [5] * ROW_COUNT}, LABELS)
    test_rows = {"x": [-np.inf, 1, 2, 3, 1e30, np.inf]}
    expected = predictor.predict_scores(test_rows | {"empty": [None] * 6, "constant": [5] * 6})
    assert_classes_separated(expected, [0, 0, 0, 1, 1, 1])
    actual = predictor.predict_scores(test_rows | {"empty": ["?"] * 6, "constant": range(6)})
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ['größe [m²], "a":{b}\n', 3])
def test_any_column_name_is_preserved_by_save_and_load(predictor, name):
    predictor.fit(pd.DataFrame({name: create_predictive_column(["a"], ["b"])}), LABELS)
    scores = predictor.predict_scores(pd.DataFrame({"0": "b", name: ["a", "b"]}))
    assert_classes_separated(scores, [0, 1])
    with pytest.raises(qw.InputError, match=r"no column '?(3|größe)"):
        predictor.predict_scores({"other": ["a"]})


def test_large_integer_array_predicts_like_its_float_copy():
    X = np.random.default_rng(0).integers(9, size=(3000, 400))
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=5).fit(X, X[:, 0])
    assert_array_equal(model.predict(X), model.predict(X.astype(float)))


def test_sparse_and_dense_input_give_the_same_model():
    csr = sparse.random(ROW_COUNT, 30, 0.1, random_state=0, format="csr")
    for model in (qw.QuickwoodRegressor(effort=0.1), qw.AdaBoostRegressor()):
        expected = model.fit(csr.toarray(), LABELS).predict(csr.toarray())
        for matrix in (csr, csr.tocsc(), sparse.coo_array(csr)):
            assert_array_equal(model.fit(matrix, LABELS).predict(matrix), expected)


def test_sparse_matrix_is_never_densified():
    labels = np.resize(LABELS, 100_000)
    positive_rows = np.flatnonzero(labels)
    coordinates = positive_rows, np.full_like(positive_rows, 777)
    matrix = sparse.coo_array((labels[positive_rows], coordinates), (len(labels), 5000))
    model = qw.QuickwoodClassifier(preset="lightgbm", n_estimators=10, n_jobs=1)
    model.fit(matrix.tocsr()[:1000, 770:780], labels[:1000])  # compile before measuring
    tracemalloc.start()
    predictions = model.fit(matrix, labels).predict(matrix)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(predictions, labels)
    assert peak_bytes < 200e6  # a dense float32 copy would take 2 GB


def test_recommendations_match_ids_by_value_and_preserve_their_type(recommender, create_log):
    large_id = 2**63 - 2
    recommender.fit(create_log({"7": large_id, "007": large_id + 1, "8": 5, "9": 5}))
    top_items = [recommender.get_top_item(user) for user in (7, "7", "007")]
    assert top_items == [large_id, large_id, large_id + 1]
    assert recommender.get_top_item("unseen") == 5


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_side_table_with_all_column_types_joins_by_value(recommender, create_log, frame_class):
    log = create_log({user: ("tea", "coffee")[user % 2] for user in range(200)}, repeat_count=2)
    users = {name: list(pair) * 101 for name, pair in VALUE_PAIRS.items()}
    users |= {"tags": [["a", "c"], ["b", "c"]] * 101, "user": np.arange(202.0)}
    recommender.fit(log, users=frame_class(users))
    top_items = [recommender.get_top_item(user) for user in ("200", 201, 201.0)]
    assert top_items == ["tea", "coffee", "coffee"]


def test_side_table_without_matching_ids_raises(recommender, create_log):
    with pytest.raises(qw.InputError, match=r"no user matches the log.*'007'.*7"):
        recommender.fit(create_log({7: "tea", 8: "coffee"}), users={"user": ["007"], "age": [30]})


def test_polars_durations_predict_the_same_in_small_and_large_batches():
    durations = np.arange(1000).astype("m8[s]").astype("m8[us]")
    frame = pl.DataFrame({"duration": durations, "size": np.ones(1000)})
    model = qw.QuickwoodRegressor(preset="lightgbm").fit(frame, np.arange(1000))
    assert_array_equal(model.predict(frame[:4]), model.predict(frame)[:4])


def test_categorical_features_apply_to_side_table_columns():
    simulation = simulate(5000)
    items = simulation.items.append_column("brand", [np.arange(len(simulation.items)) % 4])
    params = {"user": "user_id", "item": "item_id", "categorical_features": ["brand"]}
    click_model = qw.ClickModel("click", **params).fit(simulation.log, items=items)
    assert "rate of brand" in click_model.feature_sources_
    recommender = qw.Recommender(**params).fit(simulation.log, items=items)
    assert "brand: lift over other users" in recommender.transform("u1").column_names
    with pytest.raises(qw.InputError, match="no side table has the column 'brand'"):
        qw.Recommender(**params).fit(simulation.log)
