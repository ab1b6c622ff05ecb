"""Each objective reaches the minimum of its loss, and rejects invalid labels."""

import lightgbm
import numpy as np
import pytest
from scipy import optimize

from quickwood import InputError
from quickwood.boosting import BoostingParams, Dataset, train_booster

# The only feature is a group index, so a tree can fit each group's optimal constant.
ROW_COUNT = 900
RNG = np.random.default_rng(0)
GROUP = RNG.integers(3, size=ROW_COUNT)
X = GROUP[:, None] * 1.0
X_BY_GROUP = np.arange(3.0)[:, None]
WEIGHT = RNG.uniform(0.1, 3, ROW_COUNT)
POSITIVE_TARGET = RNG.gamma(2, 1 + GROUP**2)
COUNT_TARGET = np.round(POSITIVE_TARGET)
FRACTION_TARGET = RNG.beta(1 + GROUP, 2)

# For each loss, a valid target and the loss of prediction `p`, up to constants.
LOSSES = {
    "squared_error": (POSITIVE_TARGET, lambda y, p: (y - p) ** 2),
    "absolute_error": (POSITIVE_TARGET, lambda y, p: abs(y - p)),
    "quantile": (POSITIVE_TARGET, lambda y, p: np.maximum(0.8 * (y - p), 0.2 * (p - y))),
    "huber": (
        POSITIVE_TARGET,
        lambda y, p: np.where(abs(y - p) < 1, (y - p) ** 2 / 2, abs(y - p) - 0.5),
    ),
    "poisson": (COUNT_TARGET, lambda y, p: p - y * np.log(p)),
    "gamma": (POSITIVE_TARGET, lambda y, p: y / p + np.log(p)),
    "tweedie": (COUNT_TARGET, lambda y, p: y / np.sqrt(p) + np.sqrt(p)),
    "log_loss": (FRACTION_TARGET, lambda y, p: -y * np.log(p) - (1 - y) * np.log1p(-p)),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_boosting_converges_to_the_loss_minimum_of_each_group(loss):
    y, compute_loss = LOSSES[loss]
    params = BoostingParams(loss=loss, quantile=0.8, huber_delta=1, learning_rate=0.5)
    booster = train_booster(params, Dataset(X, y, WEIGHT), Dataset(X, y, WEIGHT))
    for group, prediction in enumerate(booster.predict(X_BY_GROUP)):
        in_group = group == GROUP
        optimum = optimize.minimize_scalar(
            lambda p, mask=in_group: WEIGHT[mask] @ compute_loss(y[mask], p),
            bounds=(1e-3, y.max()),
            method="bounded",
        )
        assert prediction == pytest.approx(optimum.x, rel=2e-3)
    history = booster.eval_history["validation"]
    assert history[-1] < history[0]


@pytest.mark.parametrize("vector_leaves", [False, True])
def test_softmax_converges_to_the_class_frequencies_of_each_group(vector_leaves):
    y = np.digitize(FRACTION_TARGET, [0.25, 0.5, 0.7])
    params = BoostingParams(
        loss="log_loss", classes=4, learning_rate=0.5, vector_leaves=vector_leaves
    )
    actual = train_booster(params, Dataset(X, y, WEIGHT)).predict(X_BY_GROUP)
    class_weights = np.bincount(4 * GROUP + y, WEIGHT).reshape(3, 4)
    expected = class_weights / class_weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("newton_steps", "should_converge"), [(1, False), (10, True)])
def test_multiple_newton_steps_converge_within_one_tree(newton_steps, should_converge):
    y = np.random.default_rng(1).random(ROW_COUNT) < np.array([0.03, 0.5, 0.95])[GROUP]
    positive_rates = np.bincount(GROUP, y) / np.bincount(GROUP)
    params = BoostingParams(
        loss="log_loss", n_estimators=1, learning_rate=1, newton_steps=newton_steps
    )
    actual = train_booster(params, Dataset(X, y * 1.0)).predict(X_BY_GROUP)
    assert np.allclose(actual, positive_rates, atol=1e-3) == should_converge


def test_multiple_quantiles_have_nominal_coverage_and_do_not_cross():
    rng = np.random.default_rng(1)
    features = rng.random((12_000, 3))
    y = 3 * features[:, 0] + rng.normal(size=12_000) * (0.1 + features[:, 1])
    levels = [0.1, 0.5, 0.51, 0.9]
    params = BoostingParams(loss="quantile", quantile=levels, max_leaves=6, min_samples_leaf=100)
    quantiles = train_booster(params, Dataset(features[:8000], y[:8000])).predict(features[8000:])
    assert (np.diff(quantiles, axis=1) >= 0).all()
    np.testing.assert_allclose((y[8000:, None] < quantiles).mean(axis=0), levels, atol=0.03)


@pytest.mark.parametrize("loss", ["poisson", "log_loss", "squared_error"])
def test_margins_plus_offset_equal_the_margins_of_a_fit_without_offset(loss):
    y, offset = LOSSES[loss][0], GROUP - 1.0
    params = BoostingParams(loss=loss, learning_rate=0.5)
    expected = train_booster(params, Dataset(X, y)).predict_raw(X)
    actual = train_booster(params, Dataset(X, y, offset=offset)).predict_raw(X) + offset
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_custom_squared_error_matches_the_built_in_loss():
    def compute_derivatives(target, margins):
        return margins - target, np.ones(len(target))

    dataset = Dataset(X, POSITIVE_TARGET - np.average(POSITIVE_TARGET, weights=WEIGHT), WEIGHT)
    custom = train_booster(BoostingParams(loss=compute_derivatives), dataset)
    built_in = train_booster(BoostingParams(loss="squared_error"), dataset)
    np.testing.assert_allclose(custom.predict(X), built_in.predict(X), atol=1e-3)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("poisson", -POSITIVE_TARGET, "0 or more.*got values from -"),
        ("gamma", POSITIVE_TARGET * GROUP, "above 0"),
        ("log_loss", POSITIVE_TARGET, "from 0 to 1"),
        ("hinge", FRACTION_TARGET, "loss must be one of"),
        ("lambdarank", FRACTION_TARGET, "query"),
        (lambda y, margins: y, FRACTION_TARGET, "gradients and hessians.*got ndarray"),
        (lambda y, margins: (y, y[1:]), FRACTION_TARGET, "gradients and hessians.*got shapes"),
        (lambda y, margins: (y * np.nan, y), FRACTION_TARGET, "no longer finite"),
    ],
)
def test_invalid_loss_or_target_raises_input_error(loss, y, message):
    with pytest.raises(InputError, match=message):
        train_booster(BoostingParams(loss=loss), Dataset(X, y))


def test_lambdarank_predictions_match_lightgbm():
    rng = np.random.default_rng(2)
    query_sizes = [1, 2, 17, 45, 200] * 6
    features = rng.integers(4, size=(sum(query_sizes), 1)) * 1.0
    relevance = rng.binomial(3, 0.1 + features[:, 0] / 6) * 1.0
    offset = rng.normal(size=len(relevance))
    reference = lightgbm.LGBMRanker(n_estimators=3, verbose=-1, n_jobs=1)
    reference.fit(features, relevance, group=query_sizes, init_score=offset)
    group = np.repeat(np.arange(len(query_sizes)), query_sizes)
    dataset = Dataset(features, relevance, offset=offset, group=group)
    booster = train_booster(BoostingParams(loss="lambdarank", n_estimators=3), dataset)
    np.testing.assert_allclose(booster.predict(features), reference.predict(features), atol=2e-3)
