"""The default recipe, `preset="auto"`, from end to end."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss

import quickwood as qw
from quickwood.estimators import fit_context
from quickwood.estimators.auto import ensemble


def make_mixed_data(row_count, seed=0, cross_weight=0.0):
    """Return a frame and a target that depends on x / y and z, or on the cross of ids a and b."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(0, 20, (2, row_count))
    x, y, z = rng.uniform(1, 4, (3, row_count))
    frame = pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "x": x, "y": y, "z": z})
    signal = cross_weight * np.random.default_rng(99).normal(size=(20, 20))[a, b]
    signal += (1 - cross_weight) * (2 * np.sin(6 * x / y) + z)
    return frame, signal + rng.normal(0, 0.3, row_count)


@pytest.fixture(scope="module")
def regressor():
    return qw.QuickwoodRegressor(n_jobs=1).fit(*make_mixed_data(1500))


def test_feature_search_finds_and_reports_cross():
    model = qw.QuickwoodRegressor(effort=0.5).fit(*make_mixed_data(2000, cross_weight=1.0))
    assert {"a & b", "b & a"} & set(model.settings_["crosses"])
    assert model.score(*make_mixed_data(1000, seed=1, cross_weight=1.0)) > 0.8


def test_feature_search_finds_and_reports_ratio(regressor):
    settings = regressor.settings_
    assert {"x / y", "y / x"} & set(settings["arithmetic"])
    assert sum(member["n_estimators"] for member in settings["members"]) == regressor.n_estimators_
    frame, target = make_mixed_data(2000, seed=1)
    reference = qw.QuickwoodRegressor(preset="lightgbm").fit(*make_mixed_data(1500))
    assert 1 - regressor.score(frame, target) < 0.7 * (1 - reference.score(frame, target))


def test_predictions_are_independent_of_threads_verbosity_and_saving(regressor, tmp_path, capsys):
    frame, target = make_mixed_data(1500)
    qw.QuickwoodRegressor(n_jobs=3, verbose=1).fit(frame, target).save(tmp_path / "model.qw")
    assert "evaluating tree configs" in capsys.readouterr().err
    assert np.array_equal(qw.load(tmp_path / "model.qw").predict(frame), regressor.predict(frame))


def test_random_state_changes_predictions():
    frame, target = make_mixed_data(200)
    models = [qw.QuickwoodRegressor(random_state=seed).fit(frame, target) for seed in (1, 2)]
    assert not np.array_equal(*(model.predict(frame) for model in models))


@pytest.mark.parametrize("positive_rate", [0.3, 0.01])
def test_random_labels_with_high_cardinality_ids_predict_base_rate(positive_rate):
    rng = np.random.default_rng(0)
    cardinalities = {"user": 6000, "item": 900, "site": 40}
    frame = pd.DataFrame(
        {name: rng.integers(0, count, 16_000).astype(str) for name, count in cardinalities.items()}
    )
    labels = rng.random(16_000) < positive_rate
    base_rate = labels[:8000].mean()
    model = qw.QuickwoodClassifier().fit(frame[:8000], labels[:8000])
    probabilities = model.predict_proba(frame[8000:])[:, 1]
    constant_loss = log_loss(labels[8000:], np.full(8000, base_rate))
    assert log_loss(labels[8000:], probabilities) < 1.01 * constant_loss
    unseen_ids = pd.DataFrame({name: ["new"] for name in cardinalities})
    assert model.predict_proba(unseen_ids)[0, 1] == pytest.approx(base_rate, rel=0.25)


@pytest.mark.parametrize(("row_count", "cardinality"), [(1000, 15), (3000, 25)])
def test_uninformative_categorical_columns_do_not_leak_into_trials(row_count, cardinality):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(cardinality, size=(2 * row_count, 50)).astype(str))
    labels = rng.random(2 * row_count) < 0.5
    model = qw.QuickwoodClassifier().fit(frame[:row_count], labels[:row_count])
    assert log_loss(labels[row_count:], model.predict_proba(frame[row_count:])) < 0.71


