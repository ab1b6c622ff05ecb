"""The values of the `loss` parameter.

To add a loss, write a module with a subclass of `PointwiseObjective` (see `huber.py`) or of
`Objective`, and list it in `OBJECTIVES`.
"""

from collections.abc import Callable

import numpy as np

from quickwood.core.errors import InputError
from quickwood.core.validation import one_of, validate_parameter
from quickwood.objectives.base import Objective, ObjectiveParams
from quickwood.objectives.custom import CustomObjective
from quickwood.objectives.huber import HuberObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.log_loss import create_log_loss_objective
from quickwood.objectives.multi_target import MultiTargetObjective
from quickwood.objectives.quantile import QuantileObjective
from quickwood.objectives.ranking import LambdaRankObjective, ListwiseObjective, RankingObjective
from quickwood.objectives.squared_error import SquaredErrorObjective
from quickwood.objectives.survival import AftObjective, CoxObjective
from quickwood.objectives.tweedie import TweedieObjective

OBJECTIVES: dict[str, Callable[[ObjectiveParams], Objective]] = {
    "squared_error": SquaredErrorObjective,
    "absolute_error": QuantileObjective,
    "quantile": QuantileObjective,
    "huber": HuberObjective,
    "poisson": TweedieObjective,
    "gamma": TweedieObjective,
    "tweedie": TweedieObjective,
    "cox": CoxObjective,
    "aft": AftObjective,
    "log_loss": create_log_loss_objective,
    "lambdarank": LambdaRankObjective,
    "listwise": ListwiseObjective,
}
CLASSIFICATION_LOSSES = ("log_loss",)
RANKING_LOSSES = tuple(
    name
    for name, factory in OBJECTIVES.items()
    if isinstance(factory, type) and issubclass(factory, RankingObjective)
)


def create_objective(
    params: ObjectiveParams, labels: Labels, offset: np.ndarray | None = None
) -> Objective:
    """Return the objective for `params.loss`, validated against the training `labels`.

    Raises InputError if the loss is unknown, or incompatible with `params.boosting` or `labels`.
    """
    objective: Objective
    if callable(params.loss):
        objective = CustomObjective(params, labels.target_count)
    else:
        if params.classes:
            validate_parameter("a classifier's loss", params.loss, one_of(CLASSIFICATION_LOSSES))
        validate_parameter("loss", params.loss, one_of(tuple(OBJECTIVES)))
        if labels.target_count > 1:
            objective = MultiTargetObjective(params, OBJECTIVES[params.loss], labels.target_count)
        else:
            objective = OBJECTIVES[params.loss](params)
    if params.boosting == "forest" and not objective.supports_forest:
        raise InputError(
            f"boosting='forest' supports only the default loss, got loss={params.loss!r}"
        )
    if params.boosting == "ordered" and isinstance(objective, RankingObjective):
        raise InputError(
            f"boosting='ordered' cannot be combined with a ranking loss, got loss={params.loss!r}"
        )
    objective.validate_labels(labels)
    objective.fit_parameters(labels, offset)
    return objective
