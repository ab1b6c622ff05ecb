"""Generated features, linear trees and the search for more bins."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import quickwood as qw
from quickwood.boosting import Dataset
from quickwood.core.execution import ExecutionContext
from quickwood.data import CategoricalColumn, NumericColumn, Table, infer_schema
from quickwood.estimators.auto import portfolio
from quickwood.estimators.auto.linear_trees import fit_linear_booster
from quickwood.features import ArithmeticFeature, BinnedComponent, CategoricalComponent, ColumnValue
from quickwood.features.arithmetic_batch import ArithmeticBatch
from quickwood.features.crosses import CrossBatch, CrossKeyBuilder

COLUMNS = list("abcdefgh")


def make_oblique_data(row_count, seed=0):
    """Return a frame, and a target that depends on a sum, a ratio and a deviation from a group."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(1, 4, (row_count, 8)), columns=COLUMNS)
    shop_codes = rng.integers(8, size=row_count)
    deviation = rng.normal(size=row_count)
    signal = frame.sum(axis=1) / 2 + np.sin(4 * frame["a"] / frame["b"]) + 2 * np.abs(deviation)
    frame["price"] = 3.0 * shop_codes + deviation
    # The shops of the first rows occur once, so pruning renumbers the others.
    frame["shop"] = [
        f"rare {seed} {i}" if i < 3 else str(code) for i, code in enumerate(shop_codes)
    ]
    return frame, signal.to_numpy() + rng.normal(0, 0.2, row_count)


@pytest.fixture(scope="module")
def model():
    return qw.QuickwoodRegressor(n_jobs=1).fit(*make_oblique_data(600))


def test_portfolio_beats_basic_configs(model, monkeypatch):
    monkeypatch.setattr(portfolio, "_DEFAULT_MEMBER_COUNT", 3)
    basic_model = qw.QuickwoodRegressor(n_jobs=1).fit(*make_oblique_data(600))
    test_data = make_oblique_data(2000, seed=1)
    assert not basic_model.settings_["generated"]
    assert 1 - model.score(*test_data) < 0.7 * (1 - basic_model.score(*test_data))


def test_generated_features_match_their_names_after_loading(model, tmp_path):
    train_frame, frame = make_oblique_data(600)[0], make_oblique_data(50, seed=1)[0]
    model.save(tmp_path / "model.qw")
    features = pd.DataFrame(
        qw.load(tmp_path / "model.qw").transform(frame), columns=model.get_feature_names_out()
    )
    shop_means = train_frame[3:].groupby("shop")["price"].mean()
    means = frame["shop"].map(shop_means).fillna(train_frame["price"].mean())
    deviations = features["price - mean price by shop"]
    np.testing.assert_allclose(deviations, frame["price"] - means, atol=1e-5)
    for name in model.settings_["generated"]:
        if " by " not in name and "shop" not in name and "count of" not in name:
            np.testing.assert_allclose(features[name], frame.eval(name), rtol=1e-6, atol=1e-6)


def test_category_indicators_match_their_names(model):
    frame = make_oblique_data(50, seed=1)[0]
    features = pd.DataFrame(model.transform(frame), columns=model.get_feature_names_out())
    assert set(model.settings_["generated"]) <= set(features)
    for name in features.filter(like="=="):
        np.testing.assert_array_equal(features[name], frame.eval(name))


def test_ensemble_is_one_sum_of_trees(model):
    frame = make_oblique_data(20, seed=1)[0]
    members = model.settings_["members"]
    assert any(member["linear_trees"] for member in members)
    assert sum(member["n_estimators"] for member in members) == model.n_estimators_
    np.testing.assert_allclose(model.shap_values(frame).sum(axis=1), model.predict(frame))


def test_continuation_keeps_generated_features(model):
    continued = qw.QuickwoodRegressor(n_estimators=20, n_jobs=1)
    continued.fit(*make_oblique_data(600, seed=2), init_model=model)
    test_data = make_oblique_data(1000, seed=1)
    assert continued.score(*test_data) > model.score(*test_data) - 0.005


def test_constrained_columns_are_not_combined():
    frame, target = make_oblique_data(500)
    model = qw.QuickwoodRegressor(monotonic_cst={"c": -1}, n_jobs=1).fit(frame, target)
    assert model.settings_["generated"]
    predictions = [model.predict(frame[:50].assign(c=value)) for value in np.linspace(0, 5, 12)]
    assert np.diff(predictions, axis=0).max() <= 1e-12


def test_crosses_match_earlier_records_of_a_customer(tmp_path):
    rng = np.random.default_rng(0)
    customers = pd.DataFrame(rng.integers(6, size=(900, 6)), columns=COLUMNS[:6])
    customers["g"] = rng.choice(list("uvwxyz"), 900)
    effects = rng.normal(size=900)
    rows = rng.permutation(np.repeat(np.arange(900), 2))[:1300]
    frame = customers.iloc[rows].assign(h=rng.normal(size=1300))
    target = effects[rows] + rng.normal(0, 0.1, 1300)
    model = qw.QuickwoodRegressor(n_jobs=1).fit(frame[:900], target[:900])
    assert any(name.count(" & ") > 3 for name in model.settings_["generated"])
    # The best prediction is the effect of a known customer, and 0 for any other.
    expected = effects[rows[900:]] * np.isin(rows[900:], rows[:900])
    predictions = model.predict(frame[900:])
    assert np.mean(np.square(predictions - expected)) < 0.15 * np.var(expected)
    model.save(tmp_path / "model.qw")
    loaded_model = qw.load(tmp_path / "model.qw")
    single_predictions = [loaded_model.predict(frame[row : row + 1])[0] for row in range(900, 920)]
    np.testing.assert_array_equal(single_predictions, predictions[:20])


