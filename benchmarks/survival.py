"""Survival: Quickwood against XGBoost and CatBoost, for Cox and accelerated failure time.

python benchmarks/survival.py DATA [--splits N] [--simulated-rows N] [--models TEXT ...]

DATA is a directory whose manifest.json lists tables with the task "survival". Each is scored on its
own test rows or, with `--splits N`, on N random validation splits of its training rows. A simulated
table follows, for Quickwood and XGBoost.

"stopped" models have depth 4 and stop early on a fifth of the training rows. "tuned" models choose
their depth and rounds there, and are refitted on all rows. Both are given Quickwood's AFT scale at
no cost in time, because the peers cannot estimate one.

The Cox loss is Breslow's negative log partial likelihood per row. The AFT loss is the log-normal
negative log-likelihood per row, at the scale that is best for each model on the test rows.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import catboost
import numpy as np
import pandas as pd
import xgboost
from libraries import THREAD_COUNT
from measurement import measure_best_time
from scipy import optimize, stats

import quickwood as qw
from quickwood.metrics.survival import RiskSets

STOPPED_PARAMS = {"max_depth": 4, "learning_rate": 0.1}
TUNED_DEPTHS = (2, 4, 6)
TUNED_RATE = 0.03
MAX_ROUNDS = 1000
WARM_UP_ROW_COUNT = 1500
MIN_TIMED_SECONDS = 0.3
SIMULATED_MODELS = ("Quickwood default", "Quickwood stopped", "XGBoost stopped")


class Rows(NamedTuple):
    X: np.ndarray
    duration: np.ndarray
    event: np.ndarray

    @property
    def signed_duration(self):
        return np.where(self.event, self.duration, -self.duration)

    def take_rows(self, selector):
        return Rows(*(values[selector] for values in self))

    def split_rows(self, seed):
        """Return a random four fifths of the rows, and the others."""
        is_held_out = np.random.default_rng(seed).permutation(len(self.X)) % 5 == 0
        return self.take_rows(~is_held_out), self.take_rows(is_held_out)


def count_stopping_rounds(learning_rate):
    return round(2 / learning_rate)


def fit_quickwood(rows, loss, scale, **params):
    """Return a function from features to margins, as every `fit_` function does."""
    model = qw.QuickwoodRegressor(loss=loss, n_jobs=THREAD_COUNT, **params)
    return model.fit(rows.X, rows.duration, event=rows.event).predict_raw


def fit_stopped_quickwood(rows, loss, scale):
    train, validation = rows.split_rows(0)
    model = qw.QuickwoodRegressor(
        preset="xgboost",
        loss=loss,
        aft_scale=scale,
        n_estimators=MAX_ROUNDS,
        early_stopping_rounds=count_stopping_rounds(STOPPED_PARAMS["learning_rate"]),
        n_jobs=THREAD_COUNT,
        **STOPPED_PARAMS,
    )
    eval_arguments = {"eval_set": validation[:2], "eval_event": validation.event}
    return model.fit(train.X, train.duration, event=train.event, **eval_arguments).predict_raw


def train_xgboost(train, validation, loss, scale, round_count=100, **params):
    """Return the margin function and its round count. `validation` enables early stopping."""

    def create_matrix(rows):
        upper_bound = np.where(rows.event, rows.duration, np.inf)
        bounds = {"label_lower_bound": rows.duration, "label_upper_bound": upper_bound}
        labels = bounds if loss == "aft" else {"label": rows.signed_duration}
        return xgboost.DMatrix(rows.X, nthread=THREAD_COUNT, **labels)

    params |= {"objective": f"survival:{loss}", "nthread": THREAD_COUNT}
    params |= {"aft_loss_distribution_scale": scale} if scale else {}
    stopping = {}
    if validation:
        stopping = {"evals": [(create_matrix(validation), "validation")]}
        stopping["early_stopping_rounds"] = count_stopping_rounds(params["learning_rate"])
    booster = xgboost.train(
        params, create_matrix(train), round_count, verbose_eval=False, **stopping
    )
    booster = booster[: booster.best_iteration + 1] if validation else booster
    return partial(booster.inplace_predict, predict_type="margin"), booster.num_boosted_rounds()


def train_catboost(train, validation, loss, scale, round_count=1000, **params):
    def create_pool(rows):
        bounds = np.column_stack([rows.duration, np.where(rows.event, rows.duration, -1)])
        return catboost.Pool(rows.X, bounds if loss == "aft" else rows.signed_duration)

    params |= {"thread_count": THREAD_COUNT, "verbose": False, "allow_writing_files": False}
    params["loss_function"] = "Cox" if loss == "cox" else f"SurvivalAft:scale={scale or 1}"
    stopping = {}
    if validation:
        stopping = {"eval_set": create_pool(validation)}
        stopping["early_stopping_rounds"] = count_stopping_rounds(params["learning_rate"])
    model = catboost.CatBoostRegressor(round_count, **params).fit(create_pool(train), **stopping)
    return partial(model.predict, prediction_type="RawFormulaVal"), model.tree_count_


def fit_default_peer(train_peer, rows, loss, scale):
    return train_peer(rows, None, loss, None)[0]


def fit_stopped_peer(train_peer, rows, loss, scale):
    return train_peer(*rows.split_rows(0), loss, scale, MAX_ROUNDS, **STOPPED_PARAMS)[0]


def fit_tuned_peer(train_peer, rows, loss, scale, **params):
    train, validation = rows.split_rows(0)
    train_peer = partial(train_peer, loss=loss, scale=scale, learning_rate=TUNED_RATE, **params)
    results = []
    for depth in TUNED_DEPTHS:
        predict, count = train_peer(train, validation, round_count=MAX_ROUNDS, max_depth=depth)
        results.append((compute_test_loss(loss, validation, predict(validation.X)), depth, count))
    _, depth, count = min(results)
    return train_peer(rows, None, round_count=round(1.2 * count), max_depth=depth)[0]


MODELS = {
    "Quickwood default": fit_quickwood,
    "Quickwood effort=0.3": partial(fit_quickwood, effort=0.3),
    "Quickwood stopped": fit_stopped_quickwood,
    "XGBoost default": partial(fit_default_peer, train_xgboost),
    "XGBoost stopped": partial(fit_stopped_peer, train_xgboost),
    "XGBoost tuned": partial(
        fit_tuned_peer, train_xgboost, subsample=0.6, colsample_bytree=0.6, min_child_weight=10
    ),
    "CatBoost default": partial(fit_default_peer, train_catboost),
    "CatBoost stopped": partial(fit_stopped_peer, train_catboost),
    "CatBoost tuned": partial(fit_tuned_peer, train_catboost),
}


def compute_test_loss(loss, rows, margins):
    return (compute_cox_loss if loss == "cox" else compute_aft_loss)(rows, margins.astype(float))


def compute_cox_loss(rows, margins):
    order = np.argsort(-rows.duration)
    log_sums = np.logaddexp.accumulate(margins[order])
    last_indices = np.searchsorted(-rows.duration[order], -rows.duration, "right") - 1
    return np.mean(rows.event * (log_sums[last_indices] - margins))


def compute_aft_loss(rows, margins):
    residuals = np.log(rows.duration) - margins

    def compute_loss(scale):
        distribution = stats.norm(scale=scale)
        log_density, log_survival = distribution.logpdf(residuals), distribution.logsf(residuals)
        return -np.where(rows.event, log_density, log_survival).mean()

    return optimize.minimize_scalar(compute_loss, bounds=(0.01, 100)).fun


def measure_models(model_names, train, test, loss):
    """Yield each model's fit time, test loss and test concordance."""
    scale = None
    if loss == "aft":
        model = qw.QuickwoodRegressor(preset="gbm", loss=loss, n_estimators=1, n_jobs=THREAD_COUNT)
        scale = model.fit(train.X, train.duration, event=train.event).settings_["aft_scale"]
    for name in model_names:
        fit_model = partial(MODELS[name], train, loss, scale)
        seconds, predict_margins = measure_best_time(fit_model, MIN_TIMED_SECONDS)
        margins = predict_margins(test.X)
        risks = margins if loss == "cox" else -margins
        yield {
            "objective": loss,
            "model": name,
            "seconds": seconds,
            "loss": compute_test_loss(loss, test, margins),
            "concordance": RiskSets(test.signed_duration).compute_concordance(risks),
        }


