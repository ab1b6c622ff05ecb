"""Content vectors, cold items, updates of the side tables, and evaluation by segment."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.recommender.cold_item_features import mark_cold_items
from quickwood.recommender.content_features import compute_content_similarities
from quickwood.recommender.exploration import (
    estimate_new_fraction,
    fit_max_score_gap,
    promote_best_candidates,
)
from quickwood.retrieval.csr import CsrMatrix

pytestmark = pytest.mark.filterwarnings("ignore:.*(ranker|too few):UserWarning")

ITEM_COUNT, TOPIC_COUNT, USER_COUNT = 900, 45, 500
COLD_ITEM_START = 810
TOPICS = np.arange(ITEM_COUNT) % TOPIC_COUNT


def create_items(column):
    """Return an items table in which only `column` identifies an item's topic."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(TOPIC_COUNT, 64))[TOPICS] + rng.normal(size=(ITEM_COUNT, 64))
    columns = {
        "title": [f"The Topic{topic}-set, no. {item}" for item, topic in enumerate(TOPICS)],
        "vector": list(vectors),
    }
    colors = rng.choice(["red", "green", "blue"], ITEM_COUNT)
    return pd.DataFrame({"item": range(ITEM_COUNT), column: columns[column], "color": colors})


@cache
def simulate_log():
    """Return training events without the cold items, and test events. A user has one topic."""
    rng = np.random.default_rng(0)
    users = rng.integers(USER_COUNT, size=6000)
    items = users % TOPIC_COUNT + TOPIC_COUNT * rng.integers(ITEM_COUNT // TOPIC_COUNT, size=6000)
    events = pd.DataFrame(
        {"user": users, "item": items, "time": pd.to_datetime(range(6000), unit="h")}
    )
    return events[:5000].query("item < @COLD_ITEM_START"), events[5000:]


@cache
def fit_model(column):
    """Fit with half of the cold items, and return the model before and after it gets the others."""
    items = create_items(column)
    model = qw.Recommender("user", "item", "time", n_jobs=1).fit(
        simulate_log()[0], items=items[:855]
    )
    updated_model = qw.Recommender._from_record(model._fitted)
    updated_model.observe(items=items[855:])
    return model, updated_model


@pytest.mark.parametrize("column", ["title", "vector"])
def test_cold_items_are_recommended_from_their_content(column, tmp_path):
    model, test_events = fit_model(column)[1], simulate_log()[1]
    model.save(tmp_path / "model.qw")
    assert qw.load(tmp_path / "model.qw").recommend(range(50)) == model.recommend(range(50))
    metrics = model.evaluate(test_events)
    assert metrics["cold_items"]["recall"] > 5 * 10 / ITEM_COUNT
    warm_lists = model.recommend(range(USER_COUNT), allow=range(COLD_ITEM_START)).to_pandas()
    lists = model.recommend(range(USER_COUNT)).to_pandas()
    assert len(lists.merge(test_events)) > 0.98 * len(warm_lists.merge(test_events))
    for cold_rows in (lists.query("810 <= item < 855"), lists.query("item >= 855")):
        assert np.mean(cold_rows["item"] % TOPIC_COUNT == cold_rows["user"] % TOPIC_COUNT) > 0.9
    similar_items = model.find_similar_items(899, k=5)["item"].to_numpy()
    assert (similar_items % TOPIC_COUNT == TOPICS[899]).all()


def test_new_item_with_uninformative_content_gets_a_reserved_slot():
    model = qw.Recommender._from_record(fit_model("title")[0]._fitted)
    model.observe(items=[{"item": 1000 + index, "color": "red"} for index in range(20)])
    lists = model.recommend(range(USER_COUNT)).to_pandas().query("item >= 1000")
    assert 0.1 * USER_COUNT < lists["user"].nunique() < 0.35 * USER_COUNT
    assert set(lists["rank"]) == {10}


@pytest.mark.parametrize(
    ("is_cold", "expected_fraction", "expected_user_fraction"),
    [(TOPICS < 9, 0, 0), (np.random.default_rng(1).random(ITEM_COUNT) < 0.2, 0.2, 0.4)],
    ids=["unsold topics", "new items"],
)
def test_cold_items_of_fit_are_promoted_only_if_they_seem_new(
    is_cold, expected_fraction, expected_user_fraction
):
    state = fit_model("title")[1]._fitted
    codes = state.item_vocabulary.encode(np.arange(ITEM_COUNT)).astype(np.uint32)
    content = state.ranker.extractor.generator.content
    content = content.with_cold_items(np.isin(np.arange(content.item_count), codes[is_cold]))
    assert estimate_new_fraction(content) == pytest.approx(expected_fraction, abs=0.1)
    # Each of 100 users has 10 warm candidates of score 0, and a cold one of score -user / 100.
    scores = np.zeros((100, 11), np.float32)
    scores[:, -1] = -np.arange(1, 101) / 100
    items = np.tile(np.append(codes[~is_cold][:10], codes[is_cold][0]), 100)
    candidates = CsrMatrix(np.arange(101) * 11, items, scores.ravel())
    assert fit_max_score_gap(content, candidates) == pytest.approx(expected_user_fraction, abs=0.1)
    # Beyond MAX_ODDS_RATIO, only the 8 users with the smallest gaps get a cold item.
    scores[:, -1] -= 3
    expected_gap = 3.08 if expected_user_fraction else 0
    assert fit_max_score_gap(content, candidates) == pytest.approx(expected_gap)


def test_promotion_does_not_displace_a_protected_candidate():
    scores = np.tile(-np.arange(11, dtype=np.float32), 2)
    candidates = CsrMatrix(np.array([0, 11, 22]), np.arange(22, dtype=np.uint32), scores)
    promote_best_candidates(candidates, scores == -10, 5, is_protected=np.arange(22) == 9)
    assert scores[10] == -10 and scores[21] > -9


def test_cold_item_model_prefers_the_topics_whose_warm_items_are_popular():
    content = fit_model("title")[1]._fitted.ranker.extractor.generator.content
    codes = fit_model("title")[1]._fitted.item_vocabulary.encode(np.arange(ITEM_COUNT))
    popularity, is_cold = np.zeros(content.item_count), np.ones(content.item_count, bool)
    popularity[codes], is_cold[codes[:COLD_ITEM_START]] = np.where(TOPICS == 7, 50, 1), False
    content, _ = mark_cold_items(content, popularity, is_cold)
    best_items = content.cold_items[np.argsort(-content.cold_weights)[:2]]
    assert set(best_items) == set(codes[COLD_ITEM_START:][TOPICS[COLD_ITEM_START:] == 7])


def test_cold_items_do_not_fill_the_lists_of_a_small_catalog():
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=5000)
    items = users % 5 + 5 * (60 * rng.random(5000) ** 2).astype(int)
    events = pd.DataFrame(
        {"user": users, "item": items, "time": pd.to_datetime(range(5000), unit="h")}
    )
    catalog = pd.DataFrame({"item": range(330), "genre": list("abcde") * 66})
    model = qw.Recommender("user", "item", "time", n_jobs=1).fit(events, items=catalog)
    assert 0 < np.mean(model.recommend(range(300))["item"].to_numpy() >= 300) < 0.15


