"""The device-independent boosting loop: from a numeric matrix and labels to a `Booster`."""

from quickwood.boosting.booster import Booster
from quickwood.boosting.dataset import Dataset, PermutedMatrix
from quickwood.boosting.early_stopping import RoundCallback, RoundResult
from quickwood.boosting.params import BoostingParams
from quickwood.boosting.training import find_bin_thresholds, train_booster

__all__ = [
    "Booster",
    "BoostingParams",
    "Dataset",
    "PermutedMatrix",
    "RoundCallback",
    "RoundResult",
    "find_bin_thresholds",
    "train_booster",
]