def print_results(title, model_names, splits):
    results = pd.DataFrame(
        result
        for train, test in splits
        for loss in ("cox", "aft")
        for result in measure_models(model_names, train, test, loss)
    )
    means = results.groupby(["objective", "model"], sort=False).mean()
    print(f"\n{title}\n{means.round(4).to_string()}", flush=True)


def simulate_rows(row_count):
    """Return Weibull durations, which follow both models' effects, with about 45% censored."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 30)).astype(np.float32)
    log_hazard = X[:, 0] * X[:, 1] / 2 + np.sin(2 * X[:, 2]) + np.abs(X[:, 3:8]).sum(axis=1) / 3
    durations = np.ceil(1000 * (rng.exponential(size=row_count) / np.exp(log_hazard)) ** 0.7)
    limits = np.ceil(rng.uniform(0, 800, row_count))
    return Rows(X, np.minimum(durations, limits), durations <= limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", type=int, default=0)
    parser.add_argument("--simulated-rows", type=int, default=250_000)
    parser.add_argument("--models", nargs="+", default=[""], help="parts of model names")
    args = parser.parse_args()
    names = [name for name in MODELS if any(part in name for part in args.models)]
    for loss in ("cox", "aft"):
        fit_quickwood(simulate_rows(WARM_UP_ROW_COUNT), loss, None)
    for entry in json.loads((args.data / "manifest.json").read_text()):
        if entry.get("task") != "survival":
            continue
        table = pd.read_parquet(args.data / entry["file"])
        is_train = (table.pop("split") == "train").to_numpy()
        duration, event = (table.pop(entry[key]).to_numpy(float) for key in ("duration", "event"))
        rows = Rows(table.to_numpy(np.float32), duration, event == 1)
        train, test = rows.take_rows(is_train), rows.take_rows(~is_train)
        splits = [train.split_rows(seed + 1) for seed in range(args.splits)] or [(train, test)]
        print_results(entry["name"], names, splits)
    if args.simulated_rows:
        names = [name for name in names if name in SIMULATED_MODELS]
        print_results("simulated", names, [simulate_rows(args.simulated_rows).split_rows(1)])


if __name__ == "__main__":
    main()
