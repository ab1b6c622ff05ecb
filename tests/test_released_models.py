"""Model files of every release must load and give their recorded outputs.

Never rewrite a directory of `released/`. For a new format, run this file to add one.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import quickwood as qw
from quickwood.model_api import to_fitted_model
from quickwood.serialization import model_file as file
from quickwood.serialization import records
from quickwood.serialization.model_kinds import MODEL_KINDS
from quickwood.simulation import simulate

RELEASED = Path(__file__).with_name("released")
ROLES = {"user": "user_id", "item": "item_id", "time": "timestamp"}


def compute_outputs(model, rows):
    """Return the model's scores; for log models, also after observing 2 known and 2 new events."""
    users = [row["user_id"] for row in rows]
    if isinstance(model, qw.Recommender):
        scores = [model.recommend(users, k=2)["score"], list(model.observe(rows).values())]
        return np.concatenate([*scores, model.recommend(users, k=2)["score"]]).tolist()
    if isinstance(model, qw.ClickModel):
        scores = [np.ravel(model.predict(rows)), model.rank(users[0], k=2)["score"]]
        scores += [np.ravel(model.transform(rows[:1]).to_pandas())]
        scores += [list(model.observe(rows).values()), model.rank(users[0], k=2)["score"]]
        return np.concatenate(scores).tolist()
    if model.model_.intervals is not None:
        return [*np.ravel(model.predict(rows)), *np.ravel(model.predict_interval(rows, 0.8))]
    return np.ravel(getattr(model, "predict_proba", model.predict)(rows)).tolist()


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/*.qw")), ids=lambda path: path.stem)
def test_released_model_reproduces_recorded_outputs(path):
    record = json.loads(path.with_name("expected.json").read_text())
    actual = compute_outputs(qw.load(path), record["rows"])
    np.testing.assert_allclose(actual, record[path.stem], rtol=1e-4, atol=1e-6)


def test_current_format_fixtures_cover_every_kind_and_record():
    kinds, types = set(), set()
    for path in RELEASED.glob(f"format-{file.FORMAT_VERSION}/*.qw"):
        if path.stem != "recommender-bursts":  # covers a model that ranks by one retriever
            assert np.ptp(to_fitted_model(qw.load(path)).booster.trees.values) > 0
        preamble, content = file._read_file(path)
        _, _, header_length = file.PREAMBLE.unpack(preamble)
        header = json.loads(bytes(content[:header_length]))
        kinds.add(header["kind"])
        types.update(record["type"] for record in header["records"])
    assert kinds == set(MODEL_KINDS)
    assert types == {
        name for name, kind in records._CLASSES.items() if kind.__module__.startswith("quickwood.")
    }


def simulate_shop_log():
    """Simulate a log with signal for the trees, the crosses and each retriever."""
    simulated, rng = simulate(5000), np.random.default_rng(0)
    log, users = simulated.log.to_pandas(), simulated.users.to_pandas()
    numbers = np.arange(120)
    items = pd.DataFrame(
        {
            "item_id": [f"i{number}" for number in numbers],
            "genres": [[f"g{number % 4}", f"h{number % 5}"] for number in numbers],
            "brand": [f"b{number % 6}" for number in numbers],
            "launched": pd.to_datetime(numbers, unit="D", origin="2024-01-01"),
            "price": 1 + numbers % 17 / 2,
        }
    )
    user, popular = pd.factorize(log["user_id"])[0], (20 * rng.random(len(log)) ** 2).astype(int)
    item_indices = np.where(rng.random(len(log)) < 0.7, user % 6 + 6 * popular, 5 * popular)
    log["item_id"] = items["item_id"].to_numpy()[item_indices]
    log["bid"], log["floor"] = rng.uniform(1, 4, (2, len(log))).round(2)
    log["click"] |= (np.sin(6 * log["bid"] / log["floor"]) > 0.5) & (log["device"] != "ios")
    users["club"] = [f"c{number % 3}" for number in range(len(users))]
    return log, {"users": users, "items": items}


def import_peer_models(table):
    """Import models that have named, coded and hashed categories, and zeros as missing values."""
    from catboost import CatBoostRegressor
    from lightgbm import LGBMRegressor

    rows = table[["brand", "position", "click"]].astype({"brand": "category", "click": float})
    rows["click"] *= table["bid"]
    target = rows["brand"].cat.codes + rows["position"] % 3 + 4 * (rows["click"] % 3 < 1)
    lightgbm_model = LGBMRegressor(n_estimators=4, zero_as_missing=True, verbose=-1)
    lightgbm_model.fit(rows, target, categorical_feature=["brand", "position"])
    catboost_model = CatBoostRegressor(4, one_hot_max_size=9, verbose=0, allow_writing_files=False)
    catboost_model.fit(rows, target, cat_features=["brand"])
    return {
        "imported-lightgbm": qw.import_model(
            lightgbm_model, {"brand": rows["brand"].cat.categories}
        ),
        "imported-catboost": qw.import_model(catboost_model),
    }


def write_current_format_fixtures():
    (log, side_tables), few_rounds = simulate_shop_log(), {"n_estimators": 4}
    table, past = log.merge(side_tables["items"], how="left"), log[:-2]
    table["event"] = np.arange(len(table))
    bursts = past.copy()
    bursts["timestamp"] -= pd.to_timedelta(30 * pd.factorize(bursts["user_id"])[0], "D")
    old_model = qw.QuickwoodRegressor(**few_rounds).fit(table[:2500], "click", offset="floor")
    first_items = side_tables["items"].assign(valid_from=log["timestamp"][0])
    later_items = first_items.assign(valid_from=log["timestamp"][2500]).eval("price = 2 * price")
    content_items = side_tables["items"].assign(
        title=[f"style{number % 6} model {number}" for number in range(120)],
        vector=list(np.sin(np.arange(480)).reshape(-1, 4)),
    )
    content_log = log.assign(
        click=pd.factorize(log["user_id"])[0] % 2 == log["item_id"].str[1:].astype(int) % 2
    )
    table = table.merge(content_items[["item_id", "title", "vector"]], how="left")
    models = {
        **import_peer_models(table),
        "clicks-with-content": qw.ClickModel("click", n_estimators=20, **ROLES).fit(
            content_log[:-2], items=content_items
        ),
        "continued": qw.QuickwoodRegressor(**few_rounds).fit(
            table[2500:], "click", offset="floor", init_model=old_model
        ),
        "classifier": qw.QuickwoodClassifier(preset="catboost", **few_rounds).fit(table, "click"),
        "regressor": qw.QuickwoodRegressor(**few_rounds).fit(table, "click"),
        "portfolio": qw.QuickwoodRegressor(learning_rate=0.5).fit(table[:480], "click"),
        "ranker": qw.QuickwoodRanker(preset="lightgbm", **few_rounds).fit(
            table, "click", group="user_id"
        ),
        "multi-label": qw.QuickwoodClassifier(**few_rounds).fit(
            table.assign(expensive=table["price"] > 5)[:480], ["click", "expensive"]
        ),
        "adaboost-classifier": qw.AdaBoostClassifier(**few_rounds).fit(table, "device"),
        "adaboost-regressor": qw.AdaBoostRegressor(**few_rounds).fit(table, "price"),
        "clicks": qw.ClickModel(
            "click", position="position", label_delay="1h", max_crosses=4, n_estimators=20, **ROLES
        ).fit(past, **side_tables),
        "clicks-with-event-ids": qw.ClickModel(
            "click", event_id="event", n_estimators=20, **ROLES
        ).fit(table[:-2]),
        "clicks-with-history": qw.ClickModel("click", n_estimators=20, **ROLES).fit(
            past, items=pd.concat([first_items, later_items]), items_time="valid_from"
        ),
        "clicks-with-outcomes": qw.ClickModel(
            ["click", "purchase"],
            event_id="event",
            weight="w",
            label_delay={"purchase": "1d"},
            negative_sampling_rate=0.5,
            monotonic_cst={"bid": 1},
            n_estimators=20,
            **ROLES,
        ).fit(table.assign(purchase=table["click"] & (table["bid"] > 2), w=table["floor"])[:-2]),
        "recommender": qw.Recommender(**ROLES, exclude_seen=False).fit(past, **side_tables),
        "recommender-ratings": qw.Recommender(**ROLES, rating="bid").fit(
            past,
            items=side_tables["items"].assign(vector=list(np.sin(np.arange(480)).reshape(-1, 4))),
        ),
        "recommender-bursts": qw.Recommender(**ROLES).fit(bursts, **side_tables),
        "recommender-timeless": qw.Recommender("user_id", "item_id").fit(past, **side_tables),
    }
    (directory := RELEASED / f"format-{file.FORMAT_VERSION}").mkdir(parents=True)
    record = {"rows": json.loads(table[-4:].to_json(orient="records", date_format="iso"))}
    for name, model in models.items():
        model.save(directory / f"{name}.qw")
        record[name] = compute_outputs(model, record["rows"])
    (directory / "expected.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    write_current_format_fixtures()
