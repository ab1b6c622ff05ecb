"""Small fits that together call each kernel with each of its argument types."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import quickwood as qw
from quickwood.simulation import simulate

_ROW_COUNT = 2500  # enough for the default recipe's feature search and forecast
_MINI_BATCH_EVENT_COUNT = 200_000  # a shorter log is counted sequentially
_LOG_ROLES: dict[str, Any] = {"time": "timestamp", "user": "user_id", "item": "item_id"}
_REGRESSION_LOSSES = ("absolute_error", "huber", "poisson")


def _reload_model(model: Any) -> Any:
    with TemporaryDirectory() as directory:
        model.save(Path(directory, "model.qw"))
        return qw.load(Path(directory, "model.qw"))


def _run_matrix_workload() -> None:
    """Fit each objective and boosting method on dense and sparse matrices."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    X = rng.normal(size=(_ROW_COUNT, 8))
    y = np.exp(X[:, 0])
    sparse_X = sparse.random_array((_ROW_COUNT, 100), density=0.02, format="csr", rng=rng)
    params: dict[str, Any] = {"n_estimators": 2, "n_jobs": 1}
    for loss in _REGRESSION_LOSSES:
        qw.QuickwoodRegressor(preset="gbm", loss=loss, monotonic_cst={0: 1}, **params).fit(X, y)
    for loss in ("cox", "aft"):
        regressor = qw.QuickwoodRegressor(preset="gbm", loss=loss, **params)
        regressor.fit(X, y, event=y < 2).score(X, y, event=y < 2)
    for loss in ("lambdarank", "listwise"):
        ranker = qw.QuickwoodRanker(preset="gbm", loss=loss, **params)
        ranker.fit(X, y > 1, group=np.arange(_ROW_COUNT) // 10)
    for matrix in (X, X.astype(np.float32), sparse_X):
        for target in (y > 1, np.digitize(y, [1, 2])):
            for preset in ("lightgbm", "random_forest"):
                model = qw.QuickwoodClassifier(preset=preset, **params).fit(matrix, target)
                for rows in (matrix[:1], matrix[:500]):
                    model.predict_proba(rows)
                    model.shap_values(rows)
    qw.tree_table(qw.AdaBoostRegressor(**params).fit(X, y))


def _run_table_workload() -> None:
    """Run the default recipe on categories, lists, times and numbers."""
    simulation = simulate(_ROW_COUNT)
    table = simulation.log.join(simulation.items, "item_id").sort_by("timestamp")
    for model, target in (
        (qw.QuickwoodClassifier(n_jobs=1), "click"),
        (qw.QuickwoodClassifier(effort=0.3, n_jobs=1), "device"),
        (qw.QuickwoodRegressor(preset="catboost", n_estimators=2, n_jobs=1), "price"),
    ):
        model = _reload_model(model.fit(table, target))
        for rows in (table[:1], table[:500]):
            model.shap_values(rows)
            model.predict(rows)


def _run_content_workload() -> None:
    """Fit and serve the linear models of a text and of an embedding column."""
    vectors = np.random.default_rng(0).normal(size=(_ROW_COUNT, 2))
    labels = vectors[:, 0] > 0
    columns = {"text": [f"row {i} is {label}" for i, label in enumerate(labels)], "vector": vectors}
    model = qw.QuickwoodClassifier(preset="lightgbm", n_estimators=2, n_jobs=1)
    _reload_model(model.fit(columns, labels)).predict(columns)


def _run_click_workload() -> None:
    simulation = simulate(8 * _ROW_COUNT)
    train_log, test_log = simulation.log[:-_ROW_COUNT], simulation.log[-_ROW_COUNT:]
    model = qw.ClickModel("click", position="position", label_delay="1h", n_jobs=1, **_LOG_ROLES)
    model = _reload_model(model.fit(train_log, users=simulation.users, items=simulation.items))
    model.predict(test_log[:1].to_pylist())
    model.shap_values(test_log[:100])
    model.evaluate(test_log, replay=True)
    model.observe(test_log[1::2])
    model.predict(test_log[-1:])
    model.observe(test_log)  # late events rewind the counters
    model.predict(test_log[-100:])
    model.reasons("u1", context={"timestamp": "now"})
    long_log = simulate(_MINI_BATCH_EVENT_COUNT).log
    hourly_timestamps = long_log["timestamp"].to_numpy().astype("M8[h]").astype("M8[s]")
    model = qw.ClickModel("click", n_estimators=2, n_jobs=1, **_LOG_ROLES)
    model.fit(long_log.set_column(0, "timestamp", [hourly_timestamps]))


def _run_recommender_workload() -> None:
    simulation = simulate(12 * _ROW_COUNT)
    events = simulation.log.filter(simulation.log["click"].to_numpy() == 1)
    events = events.append_column("stars", [np.arange(len(events)) % 5 + 1])
    for params in ({"exclude_seen": False, "rating": "stars"}, {"time": None}):
        model = qw.Recommender(n_jobs=1, **(_LOG_ROLES | params))
        model.fit(events[:-300], users=simulation.users, items=simulation.items)
        model = _reload_model(model)
        model.evaluate(events[-300:])
        model.observe(events[-300:])
        model.reasons(["u1", "unknown"])
        model.recommend_after(["i1"])


# Longest first, so that parallel workers finish together.
WORKLOADS: dict[str, Callable[[], None]] = {
    "recommender": _run_recommender_workload,
    "clicks": _run_click_workload,
    "tables": _run_table_workload,
    "matrices": _run_matrix_workload,
    "content": _run_content_workload,
}
