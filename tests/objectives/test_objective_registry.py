"""Adding a loss as docs/extending.md describes, and compiling formulas for scalars."""

import math

import numba
import numpy as np
import pytest

import quickwood as qw
from quickwood.boosting import BoostingParams
from quickwood.metrics import RowMetric
from quickwood.objectives import (
    OBJECTIVES,
    Labels,
    PointwiseObjective,
    create_objective,
    primitives,
)
from quickwood.objectives.primitives import ones_like, to_float32, where

EXPECTILE = 0.9


def compute_expectile_loss(target, prediction, weight):
    errors = target - prediction
    return np.average(np.where(errors < 0, 1 - EXPECTILE, EXPECTILE) * errors**2, weights=weight)


class ExpectileObjective(PointwiseObjective):
    default_metric = RowMetric("expectile", compute_expectile_loss)

    @staticmethod
    def compute_derivatives(margin, target, parameter):
        hessian = where(margin > target, ones_like(margin) * (1 - EXPECTILE), EXPECTILE)
        return to_float32(margin - target) * hessian, hessian


def test_registered_loss_trains_evaluates_and_loads_without_the_registry(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(2000, 1)) * 1.0
    y = rng.normal(3 * X[:, 0], 1 + X[:, 0])
    model = qw.QuickwoodRegressor(preset="lightgbm", loss="expectile", learning_rate=0.5)
    results = []
    with monkeypatch.context() as patch:
        patch.setitem(OBJECTIVES, "expectile", ExpectileObjective)
        model.fit(X, y, eval_set=(X, y), callbacks=[results.append])

    predictions = model.predict(X)
    errors = y - predictions
    gradients = np.where(errors < 0, 1 - EXPECTILE, EXPECTILE) * errors
    np.testing.assert_allclose(np.bincount(X[:, 0].astype(int), gradients), 0, atol=0.5)
    assert results[-1].metric == "expectile"
    expected_loss = compute_expectile_loss(y, predictions, None)
    assert results[-1].scores["validation"] == pytest.approx(expected_loss)
    model.save(tmp_path / "model.qw")
    np.testing.assert_array_equal(qw.load(tmp_path / "model.qw").predict(X), predictions)


# A CUDA kernel would bind device functions with the same bodies.
SCALAR_PRIMITIVES = {
    primitives.to_float32: numba.njit(lambda value: np.float32(value)),
    primitives.ones_like: numba.njit(lambda value: np.float32(1)),
    primitives.absolute: abs,
    primitives.minimum: min,
    primitives.maximum: max,
    primitives.where: numba.njit(lambda condition, first, second: first if condition else second),
    primitives.exp: math.exp,
}


@pytest.mark.parametrize(
    "options",
    [
        *({"loss": loss} for loss in ("squared_error", "quantile", "huber", "tweedie", "log_loss")),
        {"loss": "log_loss", "classes": 2, "boosting": "forest"},
    ],
    ids=str,
)
def test_pointwise_formula_compiled_for_scalars_matches_numpy(options):
    rng = np.random.default_rng(0)
    margins = rng.normal(size=20)
    labels = Labels(rng.integers(2, size=(20, 1)) * 1.0)
    objective = create_objective(BoostingParams(**options), labels)
    formula = primitives.bind_primitives(objective.compute_derivatives, SCALAR_PRIMITIVES)
    compute_derivatives = numba.njit(formula)
    actual = [
        compute_derivatives(margin, target, objective.parameters[0])
        for margin, target in zip(margins, labels.target, strict=True)
    ]
    expected = objective.compute_gradients(labels, margins)
    np.testing.assert_allclose(np.transpose(actual), expected, atol=1e-6)
