"""The scikit-learn estimators, the table model that they fit, and the recipes that train it.

Only `base`, `gradient_boosting`, `adaboost` and `fit_arguments` import scikit-learn. The command
line and the server load a `TableModel` without it, so this file must not import them.
"""
