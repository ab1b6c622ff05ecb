"""SHAP values and reason codes through the public models."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import shap
from numpy.testing import assert_allclose

import quickwood as qw


@pytest.fixture(scope="module")
def mixed_dataset():
    """X with every column type, and a y that depends on `size`, `city` and `plan`."""
    rng = np.random.default_rng(0)
    row_count = 1500
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "city": rng.choice(["Oslo", "Lima", "Pune", "Kyiv", None], row_count),
            "plan": rng.choice(["free", "plus", "team"], row_count),
            "tags": rng.choice(["a|b", "b|c", "c"], row_count),
            "timestamp": pd.to_datetime(rng.integers(0, 10**7, row_count), unit="s"),
            "constant": 1.0,
        }
    )
    y = X["size"].fillna(0) + 4 * ((X.city == "Lima") ^ (X.plan == "free"))
    return X, y + rng.normal(0, 0.1, row_count)


@pytest.mark.parametrize("preset", ["auto", "lightgbm", "catboost", "random_forest"])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_shap_values_of_input_columns_sum_to_raw_prediction(mixed_dataset, preset, class_count):
    X, y = mixed_dataset
    estimator_class = qw.QuickwoodClassifier if class_count else qw.QuickwoodRegressor
    model = estimator_class(preset=preset, n_estimators=10, n_jobs=1)
    model.fit(X, pd.qcut(y, class_count, labels=False) if class_count else y)
    shap_values = model.shap_values(X[:100])
    assert shap_values.shape == ((100, 3, 7) if class_count == 3 else (100, 7))
    assert_allclose(shap_values.sum(axis=-1), model.predict_raw(X[:100]), atol=1e-10)
    importances = {
        name: np.abs(shap_values[..., index]).mean() for index, name in enumerate(X.columns)
    }
    assert importances["constant"] == 0
    assert importances["city"] > importances["tags"]
    assert model.shap_values(X[:0]).shape == (0, *shap_values.shape[1:])

    interactions = model.shap_interaction_values(X[:100])
    assert interactions.shape == ((100, 6, 6, 3) if class_count == 3 else (100, 6, 6))
    assert_allclose(interactions, interactions.swapaxes(1, 2), atol=1e-12)
    assert_allclose(interactions.sum(axis=2), np.moveaxis(shap_values[..., :-1], -1, 1), atol=1e-10)
    assert model.shap_interaction_values(X[:0]).shape == (0, *interactions.shape[1:])


def test_interaction_values_find_the_interacting_columns(mixed_dataset):
    X, y = mixed_dataset
    model = qw.QuickwoodRegressor(preset="lightgbm", n_estimators=30, n_jobs=1).fit(X, y)
    strengths = np.triu(np.abs(model.shap_interaction_values(X)).mean(axis=0), 1)
    assert strengths[1, 2] > 0.7 * strengths.sum()  # city and plan


def test_interaction_values_beyond_the_memory_limit_are_refused(mixed_dataset, monkeypatch):
    X, y = mixed_dataset
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=2, n_jobs=1).fit(X, y)
    monkeypatch.setenv("QUICKWOOD_MEMORY_GB", str(2 * 100 * 6 * 6 * 8 / 2**30))
    with pytest.raises(qw.InputError, match=r"1,500 rows and 6 columns .* at most 100 rows"):
        model.shap_interaction_values(X)
    assert len(model.shap_interaction_values(X[:100])) == 100


def test_adaboost_has_shap_values_for_classification_only(mixed_dataset):
    X, y = mixed_dataset
    model = qw.AdaBoostClassifier(n_estimators=10).fit(X, y > 1)
    assert_allclose(model.shap_values(X).sum(axis=1), model.predict_raw(X), atol=1e-12)
    with pytest.raises(qw.InputError, match=r"AdaBoostRegressor .* median"):
        qw.AdaBoostRegressor(n_estimators=3).fit(X, y).shap_values(X)


def test_explanation_works_with_shap_plots(mixed_dataset):
    matplotlib.use("agg")
    X, y = mixed_dataset
    model = qw.QuickwoodClassifier(preset="xgboost", n_estimators=5, n_jobs=1)
    model.fit(X, pd.qcut(y, 3, labels=["low", "mid", "high"]))
    X_test = X[:30].assign(city=["Rome", None, "Lima"] * 10)
    explanation = model.explain(X_test)
    assert explanation.shape == (30, 6, 3)
    assert list(explanation.data[:3, 1]) == ["(unseen)", "(missing)", "Lima"]

    class_explanation = explanation[:, :, "high"]
    margins = class_explanation.values.sum(axis=1) + class_explanation.base_values
    assert_allclose(margins, model.predict_raw(X_test)[:, 0])
    shap.plots.beeswarm(class_explanation, show=False)
    shap.plots.scatter(class_explanation[:, "city"], show=False)
    matplotlib.pyplot.close("all")
    axes = shap.plots.waterfall(class_explanation[2], show=False).figure.axes[0]
    tick_labels = [label.get_text() for label in axes.get_yticklabels()]
    matplotlib.pyplot.close("all")
    assert "Lima = city" in tick_labels


def test_fit_transform_rejects_target_encoded_features(mixed_dataset):
    X, y = mixed_dataset
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=2)
    with pytest.raises(qw.InputError, match="target"):
        model.fit_transform(X, y)
    assert model.transform(X).shape == (1500, len(model.get_feature_names_out()))


def test_click_model_shap_values_sum_to_log_odds(click_scenario):
    model, test_log = click_scenario.model, click_scenario.test_log
    probabilities = model.predict(test_log)
    shap_values = model.shap_values(test_log)
    log_odds = np.log(probabilities / (1 - probabilities))
    assert_allclose(shap_values.sum(axis=1), log_odds, atol=1e-9)
    # The simulated position bias is proportional to -log(position).
    position_values = shap_values[:, model.columns_.index("position")]
    assert np.corrcoef(position_values, -np.log(test_log["position"]))[0, 1] > 0.95
    assert shap_values[:, -1].std() < 0.1 * shap_values.sum(axis=1).std()
    assert model.explain(test_log[:3]).feature_names == model.columns_
    assert model.shap_values(test_log[:0]).shape == (0, shap_values.shape[1])


def test_ranking_reasons_exclude_columns_that_are_constant_across_candidates(click_scenario):
    request = {"user": "u1", "context": {"device": "ios"}, "k": 5}
    table = click_scenario.model.reasons(**request, top=20)
    assert table.select(range(4)) == click_scenario.model.rank(**request)
    reasons = {name for rank in range(1, 21) for name in table[f"reason_{rank}"].to_pylist()}
    assert "item_id" in reasons
    assert not reasons & {"user_id", "device", "position"}
    assert table["effect_1"][0].as_py() >= table["effect_2"][0].as_py()
    assert len(click_scenario.model.reasons("u1", [])) == 0
