"""Feature selection and point-in-time correctness of `ClickModel`."""

import pickle

import numpy as np
import pandas as pd


def compute_features(model, rows, replay=False):
    return model.transform(rows, replay=replay).to_pandas()


def test_labels_within_the_label_delay_do_not_affect_features(mutable_model, model, dataset):
    flipped_model = pickle.loads(pickle.dumps(model))
    rows = dataset.test[:2000]
    is_pending = rows.timestamp > rows.timestamp.max() - pd.Timedelta("30m")
    mutable_model.observe(rows)
    flipped_model.observe(rows.assign(click=np.where(is_pending, 1 - rows.click, rows.click)))

    current_rows = rows[is_pending].assign(timestamp=rows.timestamp.max())
    pd.testing.assert_frame_equal(
        compute_features(mutable_model, current_rows), compute_features(flipped_model, current_rows)
    )
    later_rows = current_rows.assign(timestamp=current_rows.timestamp + pd.Timedelta("30m"))
    assert (mutable_model.predict(later_rows) != flipped_model.predict(later_rows)).all()


def test_replayed_features_equal_online_features(fit_model, dataset):
    model = fit_model(refresh=0, label_delay="5m")
    rows = dataset.test[:80].copy()
    rows.loc[40:50, "user_id"] = "cold_user"
    reversed_rows = rows.sort_values("timestamp", ascending=False, kind="stable")
    replayed_features = compute_features(model, reversed_rows, replay=True)
    replayed_features = replayed_features.iloc[reversed_rows.index.argsort()]
    online_features = []
    for row in rows.to_dict("records"):
        online_features.append(compute_features(model, row))
        model.observe(row)
    np.testing.assert_array_equal(pd.concat(online_features), replayed_features)


def test_side_tables_support_name_collisions_and_list_columns(fit_model, dataset):
    items = dataset.items
    items = items.assign(genres=items.genres.str.split("|"), device=items.price)
    sources = fit_model(items=items.rename(columns={"price": "age"})).feature_sources_
    assert {"age", "item_id.age", "item_id.device"} <= set(sources)
    assert sources["rate of user_id x genres"] == ("user_id", "genres")


def test_declared_counters_and_selected_crosses_become_features(fit_model, dataset):
    rng = np.random.default_rng(0)
    log = dataset.train.assign(a=rng.choice(list("pqrs"), 32_000), b=rng.choice(["x", "y"], 32_000))
    log["click"] |= (log.a < "r") ^ ((log.b == "x") & (rng.random(32_000) < 0.9))
    counters = [("item_id", "device"), {"by": "user_id", "half_life": "1h"}]
    sources = fit_model(log, counters=counters).feature_sources_
    assert "recent rate of item_id x device" in sources
    assert "recent count of user_id (half-life 3600 s)" in sources
    assert any(set(columns) == {"a", "b"} for columns in sources.values())


def test_large_consecutive_integers_stay_distinct_in_float32(fit_model, dataset):
    rng = np.random.default_rng(0)
    offsets = rng.integers(3, size=len(dataset.train))
    log = dataset.train.assign(code=1_767_225_600 + offsets, huge=1e300 * rng.random(len(offsets)))
    log["click"] = rng.random(len(log)) < np.array([0.1, 0.5, 0.2])[offsets]
    actual = compute_features(fit_model(log), log[:100])["code - 1767225601"]
    np.testing.assert_array_equal(actual, offsets[:100] - 1)


def test_event_ids_and_monotonic_columns_are_dropped(fit_model, dataset):
    row_indices = np.arange(len(dataset.train))
    created = dataset.train.timestamp - pd.to_timedelta(row_indices % 7, "D")
    log = dataset.train.assign(id=row_indices.astype(str), serial=row_indices, created=created)
    model = fit_model(log)
    assert not {"id", "serial"} & set(model.schema_.names)
    row = dataset.test[:1].assign(created=dataset.test.timestamp[0] - pd.Timedelta("90s"))
    assert compute_features(model, row)["seconds since created"][0] == 90
