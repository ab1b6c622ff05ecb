"""Fit time and test loss at default parameters, on the shapes that are most expensive to fit.

The default recipe is compared with LightGBM on many classes and on wide sparse matrices, and the
`random_forest` preset with scikit-learn's forest. Each shape has two unrelated generators.

python benchmarks/recipe_speed.py [--cases PATTERN ...] [--threads 2] [--trees 100]
"""

import argparse
from fnmatch import fnmatch
from functools import partial

import lightgbm
import numpy as np
from input_formats import generate_word_counts
from libraries import THREAD_COUNT, predict_outputs
from measurement import measure_time
from sample_data import TrainTestSplit, generate_split
from scipy import sparse
from sklearn import ensemble

import quickwood as qw

TEST_ROW_COUNT = 10_000
WARM_UP_ROW_COUNT = 1500


def create_split(X, y, class_count):
    """Return a split whose last `TEST_ROW_COUNT` rows are the test rows."""
    train, test = slice(-TEST_ROW_COUNT), slice(-TEST_ROW_COUNT, None)
    return TrainTestSplit(X[train], y[train], X[test], y[test], class_count)


def draw_binary_target(signal, rng):
    margins = 2 * (signal - signal.mean()) / signal.std()
    return (margins + rng.logistic(size=len(signal)) > 0).astype(int)


def generate_clusters(row_count, column_count, class_count):
    """Generate one Gaussian cluster per class."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count + TEST_ROW_COUNT)
    centers = rng.normal(size=(class_count, column_count)) * 3.5 / np.sqrt(column_count)
    X = centers[y] + rng.normal(size=(len(y), column_count))
    return create_split(X.astype(np.float32), y, class_count)


def generate_documents(row_count, column_count):
    """Generate word counts, and a binary target on which every word has an effect."""
    rng = np.random.default_rng(0)
    X = generate_word_counts(row_count + TEST_ROW_COUNT, column_count, rng, np.float32)
    return create_split(X, draw_binary_target(X @ rng.normal(size=column_count), rng), 2)


def generate_zipf_indicators(row_count, column_count, entries_per_row=50):
    """Generate indicators with Zipf frequencies, of which a fifth affect a binary target."""
    rng = np.random.default_rng(0)
    total_row_count = row_count + TEST_ROW_COUNT
    rows = np.arange(total_row_count).repeat(entries_per_row)
    columns = (column_count ** rng.random(len(rows))).astype(int) - 1
    values = np.ones(len(rows), np.float32)
    X = sparse.csr_matrix((values, (rows, columns)), (total_row_count, column_count)).sign()
    effects = rng.normal(size=column_count) * (rng.random(column_count) < 0.2)
    return create_split(X, draw_binary_target(X @ effects, rng), 2)


def generate_id_columns(row_count):
    """Generate three numeric id columns, on which a forest's trees are deepest."""
    rng = np.random.default_rng(0)
    ids = rng.integers([600, 10_000, 100_000], size=(row_count + TEST_ROW_COUNT, 3))
    y = draw_binary_target(rng.normal(size=100_000)[ids[:, :2]].sum(axis=1), rng)
    return create_split(ids.astype(np.float32), y, 2)


CASES = {
    "classes_clusters": partial(generate_clusters, 5000, 20, 100),
    "classes_effects": partial(generate_split, 5000, 20, 100),
    "classes_effects_long": partial(generate_split, 50_000, 20, 100),
    "sparse_documents": partial(generate_documents, 50_000, 100_000),
    "sparse_zipf": partial(generate_zipf_indicators, 50_000, 100_000),
    "forest_binary": partial(generate_split, 50_000, 20, 2),
    "forest_regression": partial(generate_split, 50_000, 8, 0),
    "forest_classes": partial(generate_clusters, 50_000, 16, 10),
    "forest_ids": partial(generate_id_columns, 80_000),
}


def create_models(case_name, class_count, thread_count, tree_count):
    """Return Quickwood's model and the baseline's."""
    if not case_name.startswith("forest"):
        baseline = lightgbm.LGBMClassifier(n_jobs=thread_count, verbose=-1)
        return qw.QuickwoodClassifier(n_jobs=thread_count), baseline
    suffix = "Classifier" if class_count else "Regressor"
    params = {"n_estimators": tree_count, "n_jobs": thread_count, "random_state": 0}
    model = getattr(qw, f"Quickwood{suffix}")(preset="random_forest", **params)
    return model, getattr(ensemble, f"RandomForest{suffix}")(**params)


def measure_case(case_name, thread_count, tree_count):
    """Return (fit seconds, test loss) of Quickwood and of the baseline."""
    split = CASES[case_name]()
    warm_up_model, _ = create_models(case_name, split.class_count, thread_count, tree_count)
    warm_up_model.set_params(n_estimators=2)  # loads the kernels
    warm_up_model.fit(split.X[:WARM_UP_ROW_COUNT], split.y[:WARM_UP_ROW_COUNT])
    results = []
    for model in create_models(case_name, split.class_count, thread_count, tree_count):
        seconds, _ = measure_time(partial(model.fit, split.X, split.y))
        predictions = predict_outputs(model, split.X_test, split.class_count)
        results.append((seconds, split.compute_test_loss(predictions)))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=["*"], help=f"patterns of {list(CASES)}")
    parser.add_argument("--threads", type=int, default=THREAD_COUNT)
    parser.add_argument("--trees", type=int, default=100, help="number of trees in a forest")
    arguments = parser.parse_args()
    print("| Case | Quickwood | Baseline | Speedup | Test loss, Quickwood and baseline |")
    print("|---|--:|--:|--:|--:|")
    for case_name in CASES:
        if any(fnmatch(case_name, pattern) for pattern in arguments.cases):
            results = measure_case(case_name, arguments.threads, arguments.trees)
            (seconds, loss), (baseline_seconds, baseline_loss) = results
            print(
                f"| {case_name} | {seconds:.2f} s | {baseline_seconds:.2f} s "
                f"| {baseline_seconds / seconds:.2f}x | {loss:.4f}, {baseline_loss:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