def test_partial_item_update_changes_filters_and_invalid_one_changes_nothing():
    model = qw.Recommender._from_record(fit_model("vector")[0]._fitted)
    model.observe(items=[{"item": 3, "color": "gold"}])
    assert model.recommend(1, where={"color": "gold"})["item"].to_pylist() == [3]
    assert model.find_similar_items(3)["item"][0].as_py() % TOPIC_COUNT == 3
    state = model._fitted
    assert model.observe(items=[]) == {"counted": 0, "duplicates": 0}
    with pytest.raises(qw.InputError, match="each embedding must have 64 values, got 2"):
        model.observe(simulate_log()[1], items=[{"item": 4, "vector": [0.5, 0.5]}])
    assert model._fitted is state


def test_observed_user_attributes_personalize_a_cold_user(get_scenario):
    model = qw.Recommender._from_record(get_scenario("returning_users").model._fitted)
    model.observe(users=[{"user": "new", "club": "c5", "age": 20 + 301 % 50}])
    assert model.recommend("new")["item"] == model.recommend("u301")["item"]


def test_content_similarities_match_dense_products():
    generator = fit_model("title")[0]._fitted.ranker.extractor.generator
    content = generator.content
    profiles = generator.build_profiles(generator.log.get_histories(np.array([1, 2])))
    items = np.arange(1, 41, dtype=np.uint32)
    candidates = CsrMatrix(np.array([0, 20, 40]), items, np.ones(40, np.float32))
    actual = compute_content_similarities(content, profiles, candidates)
    vectors = content.sparse_vectors.toarray()
    np.testing.assert_allclose(np.linalg.norm(vectors[1:], axis=1), 1, atol=1e-3)
    for row in range(2):
        latest, recent = (
            matrix.take_rows(np.array([row])) for matrix in (profiles.latest, profiles.recent)
        )
        means = [
            np.average(vectors[matrix.columns], 0, matrix.values) for matrix in (latest, recent)
        ]
        queries = np.array(
            [vectors[recent.columns[0]], *means, vectors[recent.columns].max(axis=0)]
        )
        entries = slice(20 * row, 20 * row + 20)
        for part, stop in enumerate((content.word_count, content.token_count)):
            expected = queries[:, :stop] @ vectors[items[entries], :stop].T
            np.testing.assert_allclose(actual[part, :, entries], expected, atol=1e-5)


