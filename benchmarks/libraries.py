"""Factories for Quickwood and the baseline libraries, with equivalent hyperparameters.

`class_count` is 0 for regression.
"""

THREAD_COUNT = 2
ROUND_COUNT = 100
LEARNING_RATE = 0.1
MIN_SAMPLES_LEAF = 20


def predict_outputs(model, X, class_count):
    """Return class probabilities for a classifier, and predictions for a regressor."""
    return model.predict_proba(X) if class_count else model.predict(X)


def create_quickwood(class_count, leaf_count, thread_count, **params):
    import quickwood as qw

    model_class = qw.QuickwoodClassifier if class_count else qw.QuickwoodRegressor
    return model_class(
        preset="lightgbm", max_leaves=leaf_count, reg_lambda=1.0, n_jobs=thread_count, **params
    )


def create_lightgbm(class_count, leaf_count, thread_count, **params):
    import lightgbm

    model_class = lightgbm.LGBMClassifier if class_count else lightgbm.LGBMRegressor
    return model_class(
        num_leaves=leaf_count, reg_lambda=1.0, n_jobs=thread_count, verbose=-1, **params
    )


def create_quantized_lightgbm(class_count, leaf_count, thread_count):
    return create_lightgbm(class_count, leaf_count, thread_count, use_quantized_grad=True)


def create_xgboost(class_count, leaf_count, thread_count):
    import xgboost

    model_class = xgboost.XGBClassifier if class_count else xgboost.XGBRegressor
    return model_class(
        n_estimators=ROUND_COUNT,
        learning_rate=LEARNING_RATE,
        grow_policy="lossguide",
        max_leaves=leaf_count,
        max_depth=0,
        max_bin=255,
        min_child_weight=1 if class_count else MIN_SAMPLES_LEAF,
        n_jobs=thread_count,
    )


BASELINE_FACTORIES = {
    "LightGBM": create_lightgbm,
    "LightGBM quantized": create_quantized_lightgbm,
    "XGBoost": create_xgboost,
}
