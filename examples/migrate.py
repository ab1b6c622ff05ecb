"""Compare the test loss of LightGBM, XGBoost and CatBoost with equivalent Quickwood models.

Libraries that are not installed are skipped. Run: python examples/migrate.py
"""

from importlib.util import find_spec

from sklearn.datasets import make_classification
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import quickwood as qw


def build_lightgbm_pair():
    from lightgbm import LGBMClassifier

    return (
        LGBMClassifier(n_estimators=200, num_leaves=15, min_child_samples=40, verbose=-1),
        qw.QuickwoodClassifier(
            preset="lightgbm", n_estimators=200, max_leaves=15, min_samples_leaf=40
        ),
    )


def build_xgboost_pair():
    from xgboost import XGBClassifier

    return (
        XGBClassifier(learning_rate=0.1, max_depth=5, gamma=1.0, max_bin=128),
        qw.QuickwoodClassifier(
            preset="xgboost", learning_rate=0.1, max_depth=5, min_split_gain=1.0, max_bins=128
        ),
    )


def build_catboost_pair():
    from catboost import CatBoostClassifier

    no_output = {"verbose": 0, "allow_writing_files": False}
    return (
        CatBoostClassifier(iterations=200, learning_rate=0.1, depth=5, l2_leaf_reg=5, **no_output),
        qw.QuickwoodClassifier(
            preset="catboost", n_estimators=200, learning_rate=0.1, max_depth=5, reg_lambda=5
        ),
    )


X, y = make_classification(4000, 20, n_informative=10, flip_y=0.05, random_state=0)  # simulated
X, X_test, y, y_test = train_test_split(X, y, random_state=0)

print(f"{'test log loss':14}{'library':>8}{'Quickwood':>11}")
for library, build_pair in (
    ("lightgbm", build_lightgbm_pair),
    ("xgboost", build_xgboost_pair),
    ("catboost", build_catboost_pair),
):
    if find_spec(library):
        library_loss, quickwood_loss = (
            log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in build_pair()
        )
        print(f"{library:14}{library_loss:8.4f}{quickwood_loss:11.4f}")
