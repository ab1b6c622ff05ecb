"""ONNX Runtime against native prediction on one thread, from raw columns, for a default model.

python benchmarks/onnx_latency.py
"""

from functools import partial

import numpy as np
import onnxruntime
from measurement import measure_best_time

import quickwood as qw

TRAINING_ROW_COUNT = 20_000
BATCH_SIZES = (1, 100, 10_000)


def generate_table(row_count, seed):
    """Return a dict of numeric, string and timestamp columns, and binary labels."""
    rng = np.random.default_rng(seed)
    numbers, codes = rng.normal(size=(6, row_count)), rng.integers(200, size=(4, row_count))
    seconds = rng.integers(16 * 10**8, 17 * 10**8, row_count)
    table = {f"number_{index}": values for index, values in enumerate(numbers)}
    for index, values in enumerate(codes):
        table[f"category_{index}"] = np.char.add("c", values.astype(str)).astype(object)
    table["time"] = seconds.astype("M8[s]").astype("M8[us]")
    margins = numbers[0] * numbers[1] + np.sin(codes).sum(axis=0) + (seconds % 86_400 < 30_000)
    return table, margins > rng.logistic(size=row_count)


def main():
    model = qw.QuickwoodClassifier().fit(*generate_table(TRAINING_ROW_COUNT, 0))
    model.set_params(n_jobs=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnx_model = model.to_onnx(inputs="columns")
    session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
    print(f"{model.n_estimators_:,} trees, {onnx_model.ByteSize() / 1e6:.1f} MB\n")
    print("| Rows | ONNX Runtime | `predict_proba` | Largest difference |\n|--:|--:|--:|--:|")
    for row_count in BATCH_SIZES:
        table, _ = generate_table(row_count, 1)
        feeds = table | {"time": table["time"].view(np.int64)}
        onnx_seconds, (actual,) = measure_best_time(partial(session.run, ["probabilities"], feeds))
        native_seconds, expected = measure_best_time(partial(model.predict_proba, table))
        print(
            f"| {row_count:,} | {onnx_seconds * 1e3:.3f} ms | {native_seconds * 1e3:.3f} ms "
            f"| {np.abs(actual - expected).max():.0e} |"
        )


if __name__ == "__main__":
    main()
