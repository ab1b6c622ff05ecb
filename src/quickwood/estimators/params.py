"""The estimators' optional training parameters, and partial assignments of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from quickwood.boosting.params import (
    GRADIENT_BOOSTING_METHODS,
    BoostingParams,
    CustomLoss,
    CustomMetric,
)
from quickwood.core.parameters import declare_parameter, get_parameter_specs, inherit_parameter
from quickwood.core.validation import Constraint, finite_number, integer_in_range, one_of

SET_BY_PRESET = "set by the preset"

# An engine parameter that keeps the engine's default unless the user sets it.
inherit_from_engine = partial(inherit_parameter, BoostingParams)
# An engine parameter that at least one preset sets.
_inherit_for_presets = partial(inherit_from_engine, none_means=SET_BY_PRESET)


def allow_unlimited(name: str) -> Constraint:
    """Extend the constraint of the engine's `name` with 0, which reaches the engine as None."""
    constraint = get_parameter_specs(BoostingParams)[name].constraint
    assert constraint is not None
    description, is_valid = constraint
    return Constraint(
        description.removesuffix(", or None").replace(", or -1", "")
        + (", or 0 or -1 for no limit" if is_valid(-1) else ", or 0 for no limit"),
        lambda value: value is None or is_valid(value) or (isinstance(value, Real) and value == 0),
    )


@dataclass(repr=False, eq=False, kw_only=True)
class TunableParams:
    """The training parameters of all gradient boosting estimators. None means "not set"."""

    effort: float | None = declare_parameter(
        None,
        'Relative training budget of `preset="auto"`, which trades time for accuracy.',
        finite_number("above 0 and at most 100", lambda value: 0 < value <= 100),
        none_means="`1`",
    )
    time_limit: float | None = declare_parameter(
        None,
        "Maximum duration of `fit`, in seconds. If it is reached, the model depends on the speed "
        "and the load of the machine.",
        finite_number("above 0", lambda value: value > 0),
        none_means="no limit",
    )
    loss: str | CustomLoss | None = inherit_from_engine(
        none_means='`"log_loss"` to classify, `"squared_error"` to regress, `"lambdarank"` to rank'
    )
    boosting: str | None = _inherit_for_presets(constraint=one_of(GRADIENT_BOOSTING_METHODS))
    n_estimators: int | None = _inherit_for_presets()
    learning_rate: float | None = _inherit_for_presets()
    drop_rate: float | None = inherit_from_engine()
    skip_drop: float | None = _inherit_for_presets()

    growth: str | None = _inherit_for_presets()
    max_leaves: int | None = _inherit_for_presets(constraint=allow_unlimited("max_leaves"))
    max_depth: int | None = _inherit_for_presets(constraint=allow_unlimited("max_depth"))
    min_samples_leaf: int | None = _inherit_for_presets()
    min_child_weight: float | None = _inherit_for_presets()
    min_split_gain: float | None = inherit_from_engine()
    reg_lambda: float | None = _inherit_for_presets()
    reg_alpha: float | None = inherit_from_engine()
    max_delta_step: float | None = _inherit_for_presets()
    newton_splits: bool | None = _inherit_for_presets()
    newton_steps: int | None = _inherit_for_presets()
    vector_leaves: bool | None = _inherit_for_presets()
    sketch_size: int | None = inherit_from_engine(none_means='3 for `preset="auto"`, else no limit')
    random_strength: float | None = _inherit_for_presets()
    random_thresholds: bool | None = _inherit_for_presets()
    max_bins: int | None = _inherit_for_presets()
    min_samples_bin: int | None = _inherit_for_presets()

    sampling: str | None = _inherit_for_presets()
    subsample: float | None = _inherit_for_presets()
    colsample_bytree: float | None = _inherit_for_presets()
    colsample_bynode: float | None = _inherit_for_presets()

    category_splits: str | None = declare_parameter(
        None,
        'Handling of categorical columns. `"statistics"` is ordered target encoding with counts. '
        '`"partition"` splits the categories into two sets, for columns of up to 254 categories; '
        "larger columns are target encoded.",
        one_of(("statistics", "partition")),
        none_means=SET_BY_PRESET,
    )
    max_crosses: int | None = declare_parameter(
        None,
        "Maximum number of feature crosses (combinations of columns) to add.",
        integer_in_range(0),
        none_means=SET_BY_PRESET,
    )
    n_permutations: int | None = declare_parameter(
        None,
        "Number of row permutations for ordered target encoding. One determines the leaf values "
        "and the others the tree structure.",
        integer_in_range(1),
        none_means=SET_BY_PRESET,
    )
    cat_smooth: float | None = _inherit_for_presets()
    cat_l2: float | None = _inherit_for_presets()
    max_cat_threshold: int | None = _inherit_for_presets()
    max_cat_to_onehot: int | None = _inherit_for_presets()
    min_samples_category: int | None = _inherit_for_presets()

    early_stopping_rounds: int | None = inherit_from_engine()
    stop_loss: float | None = inherit_from_engine()
    eval_metric: str | CustomMetric | Sequence[str | CustomMetric] | None = inherit_from_engine()


@dataclass(repr=False, eq=False, kw_only=True)
class ParamOverrides(TunableParams):
    """A partial assignment of training parameters: the user's, a preset's or a trial's.

    A parameter that was not assigned reads as None. As with dicts, `left | right` prefers the
    values of `right`. Instances are treated as immutable.
    """

    quantile: float | Sequence[float] | None = None
    huber_delta: float | None = None
    tweedie_power: float | None = None
    aft_scale: float | None = None
    softmax_damping: float | None = None
    dart_variant: str | None = None
    normalize_weights: bool | None = None
    adaboost_loss: str | None = None
    target_rates: Sequence[float] | None = None
    random_state: int | None = None

    if not TYPE_CHECKING:  # type checkers see the dataclass's keyword parameters

        def __init__(self, **values: object) -> None:
            # Only assigned values are stored, in the order in which `settings_` lists them.
            # The others resolve to the class attributes, which are None.
            if unknown_names := values.keys() - self.__dataclass_fields__.keys():
                raise TypeError(f"unknown training parameters: {sorted(unknown_names)}")
            vars(self).update(values)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Return the entries of `values` that are training parameters."""
        known_fields = cls.__dataclass_fields__
        return cls(**{name: value for name, value in values.items() if name in known_fields})

    def to_dict(self) -> dict[str, Any]:
        """Return the assigned values, in the order of assignment."""
        return dict(vars(self))

    def select_params(self, *names: str) -> Self:
        """Return a copy in which only `names` are assigned."""
        return type(self)(**{key: value for key, value in vars(self).items() if key in names})

    def drop_params(self, *names: str) -> Self:
        """Return a copy in which `names` are not assigned."""
        return type(self)(**{key: value for key, value in vars(self).items() if key not in names})

    def __or__(self, other: "ParamOverrides") -> Self:
        return type(self)(**vars(self) | vars(other))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"
