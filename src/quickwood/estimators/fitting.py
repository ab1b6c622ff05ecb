"""The steps of an estimator's `fit`: read the data, run a recipe and assemble the table model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from quickwood.boosting.early_stopping import RoundCallback
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.data import ContentSelection, LabelEncoder, Schema
from quickwood.estimators.argument_parsing import (
    parse_interaction_constraints,
    parse_monotone_constraints,
)
from quickwood.estimators.continuation import continue_training
from quickwood.estimators.fit_arguments import FitArguments, get_column_name, read_training_data
from quickwood.estimators.fit_context import FitContext, FitResult
from quickwood.estimators.interval_calibration import calibrate_on_eval_set
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.profiling import build_profile
from quickwood.estimators.row_limit import limit_row_count
from quickwood.estimators.scorers import LabelDecodingScorer
from quickwood.estimators.survival import prepare_survival_fit, validate_survival_arguments
from quickwood.estimators.table_model import TableModel
from quickwood.features.pruning import prune_rare_categories
from quickwood.metrics import list_eval_metrics
from quickwood.metrics.custom import is_scorer
from quickwood.serialization import serialize_parameters, to_serializable

type CallbackArgument = RoundCallback | Iterable[RoundCallback] | None

# Continued training takes these from `init_model` unless the new estimator sets them.
_INHERITED_PARAMETERS = ("loss", "quantile", "class_weight", "monotonic_cst", "interaction_cst")
_TRAINING_TIME_FRACTION = 0.96  # of `time_limit`; the rest is for assembling the model


def build_fit_function(
    arguments: FitArguments,
    recipe: Callable[[FitContext], FitResult],
    parameters: Mapping[str, Any],
    user_params: ParamOverrides,
    *,
    is_classifier: bool,
    callbacks: CallbackArgument,
    init_model: TableModel | None,
) -> Callable[[ExecutionContext], tuple[TableModel, dict[str, float]]]:
    """Return the function that each worker runs. It returns the model and the seconds per stage.

    `parameters` is the estimator's `get_params()`, which the model records. With `init_model`,
    training continues from that model and `recipe` is not used.
    """
    callback_list = _parse_callbacks(callbacks)
    ray_workers = parameters.get("ray_workers")
    if ray_workers is not None and callback_list:
        raise InputError(f"callbacks cannot be combined with ray_workers, got {ray_workers=}")
    user_params |= ParamOverrides(random_state=_derive_seed(parameters["random_state"]))
    if init_model is not None:
        inherited_params = _get_inherited_parameters(init_model, parameters)
        parameters = {**parameters, **inherited_params}
        user_params |= ParamOverrides.from_mapping(inherited_params)
    user_params = _convert_numpy_scalars(user_params)
    validate_survival_arguments(user_params.loss, arguments, init_model)

    def fit_on_worker(context: ExecutionContext) -> tuple[TableModel, dict[str, float]]:
        if user_params.time_limit is not None:
            context = context.with_time_limit(_TRAINING_TIME_FRACTION * user_params.time_limit)
        with context.timer.measure("total"):
            with context.timer.measure("read_data"):
                data = read_training_data(
                    arguments,
                    is_classifier=is_classifier,
                    user_params=user_params,
                    categorical_features=parameters["categorical_features"],
                    time_features=parameters["time_features"],
                    content=ContentSelection(
                        parameters["text_features"], parameters["embedding_features"]
                    ),
                    class_weight=parameters.get("class_weight"),
                    init_model=init_model,
                    context=context,
                )
            fit_context = FitContext(
                data.schema,
                data.train_set,
                data.eval_sets,
                data.class_count,
                _bind_scorer_labels(user_params, data.label_encoder),
                parse_monotone_constraints(parameters.get("monotonic_cst"), data.schema),
                parse_interaction_constraints(parameters.get("interaction_cst"), data.schema),
                callbacks=callback_list,
                is_verbose=parameters["verbose"] > 0,
                execution=context,
            )
            if fit_context.is_survival:
                fit_context = prepare_survival_fit(fit_context, init_model)
            if init_model is None:
                fit_context = limit_row_count(fit_context)
                schema, result = _prune_result(fit_context, recipe(fit_context))
            else:
                schema, result = continue_training(fit_context, init_model)
        model = TableModel(
            schema,
            result.pipeline,
            result.booster,
            data.label_encoder,
            get_column_name(arguments.y),
            get_column_name(arguments.group),
            serialize_parameters(parameters),
            to_serializable(result.settings),
            arguments.offset if isinstance(arguments.offset, str) else None,
            max(data.train_set.row_count, init_model.count_training_rows() if init_model else 0),
            target_names=data.target_names,
            event_column=arguments.event if isinstance(arguments.event, str) else None,
            intervals=result.intervals,
        )
        with context.timer.measure("total"):
            model = calibrate_on_eval_set(fit_context, model)
            table, offsets = data.train_set.table, data.train_set.offset
            profile = build_profile(model, data.schema, table, offsets, context)
        return replace(model, profile=profile), context.timer.seconds_by_stage

    return fit_on_worker


def _bind_scorer_labels(params: ParamOverrides, encoder: LabelEncoder | None) -> ParamOverrides:
    """Make each `eval_metric` that is a scikit-learn scorer receive the classes' labels."""
    if encoder is None or params.eval_metric is None:
        return params
    metrics: list[Any] = [
        LabelDecodingScorer(item, encoder.classes) if callable(item) and is_scorer(item) else item
        for item in list_eval_metrics(params.eval_metric)
    ]
    return params | ParamOverrides(eval_metric=metrics if len(metrics) > 1 else metrics[0])