def test_reused_trials_predict_with_their_training_target_encoding(monkeypatch):
    monkeypatch.setattr(ensemble, "LARGE_ROW_COUNT", 1000)
    shop_codes = np.arange(6000) % 40
    frame = pd.DataFrame({"shop": shop_codes.astype(str), "flag": np.arange(6000) // 40 % 2})
    target = 10 * ((shop_codes + frame["flag"]) % 2) + np.random.default_rng(0).normal(size=6000)
    model = qw.QuickwoodRegressor(max_crosses=0).fit(frame, target)
    assert model.score(frame, target) > 0.9


def test_large_heavy_tailed_target_is_clipped_once_and_only_for_trials(monkeypatch):
    clip_outliers = fit_context.clip_outliers
    clipped_sizes = []

    def record_clipping(values):
        clipped_sizes.append(len(values))
        return clip_outliers(values)

    monkeypatch.setattr(fit_context, "clip_outliers", record_clipping)
    monkeypatch.setattr(ensemble, "LARGE_ROW_COUNT", 1000)
    X = np.column_stack([np.arange(20_000) % 1250 == 0, np.linspace(0, 9, 20_000)])
    model = qw.QuickwoodRegressor(max_crosses=0).fit(X, X @ [1000, 1])
    assert model.predict([[1, 5]])[0] == pytest.approx(1005, rel=0.05)
    assert clipped_sizes == [20_000]


def test_ensemble_staged_predictions_converge_to_final_prediction(regressor):
    frame, target = make_mixed_data(500, seed=1)
    stages = list(regressor.staged_predict(frame))
    errors = [np.std(stage - target) for stage in stages[len(stages) // 2 :: len(stages) // 10]]
    assert len(regressor.settings_["members"]) > 1
    assert max(errors) < 1.3 * errors[-1]
    np.testing.assert_allclose(stages[-1], regressor.predict(frame))


def test_n_estimators_fixes_rounds_and_determines_learning_rate():
    frame, target = make_mixed_data(600)
    small_model = qw.QuickwoodRegressor(n_estimators=20).fit(frame, target)
    large_model = qw.QuickwoodRegressor(n_estimators=400).fit(frame, target)
    assert (small_model.n_estimators_, large_model.n_estimators_) == (20, 400)
    assert small_model.settings_["learning_rate"] > large_model.settings_["learning_rate"]


def test_eval_set_history_describes_returned_model():
    frame, target = make_mixed_data(500, seed=1)
    model = qw.QuickwoodRegressor().fit(*make_mixed_data(600), eval_set=(frame, target))
    history = model.history_["validation"]
    assert history.argmin() + 1 == model.n_estimators_ < len(history)
    assert np.mean((model.predict(frame) - target) ** 2) == pytest.approx(history.min())


def test_lower_effort_reduces_round_count(regressor):
    model = qw.QuickwoodRegressor(effort=0.1).fit(*make_mixed_data(1500))
    assert model.n_estimators_ < regressor.n_estimators_ / 3


def test_effort_is_rejected_with_other_presets():
    with pytest.raises(qw.InputError, match="effort"):
        qw.QuickwoodRegressor(effort=2, preset="gbm").fit(*make_mixed_data(50))


def test_monotone_constraint_holds_for_ensemble():
    frame, target = make_mixed_data(1500)
    model = qw.QuickwoodRegressor(monotonic_cst={"x": 1}).fit(frame, target)
    predictions = [model.predict(frame[:100].assign(x=x)) for x in np.linspace(0, 5, 30)]
    assert np.diff(predictions, axis=0).min() >= -1e-12


def test_predictions_are_insensitive_to_sample_weight_scale():
    frame, target = make_mixed_data(400)
    weight = np.random.default_rng(0).uniform(0.5, 2, 400)
    predictions = [
        qw.QuickwoodRegressor().fit(frame, target, weight * scale).predict(frame)
        for scale in (2**-20, 2**20)
    ]
    assert np.corrcoef(predictions)[0, 1] > 0.99


@pytest.mark.parametrize("outlier_index", range(2))
def test_single_target_outlier_does_not_cause_underfitting(outlier_index):
    frame, target = make_mixed_data(900)
    target[outlier_index] = 500
    model = qw.QuickwoodRegressor().fit(frame, target)
    constant_error = np.median(np.abs(target - target.mean()))
    assert np.median(np.abs(model.predict(frame) - target)) < 0.75 * constant_error


def test_sparse_and_dense_inputs_give_identical_models():
    frame, target = make_mixed_data(1200)
    X_dense = frame[["x", "y", "z"]].to_numpy() * (np.random.default_rng(0).random((1200, 3)) < 0.9)
    X_sparse = sparse.csr_array(X_dense)
    dense_model = qw.QuickwoodRegressor().fit(X_dense, target)
    sparse_model = qw.QuickwoodRegressor().fit(X_sparse, target)
    assert dense_model.settings_["arithmetic"]
    assert np.array_equal(dense_model.predict(X_dense), sparse_model.predict(X_sparse))


@pytest.mark.parametrize("row_count", [9, 60, 900])
def test_target_determined_by_category_is_recovered(row_count):
    frame = pd.DataFrame({"category": ["a", "b", "c"] * (row_count // 3)})
    model = qw.QuickwoodRegressor().fit(frame, [10, 20, 30] * (row_count // 3))
    np.testing.assert_allclose(model.predict(frame[:3]), [10, 20, 30], atol=0.2)


@pytest.mark.parametrize("row_count", [10, 200])
def test_class_with_single_row_is_retained(row_count):
    X = np.linspace(0, 1, row_count)[:, None]
    labels = np.where(X[:, 0] > 0.5, "high", "low").astype(object)
    labels[0] = "lone"
    model = qw.QuickwoodClassifier().fit(X, labels)
    assert model.predict_proba(X).shape == (row_count, 3)
    assert model.score(X, labels) >= 0.9


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "absolute_error"},
        {"loss": "huber"},
        {"loss": "poisson"},
        {"loss": "gamma"},
        {"loss": "quantile", "quantile": [0.2, 0.5, 0.8]},
        {"loss": lambda target, margins: (margins - target, np.ones(len(target)))},
        {"growth": "symmetric"},
        {"min_samples_leaf": 20, "learning_rate": 0.3, "max_depth": 4},
        {"category_splits": "partition"},
        {"interaction_cst": [["x", "y"], ["z"]]},
        {"boosting": "dart", "n_estimators": 60},
    ],
)
def test_recipe_reduces_test_error_with_each_loss_and_override(params):
    frame, target = make_mixed_data(1500)
    target = target + 10
    model = qw.QuickwoodRegressor(effort=0.5, **params).fit(frame[:1000], target[:1000])
    predictions = model.predict(frame[1000:]).reshape(500, -1).mean(axis=1)
    assert np.mean((predictions - target[1000:]) ** 2) < 0.65 * target.var()


def test_ranker_generalizes_to_unseen_queries():
    frame, target = make_mixed_data(1600)
    relevance = np.digitize(target, [2, 3, 4])
    query_ids = np.arange(1600) // 20
    model = qw.QuickwoodRanker().fit(frame[:1200], relevance[:1200], group=query_ids[:1200])
    assert model.score(frame[1200:], relevance[1200:], query_ids[1200:]) > 0.8
