"""Training objectives: one module per loss family, listed in `registry.OBJECTIVES`."""

from quickwood.objectives.base import Objective, ObjectiveParams, PointwiseObjective
from quickwood.objectives.labels import Labels
from quickwood.objectives.links import (
    LINKS,
    apply_link_in_blocks,
    compute_binary_probabilities,
    logistic,
)
from quickwood.objectives.registry import OBJECTIVES, RANKING_LOSSES, create_objective
from quickwood.objectives.survival import SURVIVAL_LOSSES

__all__ = [
    "LINKS",
    "OBJECTIVES",
    "RANKING_LOSSES",
    "SURVIVAL_LOSSES",
    "Labels",
    "Objective",
    "ObjectiveParams",
    "PointwiseObjective",
    "apply_link_in_blocks",
    "compute_binary_probabilities",
    "create_objective",
    "logistic",
]
