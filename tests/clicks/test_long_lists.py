"""List columns with many tags per row."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import quickwood as qw


def create_tagged_log(tags_per_row):
    """Return a log whose CTR is 0.9 with one of the rarer tags, and 0.1 without it."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3 * tags_per_row, (3000, tags_per_row))
    has_signal = rng.random(3000) < 0.2
    tags = [
        [f"t{code}" for code in row] + ["z"] * int(flag)
        for row, flag in zip(codes, has_signal, strict=True)
    ]
    clicks = rng.random(3000) < np.where(has_signal, 0.9, 0.1)
    return pd.DataFrame({"tags": tags, "time": np.arange(3000), "click": clicks})


def fit_click_model(log, **params):
    return qw.ClickModel("click", time="time", n_jobs=1, **params).fit(log)


def test_every_tag_of_a_long_list_is_read():
    log = create_tagged_log(30)
    assert roc_auc_score(log.click[2400:], fit_click_model(log[:2400]).predict(log[2400:])) > 0.78


def test_most_predictive_tags_of_a_very_long_list_are_read(tmp_path):
    log = create_tagged_log(150)
    with pytest.warns(UserWarning, match="'tags' has 2,400 lists of more than 64 tags"):
        fit_click_model(log[:2400]).save(tmp_path / "model.qw")
    probabilities = qw.load(tmp_path / "model.qw").predict(log[2400:])
    assert roc_auc_score(log.click[2400:], probabilities) > 0.78


def test_list_longer_than_in_training_keeps_its_predictive_tag():
    model = fit_click_model(create_tagged_log(3))
    with pytest.warns(UserWarning, match="more tags than any in training"):
        [probability] = model.predict([{"time": 3000, "tags": [*(f"t{n}" for n in range(9)), "z"]}])
    assert probability > 0.6


def test_declared_cross_of_two_long_lists_is_truncated_with_a_warning():
    log = create_tagged_log(30)[:600]
    with pytest.warns(UserWarning, match="only the 16 most predictive tags"):
        model = fit_click_model(
            log.assign(other=list(log.tags[::-1])), counters=[("tags", "other")]
        )
    assert "rate of tags x other" in model.feature_sources_


def test_max_keys_below_the_values_of_one_event_is_refused():
    log = create_tagged_log(30)[:600]
    with pytest.raises(qw.InputError, match=r"max_keys must be at least .* got 1,000"):
        fit_click_model(log.assign(a=log.tags), counters=[("tags", "a")], max_keys=1000)
