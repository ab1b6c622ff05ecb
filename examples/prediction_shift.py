"""Measure prediction shift on small simulated datasets.

A quantity that is estimated from a row's own target has a different distribution on training rows
than on new rows. Both target encoding and the residuals of boosting have this target leakage.
"""

import numpy as np

from quickwood.boosting import BoostingParams, Dataset, train_booster
from quickwood.data import infer_schema
from quickwood.features import CenteredTarget, TrainingFeatures, plan_features
from quickwood.metrics import compute_log_loss, compute_squared_error

TRAIN_ROW_COUNT = 300
ROW_COUNT = TRAIN_ROW_COUNT + 2000
TRAIN_ROWS = slice(TRAIN_ROW_COUNT)
TEST_ROWS = slice(TRAIN_ROW_COUNT, None)
TRIAL_COUNT = 40


def print_summary(label, results):
    """Print the mean and standard error of each column of the per-trial `results`."""
    means = np.mean(results, axis=0)
    errors = np.std(results, axis=0, ddof=1) / len(results) ** 0.5
    cells = (f"{mean:9.4f} ± {error:.4f}" for mean, error in zip(means, errors, strict=True))
    print(f"  {label:12}", *cells, sep="   ")


def run_encoding_trial(seed, is_ordered):
    """Return the train-test gap in an encoded id's correlation with the target, and test log loss.

    Clicks depend only on `x`. The id is noise, with about three training rows per value.
    """
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, TRAIN_ROW_COUNT // 3, ROW_COUNT)
    x = rng.normal(size=ROW_COUNT)
    clicks = 1.0 * (rng.random(ROW_COUNT) < 1 / (1 + np.exp(-x)))
    schema, table = infer_schema({"x": x, "id": ids}, categorical_features=["id"])
    train_table = table.take(TRAIN_ROWS)
    target = CenteredTarget.from_target(clicks[TRAIN_ROWS], 2)
    features = TrainingFeatures(train_table, plan_features(train_table, schema), target)
    if is_ordered:
        train_matrix = features.build_matrix(seed)
    else:  # each row's target mean then includes its own label
        train_matrix = features.pipeline.transform(train_table)
    test_matrix = features.pipeline.transform(table.take(TEST_ROWS))
    train_correlation = np.corrcoef(train_matrix[1], clicks[TRAIN_ROWS])[0, 1]
    test_correlation = np.corrcoef(test_matrix[1], clicks[TEST_ROWS])[0, 1]

    params = BoostingParams(loss="log_loss", classes=2, n_estimators=30, max_leaves=4)
    booster = train_booster(params, Dataset(train_matrix, clicks[TRAIN_ROWS]))
    test_loss = compute_log_loss(clicks[TEST_ROWS], booster.predict(test_matrix))
    return train_correlation - test_correlation, test_loss


def run_boosting_trial(seed, boosting):
    """Return the generalization gap, the test error, and the slope of predictions on the signal.

    The target depends on two of ten features. A slope of 1 means that there is no shrinkage.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 10))
    signal = X[:, 0] + np.sin(2 * X[:, 1])
    y = signal + rng.normal(size=ROW_COUNT)
    params = BoostingParams(
        boosting=boosting, n_estimators=100, max_leaves=8, min_samples_leaf=5, random_state=seed
    )
    predictions = train_booster(params, Dataset(X[TRAIN_ROWS], y[TRAIN_ROWS])).predict(X)
    train_error = compute_squared_error(y[TRAIN_ROWS], predictions[TRAIN_ROWS])
    test_error = compute_squared_error(y[TEST_ROWS], predictions[TEST_ROWS])
    slope = np.polyfit(signal[TEST_ROWS], predictions[TEST_ROWS], 1)[0]
    return test_error - train_error, test_error, slope


def main():
    print("Target encoding: train minus test correlation with the target; test log loss")
    for label, is_ordered in ("in-sample", False), ("ordered", True):
        print_summary(label, [run_encoding_trial(seed, is_ordered) for seed in range(TRIAL_COUNT)])
    print("Boosting: test minus train squared error; test squared error; slope on the signal")
    for boosting in "plain", "ordered":
        print_summary(boosting, [run_boosting_trial(seed, boosting) for seed in range(TRIAL_COUNT)])


if __name__ == "__main__":
    main()
