"""Survival models, on simulated log-normal durations whose true medians are known."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.model_selection import cross_val_score

import quickwood as qw
from quickwood.metrics.survival import RiskSets
from quickwood.model_api import EvaluateOptions, to_fitted_model

SCALE = 0.6
LOSSES = ["cox", "aft"]
FAST_PARAMS = {"preset": "gbm", "n_estimators": 30, "n_jobs": 1}


def simulate_patients(row_count, seed):
    """Return a table and its true log medians. Only follow-up, not risk, depends on "clinic"."""
    rng = np.random.default_rng(seed)
    age, ward, clinic = rng.normal(size=row_count), *rng.integers(20, size=(2, row_count))
    log_medians = 3 - 0.8 * age + np.sin(ward) / 2
    durations = np.exp(log_medians + SCALE * rng.normal(size=row_count))
    limits = rng.uniform(0, np.where(clinic % 2, 25, 100))
    columns = {"age": age, "ward": ward.astype(str), "clinic": clinic.astype(str)}
    labels = {"days": np.minimum(durations, limits).round(1) + 0.05, "died": durations <= limits}
    return pd.DataFrame(columns | labels), log_medians


TRAIN, _ = simulate_patients(1500, 0)
TEST, LOG_MEDIANS = simulate_patients(1500, 1)
FEATURES = ["age", "ward", "clinic"]
TEST_RISK_SETS = RiskSets(np.where(TEST.died, TEST.days, -TEST.days))


def fit_model(loss, rows=TRAIN, **params):
    return qw.QuickwoodRegressor(loss=loss, **FAST_PARAMS | params).fit(rows, "days", event="died")


@pytest.fixture(scope="module")
def default_models():
    return {
        loss: qw.QuickwoodRegressor(loss=loss, effort=0.6, n_jobs=1).fit(
            TRAIN, "days", event="died"
        )
        for loss in LOSSES
    }


@pytest.mark.parametrize("loss", LOSSES)
def test_default_recipe_approaches_the_true_concordance(default_models, loss):
    model = default_models[loss]
    assert list(model.feature_names_in_) == FEATURES
    assert model.score(TEST, "days") > TEST_RISK_SETS.compute_concordance(-LOG_MEDIANS) - 0.015
    # A model that took censored durations for events would depend on the clinic.
    contributions = np.abs(model.shap_values(TEST[:200])).mean(axis=0)
    assert contributions[2] < 0.25 * contributions[1]


def test_aft_predicts_the_median_duration_and_estimates_its_scale(default_models):
    errors = np.log(default_models["aft"].predict(TEST)) - LOG_MEDIANS
    assert abs(errors.mean()) < 0.1
    assert errors.std() < 0.25
    assert default_models["aft"].settings_["aft_scale"] == pytest.approx(SCALE, rel=0.15)


def test_cox_recovers_the_hazard_ratio_from_heavily_tied_times():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(8000, 1))
    periods = np.ceil(rng.exponential(4 / 3.0 ** X[:, 0]))
    model = qw.QuickwoodRegressor(loss="cox", learning_rate=0.5, **FAST_PARAMS)
    low, high = model.fit(X, np.minimum(periods, 5), event=periods <= 5).predict([[0], [1]])
    assert high / low == pytest.approx(3, rel=0.07)


@pytest.mark.parametrize("loss", LOSSES)
def test_weights_act_as_repeated_rows(loss):
    rng = np.random.default_rng(0)
    X, durations, event = (
        rng.integers(2, size=(600, 1)),
        rng.exponential(size=600),
        rng.random(600) < 0.7,
    )
    weight = np.where((X[:, 0] == 1) & (durations < 0.5), 4, 1)
    rows = np.repeat(np.arange(600), weight)
    model = qw.QuickwoodRegressor(loss=loss, aft_scale=1.0, **FAST_PARAMS)
    expected = model.fit(X[rows], durations[rows], event=event[rows]).predict([[0], [1]])
    expected_score = model.score(X[rows], durations[rows], event=event[rows])
    actual = model.fit(X, durations, weight, event=event).predict([[0], [1]])
    assert abs(np.log(expected[1] / expected[0])) > 0.4
    np.testing.assert_allclose(actual, expected, rtol=0.01)
    assert model.score(X, durations, weight, event=event) == pytest.approx(expected_score)


@pytest.mark.parametrize("loss", LOSSES)
def test_early_stopping_history_matches_score_and_evaluate(loss):
    def compute_event_concordance(y, prediction):
        return RiskSets(y).compute_concordance(prediction if loss == "cox" else -prediction)

    def fit_with_metrics(*metrics):
        model = qw.QuickwoodRegressor(
            preset="xgboost", loss=loss, eval_metric=metrics, early_stopping_rounds=5, n_jobs=1
        )
        eval_arguments = {"eval_set": (TEST[FEATURES], TEST.days), "eval_event": TEST.died}
        return model.fit(TRAIN[FEATURES], TRAIN.days, event=TRAIN.died, **eval_arguments)

    model = fit_with_metrics("concordance", loss)
    metrics = to_fitted_model(model).evaluate(TEST, EvaluateOptions(event="died"))
    assert model.best_iteration_ == model.history_["validation"].argmax() + 1 < 90
    assert metrics["concordance"] == model.score(TEST, "days", event=TEST.died)
    for name in ("concordance", loss):
        assert model.history_[f"validation:{name}"][model.best_iteration_ - 1] == pytest.approx(
            metrics[name]
        )
    assert fit_with_metrics(compute_event_concordance).n_estimators_ == model.n_estimators_


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "params",
    [{"preset": "catboost"}, {"preset": "lightgbm", "boosting": "dart"}, {"boosting": "ordered"}],
    ids=str,
)
def test_presets_and_boosting_methods_learn(loss, params):
    assert fit_model(loss, **params).score(TEST, "days") > 0.78


@pytest.mark.parametrize("loss", LOSSES)
def test_loaded_model_predicts_explains_and_continues(loss, tmp_path):
    model = fit_model(loss, n_estimators=4)
    model.save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw")
    assert loaded.score(TEST, "days") == model.score(TEST, "days")
    np.testing.assert_allclose(
        np.exp(loaded.shap_values(TEST).sum(axis=1)), model.predict(TEST), 1e-5
    )
    continued = qw.QuickwoodRegressor(n_estimators=40, n_jobs=1).fit(
        TRAIN, "days", init_model=loaded
    )
    assert continued.settings_.get("aft_scale") == model.settings_.get("aft_scale")
    metrics = qw.compare_models(loaded, continued, TEST)["metrics"]
    assert {name: row["better"] for name, row in metrics.items()} == {
        "concordance": "new",
        loss: "new",
    }
    assert metrics["concordance"]["new"] == pytest.approx(continued.score(TEST, "days"))
    with pytest.raises(qw.InputError, match="cannot continue from init_model"):
        qw.QuickwoodRegressor(loss="gamma").fit(TRAIN, "days", init_model=loaded)


def test_concordance_pseudo_values_match_the_jackknife(default_models):
    rows = TEST[:150]
    target = np.where(rows.died, rows.days, -rows.days)
    risks = default_models["cox"].predict(rows)
    estimates = [
        RiskSets(target[mask]).compute_concordance(risks[mask]) for mask in ~np.eye(150, dtype=bool)
    ]
    units = to_fitted_model(default_models["cox"]).compute_unit_metrics(rows, EvaluateOptions())
    assert units.values["concordance"].std() == pytest.approx(149 * np.std(estimates), rel=0.05)


def test_aft_evaluation_and_report(default_models, tmp_path):
    model = default_models["aft"]
    rows = TEST.rename(columns={"died": "status"})
    metrics = qw.write_report(model, rows, tmp_path / "report.html", event="status")
    distribution = stats.norm(model.predict_raw(TEST), model.settings_["aft_scale"])
    log_days = np.log(TEST.days)
    likelihoods = np.where(TEST.died, distribution.logpdf(log_days), distribution.logsf(log_days))
    assert metrics["aft"] == pytest.approx(-likelihoods.mean())
    assert metrics["events"] == TEST.died.sum()
    assert "Concordance index" in (tmp_path / "report.html").read_text()


def test_server_does_not_replace_a_model_by_one_of_the_other_loss(default_models):
    cox, aft = (to_fitted_model(model).signature for model in default_models.values())
    with pytest.raises(qw.InputError, match="loss='aft', not"):
        cox.validate_replacement(aft)


def test_series_derived_from_a_column_neither_leaks_nor_becomes_the_default():
    rows = TRAIN.assign(censored=~TRAIN.died).drop(columns="died")
    model = qw.QuickwoodRegressor(loss="cox", **FAST_PARAMS).fit(rows, "days", event=~rows.censored)
    assert list(model.feature_names_in_) == FEATURES
    with pytest.raises(qw.InputError, match="give event"):
        model.score(rows, "days")


def test_manual_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs/survival.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert float(capsys.readouterr().out.split()[-1]) > 0.7


def test_cross_validation_finds_the_event_column():
    model = qw.QuickwoodRegressor(loss="cox", **FAST_PARAMS)
    scores = cross_val_score(
        model, TRAIN.drop(columns="days"), TRAIN.days, cv=2, params={"event": "died"}
    )
    assert scores.min() > 0.78


def test_latest_rows_without_events_do_not_validate_a_forecast():
    rows, _ = simulate_patients(2500, 2)
    rows["admitted"] = pd.date_range("2025-01-01", periods=len(rows), freq="h")
    rows.loc[2000:, ["days", "died"]] = 0.1, False
    model = fit_model("cox", rows, preset="auto", n_estimators=None, effort=0.3)
    assert model.score(TEST.assign(admitted=pd.Timestamp("2026-01-01")), "days") > 0.78


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        ("cox", {"event": None}, "loss='cox' needs event"),
        (None, {}, "event needs a regressor with loss='cox' or 'aft'"),
        ("cox", {"event": [1, 2, 1]}, "event: each value must be 0 or 1"),
        ("cox", {"event": [1, None, 1]}, "event: the value is missing in row 2"),
        ("cox", {"event": [1, 0]}, "event: got 2 values for 3 rows"),
        ("cox", {"event": [0, 0, 0]}, "requires an observed event"),
        ("cox", {"y": [1, -2, 3]}, "durations of 0 or more, got -2 in row 2"),
        ("aft", {"y": [1, 0, 0]}, "above 0 for each event, got 0 in row 3"),
        ("aft", {"y": np.ones((3, 2))}, "needs one target, got 2"),
        ("cox", {"eval_set": (np.eye(3), [1, 2, 3])}, "eval_set needs eval_event"),
    ],
)
def test_invalid_arguments_are_rejected(loss, arguments, message):
    with pytest.raises(qw.InputError, match=message):
        qw.QuickwoodRegressor(loss=loss).fit(
            np.eye(3), **{"y": [1, 2, 3], "event": [1, 0, 1]} | arguments
        )