def _prune_result(fit_context: FitContext, result: FitResult) -> tuple[Schema, FitResult]:
    """Return the schema and `result`, with rare categories pruned from both."""
    schema, pipeline, context = fit_context.schema, result.pipeline, fit_context.execution
    if not (pipeline.transforms or pipeline.target_encoders):
        return schema, result
    with context.timer.measure("build_features"):
        table, target = fit_context.train_set.table, fit_context.build_centered_target()
        schema, pipeline = prune_rare_categories(schema, pipeline, table, target, context)
    return schema, replace(result, pipeline=pipeline)


def _parse_callbacks(callbacks: CallbackArgument) -> list[RoundCallback]:
    if callbacks is None:
        return []
    callback_list = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, callback_list)):
        raise InputError(f"callbacks must be functions, got {callback_list!r}")
    return callback_list


def _get_inherited_parameters(
    init_model: TableModel, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values from `init_model` of the inherited parameters that are not set."""
    # A custom loss is recorded as None, because a model file holds no code.
    if parameters["loss"] is None and init_model.settings.get("loss", "") is None:
        if objective := init_model.settings.get("source_objective"):
            raise InputError(
                f"init_model was imported with the objective {objective!r}, which Quickwood does "
                "not have: pass loss, with one that has the same link function"
            )
        raise InputError("init_model's loss was a function, which is not saved: pass loss again")
    return {
        name: init_model.parameters[name]
        for name in _INHERITED_PARAMETERS
        if parameters.get(name) is None and init_model.parameters.get(name) is not None
    }


def _derive_seed(random_state: int | np.random.RandomState | None) -> int:
    """Return the engine's seed. None is 0, so that a fit without a seed is reproducible."""
    if random_state is None or isinstance(random_state, int | np.integer):
        return int(random_state or 0)
    return int(check_random_state(random_state).randint(1 << 31))


def _convert_numpy_scalars(params: ParamOverrides) -> ParamOverrides:
    """Replace NumPy scalars, which parameter searches produce, by Python scalars."""
    return ParamOverrides.from_mapping(
        {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in params.to_dict().items()
        }
    )
