"""An adapter that gives a scikit-learn scorer class labels, where the engine has class indices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin


class _LabelDecodingClassifier(ClassifierMixin, BaseEstimator):
    """Wraps a classifier of indices into `classes`."""

    def __init__(self, estimator: Any, classes: np.ndarray) -> None:
        self.estimator = estimator
        self.classes = classes
        self.classes_ = classes[estimator.classes_]

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classes[self.estimator.predict(X)]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.estimator.predict_proba(X)


@dataclass(frozen=True, eq=False)
class LabelDecodingScorer:
    """A scorer of class indices that calls `scorer` with labels, as its `pos_label` requires."""

    scorer: Any
    classes: np.ndarray

    def __call__(self, estimator: Any, X: np.ndarray, y: np.ndarray, **keywords: Any) -> float:
        classifier = _LabelDecodingClassifier(estimator, self.classes)
        return self.scorer(classifier, X, self.classes[y.astype(np.intp)], **keywords)

    # The metric is named after the wrapped scorer.
    def __repr__(self) -> str:
        return repr(self.scorer)

    @property
    def __name__(self) -> str:
        return self.scorer.__name__
