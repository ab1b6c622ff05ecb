"""Textbook gradient boosting, step by step: two trees on eight rows."""

import numpy as np

import quickwood as qw

PEOPLE = {
    "gender": ["male"] * 4 + ["female"] * 4,
    "age": [20, 33, 47, 59, 24, 38, 43, 53],
    "height": [174, 173, 170, 168, 161, 160, 157, 154],
}
WEIGHT_KG = np.array([72, 75, 73, 71, 55, 57, 58, 58])
PARAMS = {"preset": "gbm", "n_estimators": 2, "learning_rate": 1.0, "max_leaves": 4}


def print_row(label, values):
    print(f"{label:32}", *(f"{value:8.3f}" for value in values))


def to_log_odds(probabilities):
    return np.log(probabilities / (1 - probabilities))


def print_regression_steps():
    """Each tree is fitted to the residuals, and a leaf's value is their mean."""
    model = qw.QuickwoodRegressor(**PARAMS).fit(PEOPLE, WEIGHT_KG)
    previous = np.full(len(WEIGHT_KG), WEIGHT_KG.mean())
    print_row("weight", WEIGHT_KG)
    for tree_number, predictions in enumerate(model.staged_predict(PEOPLE), 1):
        print_row(f"residual for tree {tree_number}", WEIGHT_KG - previous)
        print_row(f"tree {tree_number}", predictions - previous)
        print_row("prediction", predictions)
        previous = predictions


def print_classification_steps():
    """Trees add log odds. A leaf's value is `sum(residuals) / sum(p * (1 - p))`."""
    labels = WEIGHT_KG > 57
    model = qw.QuickwoodClassifier(**PARAMS).fit(PEOPLE, labels)
    previous = np.full(len(labels), labels.mean())
    print_row("over 57 kg", labels)
    print_row("initial log odds", to_log_odds(previous))
    for tree_number, class_probabilities in enumerate(model.staged_predict_proba(PEOPLE), 1):
        probabilities = class_probabilities[:, 1]
        tree_values = to_log_odds(probabilities) - to_log_odds(previous)
        print_row(f"residual for tree {tree_number}", labels - previous)
        print_row(f"tree {tree_number}, in log odds", tree_values)
        print_row("probability", probabilities)
        previous = probabilities


if __name__ == "__main__":
    print_regression_steps()
    print()
    print_classification_steps()
