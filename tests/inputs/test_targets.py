"""Labels, regression targets, sample weights and query groups, through every entry point."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw

# The synthetic data triggers the warnings for target leakage and for small logs.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHOP_CODES = np.arange(300) % 3
TRAIN_ROWS = {"shop": np.array(["a", "b", "c"])[SHOP_CODES].tolist()}
TEST_ROWS = {"shop": ["a", "b", "c"]}
PRESETS = ["auto", "lightgbm"]


def select_predictors(*names):
    return pytest.mark.parametrize("predictor", names, indirect=True)


@select_predictors("classifier", "adaboost", "clicks", "cli", "server")
def test_equivalent_label_values_give_the_same_model(predictor):
    class_indices = (SHOP_CODES == 1).astype(int)
    expected = predictor.fit(TRAIN_ROWS, class_indices).predict_scores(TEST_ROWS)
    assert expected[1] > 0.8 > 0.2 > expected[0]
    class_pairs = [[-1, 1], ["no", "yes"], [False, True]]
    if predictor.name != "clicks":  # a click model accepts only binary outcomes
        class_pairs += [[1, 2], ["cat", "dog"]]
    for classes in class_pairs:
        predictor.fit(TRAIN_ROWS, np.array(classes)[class_indices])
        assert_array_equal(predictor.predict_scores(TEST_ROWS), expected)


@pytest.mark.parametrize("classes", [[1, 2], [-1, 1], ["no", "yes"], [False, True]])
def test_eval_set_uses_the_training_label_encoding(classes):
    y = np.array(classes)[SHOP_CODES % 2]
    model = qw.QuickwoodClassifier(preset="lightgbm", eval_metric="error_rate")
    model.fit(TRAIN_ROWS, y, eval_set=({"shop": ["b"]}, classes[1:]))
    assert model.history_["validation"][-1] == 0
    assert model.predict(TEST_ROWS).tolist() == [*classes, classes[0]]
    callback_calls = []
    with pytest.raises(qw.InputError, match="the label 3 is not one of the classes"):
        model.fit(TRAIN_ROWS, y, eval_set=({"shop": ["b"]}, [3]), callbacks=callback_calls.append)
    assert callback_calls == []


@select_predictors("regressor", "cli", "server")
@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (0, 1e-10), (0, 1e11), (20260100, 1), (1_769_774_400, 1)]
)
def test_regression_recovers_a_target_of_any_offset_and_scale(predictor, offset, scale):
    predictor.create_model = qw.QuickwoodRegressor
    predictor.fit(TRAIN_ROWS, offset + scale * np.array([10, 20, 30])[SHOP_CODES])
    assert_allclose((predictor.predict_scores(TEST_ROWS) - offset) / scale, [10, 20, 30], atol=0.05)


def test_consecutive_uint64_labels_stay_distinct(cli):
    classes = np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64)
    cli.fit(TRAIN_ROWS, classes[SHOP_CODES], "--task=classify")
    output = cli.read_command_output("predict", cli.model_path, cli.write_table(TEST_ROWS))
    assert output["prediction"].to_pylist() == classes.tolist()
    assert qw.load(cli.model_path).predict(TEST_ROWS).tolist() == classes.tolist()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("weights", [(1e-6, 1, 1e6), (1e6, 0, 1e6)])
def test_weights_of_any_magnitude_give_weighted_means(cli, preset, weights):
    """Each shop has targets 0, 10 and 20 above its base value, with the corresponding weights."""
    weight_indices = np.random.default_rng(0).permutation(3000) // 3 % 3
    row_weights = np.array(weights)[weight_indices]
    y = 100 * np.tile(SHOP_CODES, 10) + 10 * weight_indices
    table = {"shop": TRAIN_ROWS["shop"] * 10, "weight": row_weights}
    cli.fit(table, y, "--weight=weight", preset=preset)
    expected = [np.average(y[code::3], weights=row_weights[code::3]) for code in range(3)]
    assert_allclose(cli.predict_scores(TEST_ROWS), expected, atol=0.5)


@pytest.mark.parametrize("preset", PRESETS)
def test_one_extreme_outlier_does_not_prevent_fitting_other_rows(cli, preset):
    values = np.arange(3000) % 3
    table = {"x": np.r_[values, [9] * 30]}
    cli.fit(table, np.r_[10.0 * (values + 1), [0] * 29, 1e9], preset=preset)
    assert_allclose(np.diff(cli.predict_scores({"x": [0, 1, 2]})), [10, 10], atol=1)


@select_predictors("classifier", "preset", "clicks")
def test_click_rate_of_one_in_ten_thousand_is_learned(predictor):
    ad_ids = np.arange(300_000) % 10
    clicks = np.zeros(300_000, int)
    clicks[::10_000] = 1
    predictor.fit({"ad": ad_ids.astype(str).tolist()}, clicks)
    clicked_ad_score, other_ad_score = predictor.predict_scores({"ad": ["0", "1"]})
    assert clicked_ad_score == pytest.approx(1e-3, rel=0.5)
    assert other_ad_score < clicked_ad_score / 15


def test_ranker_accepts_unsorted_queries_of_any_size_and_relevance_scale(cli):
    rng = np.random.default_rng(0)
    query_ids = rng.permutation(np.r_[np.zeros(100_000, int), np.arange(3000) // 10 + 1])
    grades = rng.integers(4, size=len(query_ids))
    table = {"grade": grades, "query": query_ids.astype(str)}
    relevance = np.where(query_ids == 0, 1000, 3) * grades // 3
    cli.fit(table, relevance, "--group=query", preset="lightgbm", n_estimators=10)
    score_by_grade = cli.predict_scores({"grade": range(4)})
    assert (np.diff(score_by_grade) >= 0).all()
    assert score_by_grade[3] > score_by_grade[2]
    assert_array_equal(cli.predict_scores(table), score_by_grade[grades])
    assert qw.load(cli.model_path).score(table, relevance, query_ids) > 0.99


def test_fit_on_one_row_succeeds_or_raises_input_error(predictor):
    if predictor.name in ("regressor", "ranker"):
        expected = [1 if predictor.name == "regressor" else 0] * 3
        assert predictor.fit({"shop": ["a"]}, [1]).predict_scores(TEST_ROWS).tolist() == expected
    else:
        with pytest.raises(qw.InputError, match=r"one class|both outcomes"):
            predictor.fit({"shop": ["a"]}, [1])


def test_class_with_one_row_is_preserved(predictor):
    scores = predictor.fit(TRAIN_ROWS, np.arange(300) == 0).predict_scores(TEST_ROWS)
    assert np.isfinite(scores).all()
    assert scores[0] >= scores[1]
    assert predictor.name == "ranker" or scores.max() < 0.5


def test_fit_without_columns_raises_input_error(predictor):
    with pytest.raises(qw.InputError, match=r"no columns to learn from|300 values for 1 rows"):
        predictor.fit({}, SHOP_CODES % 2)


def test_minimal_log_gives_recommendations(recommender, create_log):
    recommender.fit(create_log({"a": "tea", "b": "coffee"}, repeat_count=1))
    assert recommender.get_top_item("a") in ("tea", "coffee")
