"""The metrics against scikit-learn and direct definitions."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from quickwood import InputError, metrics
from quickwood.metrics.ranking import compute_hit_metrics

ROW_COUNT = 900
RNG = np.random.default_rng(0)
WEIGHT = RNG.uniform(0.1, 3, ROW_COUNT)
BINARY_TARGET = RNG.integers(2, size=ROW_COUNT) * 1.0
PROBABILITIES = np.round(RNG.uniform(0.1, 0.9, ROW_COUNT), 1)  # rounded, so that there are ties
TARGET, PREDICTIONS = RNG.gamma(2, 3, (2, ROW_COUNT))

REFERENCE_METRICS = {
    "log_loss": sklearn_metrics.log_loss,
    "error_rate": lambda y, p, **options: sklearn_metrics.zero_one_loss(y, p > 0.5, **options),
    "auc": sklearn_metrics.roc_auc_score,
    "squared_error": sklearn_metrics.mean_squared_error,
    "rmse": sklearn_metrics.root_mean_squared_error,
    "absolute_error": sklearn_metrics.mean_absolute_error,
}


@pytest.mark.parametrize("name", metrics.METRICS)
def test_registered_metric_matches_scikit_learn(name):
    actual = metrics.METRICS[name].compute(BINARY_TARGET, PROBABILITIES, WEIGHT)
    expected = REFERENCE_METRICS[name](BINARY_TARGET, PROBABILITIES, sample_weight=WEIGHT)
    assert actual == pytest.approx(expected)


def test_pinball_loss_matches_scikit_learn():
    expected = sklearn_metrics.mean_pinball_loss(
        TARGET, PREDICTIONS, alpha=0.3, sample_weight=WEIGHT
    )
    assert metrics.compute_pinball_loss(TARGET, PREDICTIONS, WEIGHT, 0.3) == pytest.approx(expected)


@pytest.mark.parametrize("power", [1, 1.3, 2])
def test_tweedie_deviance_matches_scikit_learn(power):
    expected = sklearn_metrics.mean_tweedie_deviance(
        TARGET, PREDICTIONS, power=power, sample_weight=WEIGHT
    )
    actual = metrics.compute_tweedie_deviance(TARGET, PREDICTIONS, WEIGHT, power)
    assert actual == pytest.approx(expected)


def test_mean_ndcg_matches_scikit_learn():
    rng = np.random.default_rng(1)
    group = rng.integers(3, size=ROW_COUNT)
    relevance = rng.integers(4, size=ROW_COUNT) * 1.0
    query_ndcgs = [
        sklearn_metrics.ndcg_score([2 ** relevance[mask] - 1], [PREDICTIONS[mask]], k=10)
        for mask in (group == query for query in range(3))
    ]
    scorer = metrics.create_ndcg_scorer(metrics.QueryGroups(group, relevance), 10)
    assert scorer(PREDICTIONS) == pytest.approx(np.mean(query_ndcgs))


def test_ndcg_averages_the_gains_of_tied_scores():
    relevance = np.array([3.0, 2, 1, 0, 0, 0])
    scores = np.array([1.0, 0, 1, 1, 0, 0])
    scorer = metrics.create_ndcg_scorer(metrics.QueryGroups(np.zeros(6, int), relevance), 4)
    expected = sklearn_metrics.ndcg_score([2**relevance - 1], [scores], k=4)
    assert scorer(scores) == pytest.approx(expected)


def test_hit_metrics_count_unretrieved_items_and_ignore_ranks_after_k():
    is_relevant = np.array([False, True, True, True, False, False])
    actual = compute_hit_metrics(is_relevant, np.array([0, 4, 4, 6]), np.array([5, 1, 2]), k=3)
    discounts = 1 / np.log2([2, 3, 4])
    np.testing.assert_allclose(actual["ndcg"], [discounts[1:].sum() / discounts.sum(), 0, 0])
    np.testing.assert_allclose(actual["recall"], [2 / 5, 0, 0])
    np.testing.assert_allclose(actual["map"], [(1 / 2 + 2 / 3) / 3, 0, 0])
    np.testing.assert_array_equal(actual["hit_rate"], [True, False, False])


@pytest.mark.parametrize(
    ("eval_metric", "is_multiclass", "message"),
    [
        ("auc", False, "eval_metric='auc' cannot score.*from 0 to 1"),
        ("rmse", True, "eval_metric='rmse' cannot score.*more than two classes"),
        ("ndcg@5", False, "eval_metric must be.*got 'ndcg@5'"),
    ],
)
def test_select_metric_rejects_an_inapplicable_metric(eval_metric, is_multiclass, message):
    default_metric = metrics.METRICS["squared_error"]
    with pytest.raises(InputError, match=message):
        metrics.select_metric(
            eval_metric, default_metric, TARGET, is_multiclass=is_multiclass, has_groups=False
        )
