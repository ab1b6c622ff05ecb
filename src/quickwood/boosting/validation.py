"""Checks of the inputs of `train_booster`."""

from quickwood.boosting.booster import Booster
from quickwood.boosting.dataset import Dataset
from quickwood.boosting.params import BoostingParams
from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_ROWS
from quickwood.core.matrix import get_shape
from quickwood.objectives.base import AVERAGING_METHODS, Objective

_MIN_WEIGHT_SCALE = 1e-20
_MAX_WEIGHT_SCALE = 1e20
_MIN_TARGET_RANGE = 1e-30


def validate_shapes(dataset: Dataset, feature_count: int) -> None:
    """Check that every matrix of `dataset` has one row per target and `feature_count` columns."""
    row_count = len(dataset.target)
    if not 0 < row_count <= MAX_ROWS:
        raise InputError(
            f"training and validation data must have 1 to {MAX_ROWS:,} rows, got {row_count:,}"
        )
    for matrix in (dataset.matrix, *(permutation.matrix for permutation in dataset.permutations)):
        if get_shape(matrix) != (row_count, feature_count):
            raise InputError(
                f"expected {row_count:,} rows of {feature_count:,} features, "
                f"got shape {get_shape(matrix)}"
            )


def validate_scales(dataset: Dataset) -> None:
    """Check that float32 gradients cannot underflow, which unlike overflow would be silent."""
    if dataset.weight is not None:
        max_weight = float(dataset.weight.max())
        if not _MIN_WEIGHT_SCALE <= max_weight <= _MAX_WEIGHT_SCALE:
            raise InputError(
                f"the maximum sample_weight must be from {_MIN_WEIGHT_SCALE:g} to "
                f"{_MAX_WEIGHT_SCALE:g}, got {max_weight:g}: scale the weights"
            )
    for target in dataset.labels.values.T:
        target_range = float(target.max()) - float(target.min())
        if 0 < target_range < _MIN_TARGET_RANGE:
            raise InputError(
                f"the range of the target must be 0 or at least {_MIN_TARGET_RANGE:g}, "
                f"got {target_range:g}: scale it up"
            )


def validate_target_count(dataset: Dataset, params: BoostingParams, device: str) -> None:
    """Check that `params` and `device` support the number of targets of `dataset`."""
    target_count = dataset.labels.target_count
    unsupported_options = {
        f"device={device!r}": device != "cpu",
        "AdaBoost": params.boosting == "adaboost",
        "vector_leaves with monotonic_cst": params.vector_leaves and params.is_monotone,
        "vector_leaves with category_splits='partition'": (
            params.vector_leaves and len(params.categorical) > 0
        ),
    }
    for option, is_used in unsupported_options.items():
        if is_used and target_count > 1:
            raise InputError(f"{option} needs one target, got {target_count}")


def validate_init_booster(
    init_booster: Booster, params: BoostingParams, objective: Objective
) -> None:
    """Check that trees fitted to `objective` can be added to the margins of `init_booster`."""
    if params.boosting in AVERAGING_METHODS:
        raise InputError(f"boosting={params.boosting!r} cannot continue from init_model")
    if init_booster.estimator_weights is not None:
        raise InputError("training cannot continue from init_model, an AdaBoost regressor")
    output_count = len(init_booster.base_score)
    if (init_booster.link, output_count) != (objective.link, objective.output_count):
        raise InputError(
            f"loss={params.loss!r} (link {objective.link!r}, {objective.output_count} outputs) "
            f"cannot continue from init_model (link {init_booster.link!r}, {output_count} "
            "outputs): use the same loss and boosting method"
        )
