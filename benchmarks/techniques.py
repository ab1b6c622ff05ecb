"""Row sampling, sparse input and learning to rank, against LightGBM.

python benchmarks/techniques.py DATA_DIRECTORY [goss] [sampling] [sparse] [ranking] [ndcg]
"""

import sys
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from libraries import THREAD_COUNT, create_lightgbm, create_quickwood
from measurement import measure_best_time
from sample_data import TrainTestSplit, generate_split, read_manifest
from scipy import sparse

import quickwood as qw
from quickwood.metrics.ranking import QueryGroups, create_ndcg_scorer

LEAF_COUNT = 31
WARMUP_ROW_COUNT = 5000  # a first fit on this many rows loads the kernels
DENSE_ROW_COUNT = 1_000_000
SPARSE_ROW_COUNT = 200_000
SPARSE_COLUMN_COUNT = 20_000
SPARSE_ENTRIES_PER_ROW = 40
RANKING_ROW_COUNT = 300_000
RELEVANCE_THRESHOLDS = [0.3, 1, 1.6, 2.2]
FOLD_COUNT = 5
CROSS_VALIDATION_REPEAT_COUNT = 4


def print_comparison(title, quickwood_result, lightgbm_result):
    """Print two (seconds, score) pairs."""
    seconds, score = quickwood_result
    lightgbm_seconds, lightgbm_score = lightgbm_result
    print(
        f"{title}: {seconds:.2f} s against LightGBM's {lightgbm_seconds:.2f} s "
        f"({lightgbm_seconds / seconds:.1f}x), score {score:.4f} against {lightgbm_score:.4f}",
        flush=True,
    )


def measure_classifier(model, split):
    """Return the best fit time in seconds, and the test log loss."""
    seconds, _ = measure_best_time(partial(model.fit, split.X, split.y))
    return seconds, split.compute_test_loss(model.predict_proba(split.X_test))


def compare_classifiers(title, split, model, baseline):
    model.fit(split.X[:WARMUP_ROW_COUNT], split.y[:WARMUP_ROW_COUNT])
    print_comparison(title, measure_classifier(model, split), measure_classifier(baseline, split))


def benchmark_goss():
    model = create_quickwood(2, LEAF_COUNT, THREAD_COUNT, sampling="goss", subsample=0.3)
    baseline = create_lightgbm(2, LEAF_COUNT, THREAD_COUNT, data_sample_strategy="goss")
    split = generate_split(DENSE_ROW_COUNT, 28, class_count=2)
    compare_classifiers(f"GOSS, {DENSE_ROW_COUNT:,} x 28", split, model, baseline)


def benchmark_mvs():
    """Time MVS until it reaches LightGBM's 100-round loss on a separate validation set."""
    split = generate_split(DENSE_ROW_COUNT, 28, class_count=2)
    midpoint = len(split.y_test) // 2
    validation_split, test_split = (
        TrainTestSplit(split.X, split.y, split.X_test[rows], split.y_test[rows], class_count=2)
        for rows in (slice(midpoint), slice(midpoint, None))
    )
    baseline = create_lightgbm(2, LEAF_COUNT, THREAD_COUNT)
    baseline_result = measure_classifier(baseline, test_split)
    eval_set = validation_split.X_test, validation_split.y_test
    target_loss = validation_split.compute_test_loss(baseline.predict_proba(eval_set[0]))
    for subsample in (1.0, 0.5, 0.2, 0.1):
        model = create_quickwood(2, LEAF_COUNT, THREAD_COUNT, sampling="mvs", subsample=subsample)
        model.set_params(n_estimators=300, stop_loss=target_loss)
        round_count = model.fit(split.X, split.y, eval_set=eval_set).n_estimators_
        model.set_params(n_estimators=round_count, stop_loss=None)
        title = f"MVS of {subsample:.0%}, {round_count} rounds"
        print_comparison(title, measure_classifier(model, test_split), baseline_result)


def generate_sparse_split(rng, column_skew, has_counts):
    """Generate a sparse binary task whose values are word counts or uniform real numbers."""
    row_count = SPARSE_ROW_COUNT * 5 // 4
    entry_count = row_count * SPARSE_ENTRIES_PER_ROW
    columns = (SPARSE_COLUMN_COUNT * rng.random(entry_count) ** column_skew).astype(np.int32)
    values = rng.geometric(0.6, entry_count) if has_counts else rng.random(entry_count)
    offsets = np.arange(row_count + 1) * SPARSE_ENTRIES_PER_ROW
    X = sparse.csr_matrix(
        (values.astype(np.float32), columns, offsets), (row_count, SPARSE_COLUMN_COUNT)
    )
    X.sum_duplicates()
    coefficients = rng.normal(size=SPARSE_COLUMN_COUNT) * (rng.random(SPARSE_COLUMN_COUNT) < 0.05)
    signal = X @ coefficients
    y = (signal - signal.mean()) / signal.std() * 2 + rng.logistic(size=row_count) > 0
    train, test = slice(SPARSE_ROW_COUNT), slice(SPARSE_ROW_COUNT, None)
    return TrainTestSplit(X[train], y[train], X[test], y[test], class_count=2)


