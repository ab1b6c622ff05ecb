"""Weights, downsampled logs, monotone constraints, ignored columns and `eval_set`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import quickwood as qw
from quickwood.clicks import replay

TRAINING_END = 25_000


@pytest.fixture(scope="module")
def log(funnel):
    return funnel.log.drop(columns=["purchase", "impression_id"])


@pytest.fixture(scope="module")
def create_model(funnel):
    return lambda target="click", **params: qw.ClickModel(target, **{**funnel.roles, **params})


def downsample_negatives(rows, rate):
    return rows[(rows.click == 1) | (np.random.default_rng(1).random(len(rows)) < rate)]


def compute_calibration(model, funnel, rows=slice(-5000, None)):
    """Return the mean prediction of each outcome over the mean of its true probability."""
    means = np.atleast_1d(model.predict(funnel.log[rows]).mean(axis=0))
    return means / funnel.probabilities[rows].mean(axis=0)[: len(means)]


@pytest.mark.parametrize("target", ["click", ["click", "purchase"]])
def test_downsampled_log_is_calibrated_before_and_after_unsampled_traffic(
    create_model, funnel, target, tmp_path
):
    model = create_model(target, negative_sampling_rate=0.2, event_id="impression_id")
    log = funnel.log if isinstance(target, list) else funnel.log.drop(columns="purchase")
    model.fit(downsample_negatives(log[:TRAINING_END], 0.2)).save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    assert compute_calibration(model, funnel) == pytest.approx(1, abs=0.08)
    metrics = model.evaluate(log[TRAINING_END:], replay=True)
    assert metrics["calibration"] == pytest.approx(1, abs=0.05)
    assert 0.8 < metrics["normalised_entropy"] < 0.95

    model.observe(log[TRAINING_END - 10_000 : -5000])  # overlaps the period of the sampled log
    assert compute_calibration(model, funnel) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("uses_mini_batches", [False, True])
def test_inverse_probability_weights_undo_sampling(
    create_model, funnel, log, uses_mini_batches, monkeypatch
):
    if uses_mini_batches:
        monkeypatch.setattr(replay, "MIN_MINI_BATCH_LOG_EVENTS", 1000)
        monkeypatch.setattr(replay, "RETAINED_EVENT_COUNT", 1000)
    # Only the odd items are sampled, which no intercept can correct.
    rows = log[:TRAINING_END]
    rates = np.where((rows.click == 0) & (rows.item_id % 2 == 1), 0.2, 1)
    is_kept = np.random.default_rng(1).random(len(rows)) < rates
    model = create_model(weight="w").fit(rows.assign(w=1 / rates)[is_kept])
    assert "w" not in model.columns_
    for observed_rows in (log[:0], log[TRAINING_END:-5000]):
        model.observe(observed_rows)
        for parity in (0, 1):
            is_selected = (log.item_id % 2 == parity) & (log.index >= len(log) - 5000)
            assert compute_calibration(model, funnel, is_selected) == pytest.approx(1, abs=0.08)


def test_constant_weights_and_rows_of_zero_weight_have_no_effect(create_model, log):
    rows, test_rows = log[:4000], log[5000:5200]
    expected = create_model().fit(rows)
    bot_rows = log[:4000:4].assign(click=1, w=0.0)
    actual = create_model(weight="w").fit(pd.concat([rows.assign(w=0.003), bot_rows]))
    expected.observe(log[4000:5000])
    actual.observe(pd.concat([log[4000:5000].assign(w=0.003), log[4000:5000].assign(click=1, w=0)]))
    np.testing.assert_allclose(actual.predict(test_rows), expected.predict(test_rows), rtol=1e-5)
    with pytest.raises(qw.InputError, match="column 'w': a weight is negative"):
        actual.observe(test_rows.assign(w=-1))


@pytest.mark.parametrize("direction", [1, -1])
def test_predictions_are_monotone_in_a_constrained_column(create_model, funnel, direction):
    log = funnel.log.drop(columns="impression_id").assign(bid=direction * funnel.log.bid)
    model = create_model(["click", "purchase"], monotonic_cst={"bid": direction}).fit(log[:10_000])
    model.observe(log[10_000:12_000])
    bids = direction * np.linspace(0, 4, 60)
    rows = log[12_000:12_050].loc[lambda rows: rows.index.repeat(len(bids))]
    predictions = model.predict(rows.assign(bid=np.tile(bids, 50))).reshape(50, len(bids), 2)
    assert np.diff(predictions, axis=1).min() >= 0
    assert (predictions[:, -1, 0] > 1.1 * predictions[:, 0, 0]).all()
    assert [name for name, sources in model.feature_sources_.items() if "bid" in sources] == ["bid"]


def test_ignored_columns_are_not_features(create_model, log):
    rows, items = log[:3000], pd.DataFrame({"item_id": range(40), "size": np.arange(40) % 3})
    expected = create_model().fit(rows, items=items)
    model = create_model(ignore=["revenue", "cost"])
    model.fit(rows.assign(revenue=rows.click), items=items.assign(cost=1.5 * items.item_id))
    np.testing.assert_array_equal(model.predict(log[3000:3100]), expected.predict(log[3000:3100]))
    model.observe(items={"item_id": [1], "cost": [2.0]})
    candidates = {"item_id": [1, 2], "revenue": [0, 1]}
    assert len(model.rank("user-0001", candidates, {"timestamp": "now"})) == 2


@pytest.mark.parametrize("is_eval_set_sampled", [False, True])
def test_eval_set_calibrates_and_is_not_counted(create_model, log, is_eval_set_sampled):
    rows, eval_rows = downsample_negatives(log[:10_000], 0.3), log[10_000:16_000]
    if is_eval_set_sampled:
        eval_rows = downsample_negatives(eval_rows, 0.3)
    model = create_model(negative_sampling_rate=0.3).fit(rows, eval_set=eval_rows)
    assert model.evaluate(log[16_000:22_000])["calibration"] == pytest.approx(1, abs=0.08)
    assert model.observe(eval_rows)["counted"] == len(eval_rows)


def test_eval_set_decides_early_stopping(create_model, log):
    def compute_bid_effect(eval_rows):
        model = create_model(monotonic_cst={"bid": 1}).fit(log[:8000], eval_set=eval_rows)
        return np.ptp(model.predict(log.iloc[[12_000] * 2].assign(bid=[0.1, 3])))

    eval_rows = log[8000:12_000]
    assert compute_bid_effect(eval_rows) > 0.03
    assert compute_bid_effect(eval_rows.assign(bid=3.1 - eval_rows.bid)) == 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"weight": "w"}, "no column 'w'"),
        ({"negative_sampling_rate": 0}, "negative_sampling_rate"),
        ({"ignore": ["revenue"]}, "ignore.*no column 'revenue'"),
        ({"ignore": "user_id"}, "ignore names 'user_id', which is the user column"),
        ({"monotonic_cst": {"bid": 2}}, "monotonic_cst must map"),
        ({"monotonic_cst": {"price": 1}}, "monotonic_cst.*no column 'price'"),
        ({"monotonic_cst": {"site": 1}}, "not a numeric column"),
        ({"monotonic_cst": {"bid": 1}, "counters": [("site", "bid")]}, "both monotonic_cst and"),
    ],
)
def test_invalid_controls_are_rejected(create_model, log, params, message):
    with pytest.raises(qw.InputError, match=message):
        create_model(**params).fit(log[:500].assign(site="a"))


def test_model_without_time_does_not_score_training_rows_with_their_labels():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(1500, size=9000) for name in ("user_id", "item_id")}
    effects = rng.normal(0, 1, 1500)
    probabilities = 1 / (1 + np.exp(-effects[columns["user_id"]]))
    log = pd.DataFrame(columns).assign(click=rng.random(9000) < probabilities)
    rows, test_rows = log[:6000], log[6000:]
    model = qw.ClickModel("click", user="user_id", item="item_id", n_jobs=1).fit(rows)
    test_metrics = model.evaluate(test_rows)
    assert (test_metrics["counters"], test_metrics["overlapping_rows"]) == ("frozen", 0)
    for scored_rows in (rows, rows[::3]):
        metrics = model.evaluate(scored_rows)
        assert metrics["counters"] == "rebuilt"
        assert metrics["auc"] < test_metrics["auc"] + 0.02
    with pytest.warns(UserWarning, match="of the 4,000 rows are training rows"):
        metrics = model.evaluate(log[5000:])
    assert metrics["overlapping_rows"] == pytest.approx(1000, abs=30)
    # A part of the log is scored row by row, whatever its labels are.
    part_predictions = model.predict(rows[:500])
    np.testing.assert_array_equal(model.predict(rows[:500].assign(click=0)), part_predictions)
    assert model.predict(rows[:1].drop(columns="click")) == part_predictions[0]
    predictions = model.predict(rows)
    assert roc_auc_score(rows.click, predictions) == pytest.approx(model.evaluate(rows)["auc"])
    log_odds = np.log(predictions / (1 - predictions))
    np.testing.assert_allclose(model.shap_values(rows).sum(axis=1), log_odds, atol=1e-4)


def test_rank_remembers_the_attributes_of_the_latest_event(create_model, log):
    log = log.assign(price=log.item_id * 0.5)
    model = create_model(monotonic_cst={"price": -1}).fit(log[:3000])
    newer_row, older_row = log[3100:3101], log[3000:3001]
    model.observe(newer_row.assign(item_id=7, price=100.0))
    model.observe(older_row.assign(item_id=7, price=50.0))
    ranking = model.rank("user-0001", context={"timestamp": "now"}, where={"price": {"min": 99}})
    assert ranking["item"].to_pylist() == [7]


def test_evaluate_weights_rows_like_repeats(create_model, log):
    log = log.assign(weight=1 + 2 * log.click + log.item_id % 2)
    model = create_model(weight="weight").fit(log[:5000])
    rows = log[5000:8000]
    repeated_rows = rows.loc[rows.index.repeat(rows.weight)].drop(columns="weight")
    actual, expected = (model.evaluate(table, by="item_id") for table in (rows, repeated_rows))
    assert (actual["rows"], actual["clicks"]) == (len(rows), rows.click.sum())
    for name in ("log_loss", "auc", "user_auc", "normalised_entropy", "calibration"):
        assert actual[name] == pytest.approx(expected[name])
        assert actual["by"]["item_id"][0][name] == pytest.approx(expected["by"]["item_id"][0][name])


def test_eval_set_rejects_the_pairs_of_an_estimator(create_model, log):
    pair = log[2000:3000].drop(columns="click"), log.click[2000:3000]
    for eval_set in (pair, [pair]):
        with pytest.raises(qw.InputError, match="eval_set must be one table"):
            create_model().fit(log[:2000], eval_set=eval_set)
