"""Distributed reading and feature engineering give the same model as a single process."""

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest

import quickwood as qw
from quickwood.core.remote_matrix import materialize_matrix, stack_worker_rows
from quickwood.data import infer_schema, to_raw_table


@pytest.fixture
def simulated_ray(monkeypatch, run_workers):
    """Makes `ray_workers` run the fit on threads."""

    def run_fit(fit, n_jobs, ray_workers, checkpoint, device):
        return run_workers(ray_workers or 1, fit)[-1]

    monkeypatch.setattr("quickwood.clicks.model.run_fit", run_fit)
    monkeypatch.setattr("quickwood.estimators.base.run_fit", run_fit)


@pytest.mark.parametrize("kind", ["classifier", "clicks"])
def test_more_workers_than_files_give_same_model(log, simulated_ray, kind):
    actual = log.fit_and_predict(kind, log.directory, ray_workers=5)
    assert actual == log.fit_and_predict(kind, log.table)


@pytest.mark.filterwarnings("ignore:.*outlying timestamp")
def test_repeated_entities_and_outlying_date_give_same_model(simulated_ray):
    rng = np.random.default_rng(0)
    entities = rng.integers(0, 200, 2000)
    dates = np.datetime64("2024-01-01", "s") + np.arange(2000).astype("m8[h]")
    dates[5] = np.datetime64("2099-01-01")
    X = {"date": dates} | {name: rng.normal(size=200)[entities] for name in "abc"}
    local_model, model = (
        qw.QuickwoodClassifier(n_estimators=30, ray_workers=worker_count).fit(X, entities % 2)
        for worker_count in (None, 2)
    )
    assert model.settings_["entity_columns"]
    for rows in (
        X,
        X | {"date": dates + np.timedelta64(1000, "D")},
        X | {name: X[name] + 1 for name in "abc"},
    ):
        np.testing.assert_array_equal(model.predict_raw(rows), local_model.predict_raw(rows))


def test_workers_give_same_prediction_intervals(log, simulated_ray):
    def fit_and_predict(ray_workers):
        model = qw.QuickwoodRegressor(n_estimators=3, max_crosses=0, ray_workers=ray_workers)
        bounds = model.fit(log.directory, "position").predict_interval(log.table)
        model.fit(log.directory, "position", init_model=model)
        return bounds, model.predict_interval(log.table)

    np.testing.assert_array_equal(fit_and_predict(2), fit_and_predict(None))


@pytest.mark.parametrize("preset", ["lightgbm", "catboost"])
def test_csv_files_with_different_schemas_give_same_model(tmp_path, simulated_ray, preset):
    rng = np.random.default_rng(0)
    row_count = 9000
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=row_count).round(3),
            "shop": [f"{shop:03}" for shop in rng.integers(400, size=row_count)],
            "mixed": np.r_[["7"] * 8000, rng.choice(["a", "b"], 1000)],  # numeric in two files
            "tags": ["|".join(rng.choice(list("abcdef"), 2)) for _ in range(row_count)],
            "weight": rng.integers(3, size=row_count),
        }
    )
    frame["y"] = frame["size"] + frame["shop"].astype(int) % 3 + (frame["mixed"] == "a")
    frame[:3000].drop(columns="tags").to_csv(tmp_path / "0.csv", index=False)
    frame[3000:6000][frame.columns[::-1]].to_csv(tmp_path / "1.csv", index=False)
    frame[6000:].to_csv(tmp_path / "2.csv", index=False)

    def fit_and_predict(ray_workers):
        params = {"preset": preset, "n_estimators": 4, "boosting": "plain"}
        model = qw.QuickwoodRegressor(**params, ray_workers=ray_workers)
        initial_model = model.fit(tmp_path, "y", sample_weight="weight")
        model.fit(tmp_path, "y", sample_weight="weight", init_model=initial_model)
        return model.predict(tmp_path)

    np.testing.assert_array_equal(fit_and_predict(3), fit_and_predict(None))


def test_each_file_has_one_reader_and_each_column_one_owner(run_workers, log, monkeypatch):
    opened_paths = []
    parquet_file_class = pyarrow.parquet.ParquetFile

    def record_opened_file(source, *arguments, **options):
        opened_paths.append(str(getattr(source, "name", "") if hasattr(source, "read") else source))
        return parquet_file_class(source, *arguments, **options)

    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", record_opened_file)

    def run_worker(context):
        _, table = infer_schema(to_raw_table(log.directory, context), context=context)
        owner_ranks = table.map_columns(lambda name, column: context.communicator.rank)
        return list(owner_ranks.values()), table["click"].values.sum()

    owner_ranks, click_count = run_workers(2, run_worker)[0]
    assert sorted(opened_paths) == sorted(map(str, log.directory.iterdir()))
    assert owner_ranks == [index % 2 for index in range(log.table.num_columns)]
    assert click_count == np.sum(log.table["click"])


def test_workers_with_different_file_listings_raise(run_workers, log, tmp_path):
    pyarrow.csv.write_csv(log.table.select(["click"]), tmp_path / "other.csv")
    directories = [log.directory, tmp_path]
    with pytest.raises(qw.InputError, match="different files"):
        run_workers(
            2, lambda context: to_raw_table(directories[context.communicator.rank], context)
        )


def test_unreferenced_object_is_kept_until_next_barrier(run_workers):
    def run_worker(context):
        communicator = context.communicator
        store = communicator.object_store
        references = context.map_workers(lambda item: communicator.put_object([item] * 3), range(4))
        sums = communicator.call_remote(references, sum)
        del references
        retained_count = len(store.find_unreferenced_keys())
        context.map_workers(str, [])
        return sums, retained_count, store.find_unreferenced_keys()

    assert run_workers(2, run_worker) == [([0, 3, 6, 9], 2, [])] * 2


def test_remote_matrix_supports_chained_row_selections(run_workers):
    full_matrix = np.arange(40.0).reshape(20, 2)
    shards = np.split(full_matrix, [9, 9])  # the second is empty

    def run_worker(context):
        matrix = stack_worker_rows(context, shards[context.communicator.rank])
        expected = full_matrix
        for rows in (slice(3, 15), np.array([0, 4, 5, 11]), slice(1, 3)):
            matrix = matrix[rows]
            expected = expected[rows]
            np.testing.assert_array_equal(materialize_matrix(matrix), expected)
        return matrix.shape

    assert run_workers(3, run_worker) == [(2, 2)] * 3