def benchmark_sparse():
    rng = np.random.default_rng(0)
    for label, column_skew, has_counts in (("word counts", 3, True), ("uniform reals", 1, False)):
        compare_classifiers(
            f"sparse {SPARSE_ROW_COUNT:,} x {SPARSE_COLUMN_COUNT:,}, {label}",
            generate_sparse_split(rng, column_skew, has_counts),
            create_quickwood(2, LEAF_COUNT, THREAD_COUNT),
            create_lightgbm(2, LEAF_COUNT, THREAD_COUNT),
        )


def create_rankers():
    """Return Quickwood's and LightGBM's LambdaMART rankers."""
    return (
        qw.QuickwoodRanker(preset="lightgbm", n_jobs=THREAD_COUNT),
        lightgbm.LGBMRanker(n_jobs=THREAD_COUNT, verbose=-1),
    )


def fit_ranker(model, X, y, query_ids):
    """Fit either ranker. Rows must be sorted by query, because LightGBM takes group sizes."""
    if isinstance(model, qw.QuickwoodRanker):
        return model.fit(X, y, group=query_ids)
    return model.fit(X, y, group=np.unique(query_ids, return_counts=True)[1])


def compute_ndcg(model, X, y, query_ids):
    return create_ndcg_scorer(QueryGroups(query_ids, y), k=10)(model.predict(X))


def benchmark_ranking_speed():
    split = generate_split(RANKING_ROW_COUNT, 50, class_count=0)
    y = np.digitize(split.y, RELEVANCE_THRESHOLDS)
    y_test = np.digitize(split.y_test, RELEVANCE_THRESHOLDS)
    warmup_rows = slice(WARMUP_ROW_COUNT)
    for query_size in (20, 120):
        query_ids = np.arange(len(y)) // query_size
        test_query_ids = np.arange(len(y_test)) // query_size
        warmup_model, _ = create_rankers()
        fit_ranker(warmup_model, split.X[warmup_rows], y[warmup_rows], query_ids[warmup_rows])
        results = []
        for model in create_rankers():
            seconds, _ = measure_best_time(partial(fit_ranker, model, split.X, y, query_ids))
            results.append((seconds, compute_ndcg(model, split.X_test, y_test, test_query_ids)))
        title = f"LambdaMART, {RANKING_ROW_COUNT:,} x 50, queries of {query_size}"
        print_comparison(title, *results)


def cross_validate_rankers(X, y, query_ids):
    """Return both rankers' mean NDCG@10 in repeated cross-validation grouped by query."""
    scores = []
    for seed in range(CROSS_VALIDATION_REPEAT_COUNT):
        query_folds = np.random.default_rng(seed).permutation(query_ids.max() + 1) % FOLD_COUNT
        for fold in range(FOLD_COUNT):
            is_test = query_folds[query_ids] == fold
            training_data = X[~is_test], y[~is_test], query_ids[~is_test]
            test_data = X[is_test], y[is_test], query_ids[is_test]
            models = [fit_ranker(model, *training_data) for model in create_rankers()]
            scores.append([compute_ndcg(model, *test_data) for model in models])
    return np.mean(scores, axis=0)


def benchmark_ranking_accuracy(data_directory):
    for name, entry in read_manifest(data_directory).items():
        if entry["task"] != "ranking":
            continue
        frame = pd.read_parquet(data_directory / entry["file"])
        frame = frame.sort_values(entry["group"], kind="stable")
        query_ids, _ = pd.factorize(frame.pop(entry["group"]))
        y = frame.pop(entry["target"]).to_numpy()
        ndcg, lightgbm_ndcg = cross_validate_rankers(frame.to_numpy(float), y, query_ids)
        print(f"{name}: NDCG@10 {ndcg:.4f} against LightGBM's {lightgbm_ndcg:.4f}", flush=True)


def main():
    benchmarks = {
        "goss": benchmark_goss,
        "sampling": benchmark_mvs,
        "sparse": benchmark_sparse,
        "ranking": benchmark_ranking_speed,
        "ndcg": partial(benchmark_ranking_accuracy, Path(sys.argv[1])),
    }
    for name in sys.argv[2:] or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
