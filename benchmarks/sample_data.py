"""Benchmark datasets: real tables from a data directory, and synthetic tables and event logs."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

MAX_TEST_ROW_COUNT = 100_000
MAX_INFORMATIVE_COLUMN_COUNT = 24
MAX_DEFAULT_TABLE_ROW_COUNT = 120_000
INTEREST_CLUSTER_COUNT = 200
SECONDS_PER_YEAR = 365 * 86_400


@dataclass
class TrainTestSplit:
    """Training rows (`X`, `y`) and test rows. `class_count` is 0 for regression."""

    X: np.ndarray | pd.DataFrame
    y: np.ndarray
    X_test: np.ndarray | pd.DataFrame
    y_test: np.ndarray
    class_count: int

    def compute_test_loss(self, predictions):
        """Return the log loss of class probabilities, or the RMSE of regression predictions."""
        if not self.class_count:
            return float(np.sqrt(np.mean((predictions - self.y_test) ** 2)))
        probabilities = predictions[np.arange(len(predictions)), self.y_test.astype(int)]
        return float(-np.log(np.maximum(probabilities, 1e-15)).mean())


def read_manifest(data_directory: Path) -> dict[str, dict]:
    """Return the entries of manifest.json by table name."""
    entries = json.loads((data_directory / "manifest.json").read_text())
    return {entry["name"]: entry for entry in entries}


def list_default_tables(manifest):
    """Return the names of the small and medium classification and regression tables."""
    return [
        name
        for name, entry in manifest.items()
        if entry["task"] != "ranking" and entry["rows"] <= MAX_DEFAULT_TABLE_ROW_COUNT
    ]


def load_split(data_directory: Path, name: str) -> TrainTestSplit:
    """Return a seeded 80/20 split of a real table, with text as categories and times as seconds."""
    entry = read_manifest(data_directory)[name]
    X = pd.read_parquet(data_directory / entry["file"]).sample(frac=1, random_state=1)
    y = X.pop(entry["target"]).to_numpy()
    class_count = 0
    if entry["task"] in ("binary", "multiclass"):
        classes, y = np.unique(y, return_inverse=True)
        class_count = len(classes)
    for column in X:
        if pd.api.types.is_string_dtype(X[column]):
            X[column] = X[column].fillna("(missing)").astype("category")
        elif pd.api.types.is_datetime64_any_dtype(X[column]):
            X[column] = (X[column] - X[column].min()).dt.total_seconds()
    X.columns = [f"f{index}" for index in range(X.shape[1])]
    first_test_row = len(X) * 4 // 5
    train, test = slice(first_test_row), slice(first_test_row, None)
    return TrainTestSplit(X.iloc[train], y[train], X.iloc[test], y[test], class_count)


def to_numeric_split(split: TrainTestSplit) -> TrainTestSplit:
    """Convert the data frames of `split` to float32 arrays, with categories as their codes."""

    def to_array(frame):
        codes = {name: frame[name].cat.codes for name in frame.select_dtypes("category")}
        return np.ascontiguousarray(frame.assign(**codes).to_numpy(np.float32, na_value=np.nan))

    return replace(split, X=to_array(split.X), X_test=to_array(split.X_test))


def generate_split(
    row_count, column_count, class_count, missing_fraction=0.0, level_count=0, seed=0
) -> TrainTestSplit:
    """Generate a noisy target from smooth, step and interaction effects of up to 24 columns.

    If `level_count` is positive, each column is discretized to that many values.
    """
    rng = np.random.default_rng(seed)
    total_row_count = row_count + min(MAX_TEST_ROW_COUNT, 4 * row_count)
    informative_count = min(column_count, MAX_INFORMATIVE_COLUMN_COUNT)
    X = rng.standard_normal((total_row_count, column_count), np.float32)
    if level_count:
        levels = np.floor(np.clip((X + 2) * level_count / 4, 0, level_count - 1))
        X = levels * np.float32(4 / level_count) - 2
    signal = np.zeros((total_row_count, class_count if class_count > 2 else 1), np.float32)
    for output in signal.T:
        for term in range(informative_count):
            first, second = X[:, term], X[:, rng.integers(informative_count)]
            effects = (first, np.sin(2 * first), first * (second > 0.3), np.abs(first - second))
            output += effects[term % 4] * rng.normal() / (1 + term / 6)
    signal = (signal - signal.mean(axis=0)) / signal.std(axis=0)
    if class_count > 2:
        y = (2 * signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    elif class_count:
        y = (2 * signal[:, 0] + rng.logistic(size=total_row_count) > 0).astype(int)
    else:
        y = signal[:, 0] + 0.5 * rng.normal(size=total_row_count)
    if missing_fraction:
        for column in X.T:
            column[rng.random(total_row_count) < missing_fraction] = np.nan
    return TrainTestSplit(X[:row_count], y[:row_count], X[row_count:], y[row_count:], class_count)


def generate_events(event_count, user_count, item_count):
    """Generate one year of (user, item, time) events with long-tailed frequencies.

    Half of the events are in one of the user's two interest clusters, and half follow popularity.
    """
    rng = np.random.default_rng(0)
    users = (user_count * rng.random(event_count) ** 1.5).astype(np.int32)
    user_clusters = rng.integers(INTEREST_CLUSTER_COUNT, size=(user_count, 2))
    clusters = user_clusters[users, rng.integers(2, size=event_count)]
    items = (item_count * rng.random(event_count) ** 3).astype(np.int32)
    cluster_items = items - items % INTEREST_CLUSTER_COUNT + clusters
    items = np.where(rng.random(event_count) < 0.5, cluster_items, items)
    seconds = np.sort(rng.integers(SECONDS_PER_YEAR, size=event_count))
    times = np.datetime64("2026-01-01", "s") + seconds
    return pd.DataFrame({"user": users, "item": items, "time": times})
