"""Hyperparameter tuning with Optuna, which prunes unpromising trials through a callback.

pip install optuna && python examples/tune_with_optuna.py
"""

import optuna
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import quickwood as qw

X, y = make_classification(6000, 20, n_informative=10, flip_y=0.05, random_state=0)  # simulated
X, X_test, y, y_test = train_test_split(X, y, random_state=0)
X_train, X_validation, y_train, y_validation = train_test_split(X, y, random_state=0)


def fit_model(params, callbacks=()):
    model = qw.QuickwoodClassifier(
        preset="lightgbm", n_estimators=500, early_stopping_rounds=20, **params
    )
    return model.fit(X_train, y_train, eval_set=(X_validation, y_validation), callbacks=callbacks)


def evaluate_trial(trial):
    """Return the best validation loss with the parameters that `trial` suggests."""

    def report_round(result):
        if result.round % 10 == 0:
            trial.report(result.scores["validation"], result.round)
            if trial.should_prune():
                raise optuna.TrialPruned

    params = {
        "learning_rate": trial.suggest_float("learning_rate", 0.03, 0.3, log=True),
        "max_leaves": trial.suggest_int("max_leaves", 4, 128, log=True),
        "min_samples_leaf": trial.suggest_int("min_samples_leaf", 1, 100, log=True),
        "colsample_bytree": trial.suggest_float("colsample_bytree", 0.3, 1.0),
    }
    return fit_model(params, [report_round]).history_["validation"].min()


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_warmup_steps=30),
)
study.optimize(evaluate_trial, n_trials=25)

pruned_count = len(study.get_trials(states=[optuna.trial.TrialState.PRUNED]))
print(f"{pruned_count} of {len(study.trials)} trials were pruned.")
print(f"Best parameters: {study.best_params}")
for name, params in (("preset defaults", {}), ("tuned", study.best_params)):
    test_loss = log_loss(y_test, fit_model(params).predict_proba(X_test))
    print(f"Test log loss, {name}: {test_loss:.4f}")
