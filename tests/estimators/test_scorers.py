"""A scikit-learn scorer as `eval_metric` receives class labels."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score, get_scorer, make_scorer

import quickwood as qw


@pytest.mark.parametrize(
    ("labels", "scorer"),
    [
        (["ham", "spam"], make_scorer(f1_score, pos_label="spam")),
        (["spam", "ham"], make_scorer(f1_score, pos_label="ham")),
        (
            ["spam", "ham"],
            make_scorer(average_precision_score, response_method="predict_proba", pos_label="ham"),
        ),
        ([2, 1], get_scorer("f1")),  # pos_label=1 is the class with index 0
    ],
)
def test_scorer_gives_the_same_value_as_on_the_fitted_model(labels, scorer, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 2))
    y = np.take(labels, (X[:, 0] + rng.normal(size=800) > 0.7).astype(int))
    model = qw.QuickwoodClassifier(preset="lightgbm", n_estimators=20, eval_metric=scorer, n_jobs=1)
    model.fit(X[:500], y[:500], eval_set=(X[500:], y[500:]))
    model.save(tmp_path / "model.qw")
    scores = qw.load(tmp_path / "model.qw").history_["validation"]
    assert scores[-1] == pytest.approx(scorer(model, X[500:], y[500:]))
