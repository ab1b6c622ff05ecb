"""`ClickModel.rank`: agreement with `predict`, candidates, defaults and input validation."""

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.clicks import candidates

TIMESTAMP = "2026-02-03 19:30:00"


def get_scores_by_item(ranked):
    return dict(zip(ranked["item"].to_pylist(), ranked["score"].to_pylist(), strict=True))


def predict_by_item(model, item_ids, **columns):
    """Return the result of `predict` for each item at the top position."""
    rows = {"item_id": item_ids, "position": 1, "timestamp": TIMESTAMP, **columns}
    return dict(zip(item_ids, model.predict(rows), strict=True))


@pytest.mark.parametrize("user", ["u7", "cold_user", None])
def test_rank_scores_equal_predict_at_the_top_position(model, dataset, user):
    ranked = model.rank(user, context={"device": "ios", "timestamp": TIMESTAMP}, k=10_000)
    assert ranked.column_names == ["user", "item", "rank", "score"]
    assert ranked["rank"].to_pylist() == list(range(1, len(dataset.items) + 1))
    assert (np.diff(ranked["score"]) <= 0).all()
    expected = predict_by_item(model, list(dataset.items.item_id), user_id=user, device="ios")
    assert get_scores_by_item(ranked) == expected


def test_position_bias_is_learned_and_constant_in_rank(model, dataset):
    top_ctr = model.predict(dataset.test.assign(position=1)).mean()
    bottom_ctr = model.predict(dataset.test.assign(position=5)).mean()
    assert top_ctr > 1.5 * bottom_ctr
    items = {"item_id": ["i1", "i2", "i3"], "position": [5, 1, 3]}
    assert model.rank("u1", items).equals(model.rank("u1", items["item_id"]))


def test_rank_accepts_unseen_duplicate_and_empty_candidates(model):
    assert set(get_scores_by_item(model.rank("u1", ["i1", "new"]))) == {"i1", "new"}
    assert len(model.rank("u1", ["i1", "i2", "i1"])) == 2
    assert model.rank("u1", "i2").equals(model.rank("u1", {"i2"}))
    ranked = model.rank("u1", np.array(["i1", "i2"]))
    assert ranked.equals(model.rank("u1", pd.Series(["i2", "i1"])))
    assert len(model.rank("u1", [])) == 0


def test_rank_uses_the_latest_attributes_of_a_denormalized_log(fit_model, dataset):
    log = dataset.train.merge(dataset.items).merge(dataset.users)
    log["bid"] = np.random.default_rng(0).random(len(log)) + log.click * 0.2
    model = fit_model(log, users=None, items=None, trusted_features="bid")
    items = dataset.items[:20]
    item_ids = list(items.item_id)
    columns = {
        "user_id": "u4",
        "age": dataset.users.age[3],
        "device": "ios",
        "genres": items.genres,
    }
    context = {"device": "ios", "timestamp": TIMESTAMP}

    ranked = model.rank("u4", item_ids, context | {"bid": 0.9}, k=20)
    expected = predict_by_item(model, item_ids, **columns, price=items.price, bid=0.9)
    assert get_scores_by_item(ranked) == expected

    bids = np.linspace(0, 1.2, 20)
    candidate_table = pd.DataFrame({"item_id": item_ids, "bid": bids, "price": 3})
    ranked = model.rank("u4", candidate_table, context, k=20)
    assert get_scores_by_item(ranked) == predict_by_item(
        model, item_ids, **columns, price=3, bid=bids
    )


def test_rank_preserves_the_integer_type_of_ids(fit_model, dataset):
    ids = {name: dataset.train[name].str[1:].astype(int) for name in ("user_id", "item_id")}
    model = fit_model(dataset.train.assign(**ids), users=None, items=None)
    assert model.rank("7", ["3", 4.0])["item"].to_pylist() in ([3, 4], [4, 3])
    assert get_scores_by_item(model.rank("7")) == get_scores_by_item(model.rank(np.int64(7)))


def test_large_catalog_uses_candidate_generation(fit_model, model, dataset, monkeypatch, tmp_path):
    monkeypatch.setattr(candidates, "MAX_EXHAUSTIVE_ITEM_COUNT", 50)
    monkeypatch.setattr(candidates, "CANDIDATE_COUNT", 40)
    retrieval_model = fit_model(label_delay="30m")
    for user in ("u1", "cold_user"):
        exhaustive_scores = get_scores_by_item(model.rank(user, k=100))
        top_scores = get_scores_by_item(retrieval_model.rank(user, k=5))
        assert top_scores.items() <= exhaustive_scores.items()
        assert len(set(top_scores) & set(list(exhaustive_scores)[:10])) >= 3
    retrieved_scores = get_scores_by_item(retrieval_model.rank("u1", k=39))
    assert retrieved_scores != get_scores_by_item(model.rank("u1", k=39))
    assert len(retrieval_model.rank("u1", k=100)) == 100

    retrieval_model.observe(
        dataset.test[:300].assign(user_id="new_user", item_id="new_item", click=1)
    )
    retrieval_model.save(tmp_path / "model.qw")
    assert qw.load(tmp_path / "model.qw").rank("new_user")["item"][0].as_py() == "new_item"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"context": {"devcie": "ios"}}, "no column 'devcie'"),
        ({"context": {"price": "cheap"}}, "context 'price'"),
        ({"context": {"device": ["ios", "android"]}}, "context 'device'"),
        ({"context": {"item_id": "i1"}}, "argument of rank"),
        ({"context": "ios"}, "context must"),
        ({"items": {"id": ["i1"]}}, "no column 'item_id'"),
        ({"items": ["i1", None]}, "must not contain missing ids"),
    ],
)
def test_invalid_request_raises_a_descriptive_error(model, arguments, message):
    with pytest.raises(qw.InputError, match=message):
        model.rank("u1", **arguments)