def test_huber_members_estimate_the_mean_of_skewed_errors(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.random((2600, 3))
    signal = 4 * X[:, 0] + 3 * (X[:, 1] > 0.5) * X[:, 2]
    target = signal + 10 * (rng.random(2600) < 0.1)
    model = qw.QuickwoodRegressor(n_jobs=1).fit(X[:600], target[:600])
    errors = model.predict(X[600:]) - signal[600:]
    monkeypatch.setattr(portfolio, "choose_huber_delta", lambda *_: None)
    squared_error_model = qw.QuickwoodRegressor(n_jobs=1).fit(X[:600], target[:600])
    assert errors.std() < 0.8 * np.std(squared_error_model.predict(X[600:]) - signal[600:])
    assert errors.mean() == pytest.approx((target - signal)[:600].mean(), abs=0.1)


def test_huber_members_do_not_dilute_an_exact_fit_of_rare_peaks():
    hours = np.arange(1680)
    X = np.column_stack(
        [hours % 7, np.cos(hours % 24 * np.pi / 12), np.sin(hours % 24 * np.pi / 12)]
    )
    is_peak = (hours % 24 == 17) & (hours % 7 > 1)
    predictions = qw.QuickwoodRegressor(n_jobs=1).fit(X, 10.0 * is_peak).predict(X)
    assert predictions[is_peak].mean() == pytest.approx(10, abs=0.2)


def test_higher_effort_adds_members_and_lowers_error(model):
    stronger_model = qw.QuickwoodRegressor(effort=3, n_jobs=1).fit(*make_oblique_data(600))
    test_data = make_oblique_data(2000, seed=1)
    assert stronger_model.n_estimators_ > 1.2 * model.n_estimators_
    assert stronger_model.score(*test_data) > model.score(*test_data)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_linear_trees_recover_linear_model(class_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 4))
    margins = X[:, :3] @ rng.normal(size=(3, 3)) + [0.5, 0, -1]
    if class_count == 3:
        expected = softmax(margins, axis=1)
        target = (margins + rng.gumbel(size=margins.shape)).argmax(axis=1)
    elif class_count == 2:
        expected = expit(margins[:, 0])
        target = rng.random(6000) < expected
    else:
        expected = margins[:, 0]
        target = expected + rng.normal(0, 0.5, 6000)
    X[:, 3] = 7  # a constant feature gets no tree
    booster = fit_linear_booster(Dataset(X, target.astype(float)), range(4), class_count)
    assert booster.round_count == 3
    assert np.abs(booster.predict(X) - expected).mean() < 0.08 * expected.std()

    X[:500, 0] = np.nan
    booster = fit_linear_booster(Dataset(X, target.astype(float)), [0], class_count)
    leaves = booster.predict_leaves(X)[:, 0]
    np.testing.assert_array_equal(np.bincount(leaves), booster.trees.leaf_row_counts)
    median_row = np.argsort(X[:, 0])[5500 // 2]
    assert set(leaves[:500]) == {leaves[median_row]}


@pytest.mark.parametrize("row_count", [0, 1, 9000])
def test_arithmetic_batch_equals_each_feature(row_count):
    rng = np.random.default_rng(0)
    values = np.append([0.0, -0.0, np.nan, np.inf, 1e300], rng.normal(size=20))
    table = infer_schema(rng.choice(values, (9000, 2)))[1].take_rows(slice(row_count))
    features = [
        ArithmeticFeature(ColumnValue(left), operator, ColumnValue(1 - left), scale)
        for operator in "+-*/"
        for left in (0, 1)
        for scale in np.linspace(0.3, 3, 16)
    ]
    expected = np.array([feature.compute_values(table) for feature in features])
    actual = ArithmeticBatch(features).compute_values(table, ExecutionContext(2))
    np.testing.assert_array_equal(actual, expected)


def test_cross_batch_equals_each_cross():
    rng = np.random.default_rng(0)
    columns = {name: CategoricalColumn(rng.integers(-1, 40, 200, np.int32), 40) for name in "abc"}
    table = Table(columns | {"x": NumericColumn(rng.choice([np.nan, 0, 1, 2], 200))}, 200)
    a, b, c = map(CategoricalComponent, "abc", [30, 2**30, 2**31 - 1])
    x = BinnedComponent(ColumnValue("x"), np.array([0.5, 1.5]))
    crosses = [(a,), (x,), (a, x), (x, b, c, a), (c, b, c)]  # the last two overflow 63 bits
    expected = [CrossKeyBuilder(table).compute_keys(cross) for cross in crosses]
    np.testing.assert_array_equal(CrossBatch(crosses).compute_keys(table), expected)


@pytest.mark.parametrize(("step_count", "expects_more_bins"), [(400, True), (4, False)])
def test_more_bins_are_used_only_for_fine_structure(step_count, expects_more_bins):
    rng = np.random.default_rng(0)
    X = rng.random((10_000, 1))
    target = rng.normal(size=step_count)[(X[:, 0] * step_count).astype(int)]
    target += rng.normal(0, 0.2, 10_000)
    model = qw.QuickwoodRegressor(effort=0.3, max_crosses=0).fit(X[:8000], target[:8000])
    assert (model.settings_.get("max_bins", 255) > 255) == expects_more_bins
    assert model.score(X[8000:], target[8000:]) > 0.75
