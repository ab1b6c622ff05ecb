"""The objective for a user's Python function, passed as `loss`."""

from typing import override

import numpy as np

from quickwood.core.errors import InputError
from quickwood.metrics import METRICS
from quickwood.objectives.base import Objective, ObjectiveParams
from quickwood.objectives.labels import Labels


class CustomObjective(Objective):
    """Calls `loss(target, margins)`, which returns `(gradients, hessians)`.

    The base score is zero, and negative hessians are clipped to zero.
    """

    def __init__(self, params: ObjectiveParams, target_count: int = 1) -> None:
        super().__init__(params)
        self.output_count = target_count
        assert callable(params.loss)
        self._loss_function = params.loss
        self.default_metric = METRICS["log_loss" if params.classes else "squared_error"]
        if params.classes > 2:
            self.link = "softmax"
            self.output_count = params.classes
        elif params.classes:
            self.link = "logistic"

    @override
    def compute_gradients(
        self, labels: Labels, margins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        result = self._loss_function(labels.target, margins.copy())
        requirement = f"loss must return gradients and hessians of shape {margins.shape}"
        if not isinstance(result, tuple | list):
            raise InputError(f"{requirement}, got {type(result).__name__}")
        shapes = [np.shape(array) for array in result]
        if shapes != [margins.shape, margins.shape]:
            raise InputError(f"{requirement}, got shapes {shapes}")
        gradients, hessians = result
        if not (np.isfinite(gradients).all() and np.isfinite(hessians).all()):
            raise InputError("the gradients or hessians returned by loss are no longer finite")
        return np.asarray(gradients), np.maximum(hessians, 0)
