"""The SHAP values of a click model are centered."""

import numpy as np

import quickwood as qw
from quickwood.objectives import logistic


def test_uninformative_column_has_shap_values_near_zero(fit_model, dataset, tmp_path):
    def add_uninformative_column(rows):
        is_set = np.random.default_rng(0).random(len(rows)) < 0.02
        return rows.assign(inert=np.where(is_set, "on", "off"))

    fit_model(add_uninformative_column(dataset.train)).save(tmp_path / "model.qw")
    model, rows = qw.load(tmp_path / "model.qw"), add_uninformative_column(dataset.test)

    def check_shap_values(rows):
        values = model.shap_values(rows)
        np.testing.assert_allclose(logistic(values.sum(axis=1)), model.predict(rows), rtol=1e-5)
        importances = dict(zip(model.columns_, np.abs(values[:, :-1]).mean(axis=0), strict=True))
        assert importances["inert"] < 0.01 < 0.1 < importances["position"]

    check_shap_values(rows[:500])
    # A higher CTR shifts the effects of all values, and their mean must follow.
    observed_rows = rows[:7000].copy()
    observed_rows.loc[::5, "click"] = 1
    model.observe(observed_rows)
    check_shap_values(rows[-500:])
