"""Serving a multi-label classifier."""

import numpy as np

import quickwood as qw


def test_predictions_are_named_after_the_labels(start_server, tmp_path):
    sizes = np.arange(100.0)
    table = {"size": sizes, "small": sizes < 30, "large": sizes > 70}
    model = qw.QuickwoodClassifier(preset="xgboost", n_estimators=5, n_jobs=1)
    model.fit(table, ["small", "large"]).save(tmp_path / "model")
    rows = [{"size": 90}]
    response = start_server(tmp_path / "model").client.post("/predict", json={"rows": rows})
    small, large = model.predict_proba(rows)[0]
    assert response.json()["predictions"] == [
        {
            "prediction_small": False,
            "prediction_large": True,
            "probability_small": small,
            "probability_large": large,
        }
    ]