def test_metrics_by_segment_match_a_naive_computation():
    model, (training_events, test_events) = fit_model("title")[1], simulate_log()
    test_events = test_events.assign(store=np.arange(len(test_events)) % 2)
    test_events.loc[test_events.index[:60], "user"] += 1000  # cold users
    metrics = model.evaluate(test_events, by=["color", "store", "cold", "history"])

    rows = test_events.merge(create_items("title")).merge(
        training_events[["user", "item"]].drop_duplicates(), "left", indicator=True
    )
    rows = rows.query("_merge == 'left_only'")
    lists = model.recommend(rows["user"].unique()).to_pandas()
    rows = rows.merge(lists, "left").assign(hit=lambda rows: rows["rank"].notna())
    is_cold_user = ~rows["user"].isin(training_events["user"])
    is_cold_item = ~is_cold_user & ~rows["item"].isin(training_events["item"])
    cases = [
        (metrics, ~is_cold_user),
        (metrics["cold_users"], is_cold_user),
        (metrics["cold_items"], is_cold_item),
    ]
    cases += [
        (group, rows[name] == group["group"])
        for name in ("color", "store")
        for group in metrics["by"][name]
    ]
    assert len(cases) == 8
    for actual, is_selected in cases:
        recalls = rows[is_selected].drop_duplicates(["user", "item"]).groupby("user")["hit"].mean()
        assert (actual["users"], actual["recall"]) == (len(recalls), pytest.approx(recalls.mean()))
        assert actual["recall_lower"] <= actual["recall"] <= actual["recall_upper"]
    recalls = rows[~is_cold_user].drop_duplicates(["user", "item"]).groupby("user")["hit"].mean()
    assert metrics["recall_upper"] - metrics["recall_lower"] == pytest.approx(
        3.92 * recalls.sem(), rel=0.03
    )
    assert [group["group"] for group in metrics["by"]["cold"]] == ["warm", "cold item", "cold user"]
    assert sum(group["users"] for group in metrics["by"]["history"]) == rows["user"].nunique()
    with pytest.raises(qw.InputError, match=r"by: .*region"):
        model.evaluate(test_events, by="region")


@pytest.mark.parametrize("evergreen_fraction", [0, 0.5])
def test_returning_user_gets_current_items_if_the_catalog_turns_over(evergreen_fraction):
    rng = np.random.default_rng(0)
    users = np.arange(300).repeat(10)
    items = users + rng.integers(20, size=3000)  # an item lasts for 20 users
    is_evergreen = rng.random(3000) < evergreen_fraction
    items[is_evergreen] = 1000 + rng.integers(30, size=is_evergreen.sum())
    events = pd.DataFrame(
        {"user": users, "item": items, "time": pd.to_datetime(range(3000), unit="h")}
    )
    model = qw.Recommender("user", "item", "time", n_jobs=1).fit(events)
    assert np.mean(model.recommend([20, 100, 200])["item"].to_numpy() >= 270) > 0.8


def test_returning_user_gets_items_that_trend_after_training(get_scenario):
    model, events, _ = get_scenario("short_lifetimes")
    model = qw.Recommender._from_record(model._fitted)
    times = events["time"].max() + pd.to_timedelta(range(1, 201), "min")
    model.observe(
        pd.DataFrame({"user": [f"new{user}" for user in range(200)], "item": 999, "time": times})
    )
    table = model.transform("u1", allow=[999])
    assert table["popular before last visit: rank"][0].as_py() == 1
    assert table["item: events since its last"][0].as_py() == 1
