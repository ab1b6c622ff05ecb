"""The classification objective of random forests and AdaBoost."""

from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import METRICS
from quickwood.objectives.base import ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.primitives import Operand, ones_like, to_float32, where


class ClassIndicatorObjective(PointwiseObjective):
    """Squared error against one-hot class indicators, whose split gain is the Gini gain.

    `parameters` holds the class index of each output. Two classes have one output, for class 1.
    """

    default_metric = METRICS["error_rate"]
    supports_forest = True

    def __init__(self, params: ObjectiveParams) -> None:
        super().__init__(params)
        is_multiclass = params.classes > 2
        self.parameters = np.arange(float(params.classes)) if is_multiclass else np.ones(1)
        self.output_count = len(self.parameters)
        if params.boosting == "forest":
            self.link = "proportions"
        else:
            self.link = "softmax" if is_multiclass else "logistic"

    @property
    @override
    def gradient_count(self) -> int:
        """With vector leaves, only the gradient of the row's own class is stored.

        The training margins stay at zero, so the gradients of all other classes are zero.
        """
        return 1 if self.params.vector_leaves else self.output_count

    @override
    def estimate_base_score(self, labels: Labels, offset: np.ndarray | None) -> np.ndarray:
        """Return margins at which gradients are exact, so that a pure leaf gives exactly 0 or 1."""
        if self.params.boosting == "forest":
            if offset is not None:
                raise InputError(
                    "a classifier with boosting='forest' averages class frequencies, "
                    "so it takes no offset"
                )
            if self.output_count == 1:  # an empty or regularized leaf then favors neither class
                return np.array([0.5])
        return np.zeros(self.output_count)

    @staticmethod
    @override
    def compute_derivatives(
        margin: Operand, target: Operand, class_index: float
    ) -> tuple[Operand, Operand]:
        return to_float32(where(target == class_index, margin - 1, margin)), ones_like(margin)
