"""Estimators whose input is their prediction, so that a scikit-learn scorer needs no model."""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class _IdentityClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, class_count: int) -> None:
        self.class_count = class_count
        self.classes_ = np.arange(class_count)

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        if probabilities.ndim == 2:
            return probabilities
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return self.predict_proba(probabilities).argmax(axis=1)


class _IdentityMultilabelClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, label_count: int) -> None:
        self.label_count = label_count
        self.classes_ = np.tile(np.arange(2), (label_count, 1))

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities > 0.5).astype(np.intp)


def create_identity_estimator(class_count: int, target: np.ndarray) -> BaseEstimator:
    """Return a classifier of the class indices `target`, or a regressor if `class_count` is 0."""
    if class_count and target.ndim > 1:
        return _IdentityMultilabelClassifier(target.shape[1])
    return _IdentityClassifier(class_count) if class_count else _IdentityRegressor()
