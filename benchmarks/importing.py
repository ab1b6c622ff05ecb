"""Batch prediction by imported models and by their sources, with the largest difference.

python benchmarks/importing.py [--threads N]
"""

import argparse
from functools import partial

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from measurement import measure_best_time, measure_time

import quickwood as qw

TRAIN_ROW_COUNT = 20_000
TEST_ROW_COUNT = 50_000
COLUMN_COUNT = 28
MIN_SECONDS = 0.4  # of repetitions per measurement


def generate_tables():
    """Return a numeric matrix, a data frame with 4 categorical columns, and a binary target."""
    rng = np.random.default_rng(0)
    row_count = TRAIN_ROW_COUNT + TEST_ROW_COUNT
    matrix = rng.normal(size=(row_count, COLUMN_COUNT))
    margins = np.sin(2 * matrix).sum(axis=1) / 2 + matrix[:, 0] * matrix[:, 1]
    matrix[rng.random(matrix.shape) < 0.02] = np.nan
    frame = pd.DataFrame(matrix[:, 4:]).add_prefix("x")
    for category_count in (3, 12, 50, 500):
        codes = (category_count * rng.random(row_count) ** 3).astype(int)
        margins += rng.normal(size=category_count)[codes] / 2
        names = [f"value {code}" for code in range(category_count)]
        frame[f"category_{category_count}"] = pd.Categorical.from_codes(codes, names)
    return matrix, frame, (margins + rng.logistic(size=row_count) > 0).astype(int)


def print_comparison(description, model, rows, target, thread_count):
    """Fit `model`, import it, and print one table row."""
    model.fit(rows[:TRAIN_ROW_COUNT], target[:TRAIN_ROW_COUNT])
    import_seconds, imported = measure_time(partial(qw.import_model, model))
    imported.set_params(n_jobs=thread_count)
    rows = rows[TRAIN_ROW_COUNT:]
    imported.predict_proba(rows)  # compiles
    options = {"thread_count": thread_count} if isinstance(model, catboost.CatBoost) else {}
    (source_seconds, expected), (seconds, actual) = (
        measure_best_time(predict, MIN_SECONDS)
        for predict in (
            partial(model.predict_proba, rows, **options),
            partial(imported.predict_proba, rows),
        )
    )
    print(
        f"| {description} | {source_seconds / len(rows) * 1e9:.0f} ns "
        f"| {seconds / len(rows) * 1e9:.0f} ns | {source_seconds / seconds:.1f} "
        f"| {np.abs(actual - expected).max():.0e} | {import_seconds:.2f} s |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    thread_count = parser.parse_args().threads
    matrix, frame, target = generate_tables()
    compare = partial(print_comparison, target=target, thread_count=thread_count)
    create_lightgbm = partial(lightgbm.LGBMClassifier, n_jobs=thread_count, verbose=-1)
    create_xgboost = partial(xgboost.XGBClassifier, n_jobs=thread_count, enable_categorical=True)
    qw.import_model(create_lightgbm(n_estimators=1).fit(matrix[:99], target[:99]))  # loads modules

    print("| Model | Source, per row | Imported | Speedup | Largest difference | Import |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, create_model in (("LightGBM", create_lightgbm), ("XGBoost", create_xgboost)):
        compare(f"{name}, 100 trees", create_model(), matrix)
        compare(f"{name}, 100 trees, float32", create_model(), matrix.astype(np.float32))
        compare(f"{name}, 100 trees, categories", create_model(), frame)
        compare(f"{name}, 500 trees", create_model(n_estimators=500, learning_rate=0.05), matrix)
    compare(
        "XGBoost, 100 trees of depth 10", create_xgboost(max_depth=10, learning_rate=0.03), matrix
    )
    model = catboost.CatBoostClassifier(
        iterations=500, thread_count=thread_count, verbose=0, allow_writing_files=False
    )
    compare("CatBoost, 500 trees", model, matrix)


if __name__ == "__main__":
    main()
