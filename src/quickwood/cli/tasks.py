"""Inferring the task from a table and its column roles, and fitting the model for it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Self

import numpy as np

import quickwood
from quickwood.cli.options import drop_unset
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.limits import MAX_CLASSES
from quickwood.data import (
    LazyTable,
    RawColumn,
    RawTable,
    build_vocabulary,
    factorize_column,
    infer_target_values,
    prefix_errors,
    read_binary_target,
    to_name_list,
)
from quickwood.data.arrow import pa
from quickwood.model_api import ROW_ORDER_COLUMN, FittedModel, add_row_order_column, to_fitted_model

MODEL_KINDS_BY_TASK = {
    "click": "ClickModel",
    "recommend": "Recommender",
    "classify": "QuickwoodClassifier",
    "regress": "QuickwoodRegressor",
    "rank": "QuickwoodRanker",
}
_REQUIRED_ROLES = {"recommend": ("user", "item"), "rank": ("target", "group")}
_EVENT_LOG_TASKS = ("click", "recommend")
_TABLE_TASKS = ("classify", "regress", "rank")
_TASKS_BY_OPTION = {
    "position": ("click",),
    "event_id": _EVENT_LOG_TASKS,
    "users_time": ("click",),
    "items_time": ("click",),
    "eval_set": ("click", *_TABLE_TASKS),
    "init_model": ("click", *_TABLE_TASKS),
    "rating": ("recommend",),
    "event_type": ("recommend",),
    "event": ("regress",),
    "offset": _TABLE_TASKS,
    "validation_groups": _TABLE_TASKS,
}
_FORMAT_ROLES = {
    "criteo": {"target": "click", "time": ROW_ORDER_COLUMN},
    "avazu": {"target": "click", "time": "hour"},
    "movielens": {"user": "user_id", "item": "item_id", "time": "timestamp"},
}
_MAX_INTEGER_CLASSES = 30
_MIN_ROWS_PER_INTEGER_CLASS = 5


@dataclass(frozen=True)
class RoleFlags:
    """The columns that the role options of `quickwood train` name."""

    target: str | None = None
    time: str | None = None
    user: str | None = None
    item: str | None = None
    position: str | None = None
    group: str | None = None
    weight: str | None = None
    offset: str | None = None
    validation_groups: str | None = None
    event_id: str | None = None
    rating: str | None = None
    event_type: str | None = None
    event: str | None = None

    def with_format_defaults(self, file_format: str | None, table: RawTable) -> Self:
        """Fill the unset roles with those that `file_format` defines."""
        defaults = _FORMAT_ROLES.get(file_format or "", {})
        if not table.has_names:  # libsvm
            defaults = {"target": "label"} | ({"group": "qid"} if "qid" in table else {})
        return replace(self, **(defaults | drop_unset(**vars(self))))


def infer_task(table: RawTable, roles: RoleFlags, targets: Sequence[str] = ()) -> tuple[str, str]:
    """Return the task and the reason for choosing it. `targets` starts with `roles.target`."""
    if roles.target is None:
        if roles.user and roles.item:
            return "recommend", "there are users and items but no target"
        raise InputError("give --target, or --user and --item for a log of positive events")
    if roles.event:
        return "regress", f"{roles.target} is a duration that {roles.event} censors"
    if roles.group:
        return "rank", "the rows are grouped into queries"
    target = table[roles.target]
    if any((roles.time, roles.user, roles.item, roles.position)) and _is_binary_target(target):
        return "click", f"{roles.target} is a binary label in an event log"
    if len(targets) > 1:
        if all(_is_binary_target(table[name]) for name in targets):
            return "classify", f"the {len(targets)} targets are binary labels"
        return "regress", f"not all of the {len(targets)} targets are binary labels"
    with prefix_errors("the target"):
        unique_values = factorize_column(infer_target_values(target))[0]
        is_numeric = pa.types.is_integer(unique_values.type) or pa.types.is_floating(
            unique_values.type
        )
        if is_numeric and len(unique_values) > MAX_CLASSES:  # skips building a large vocabulary
            return "regress", f"{roles.target} is a number with {len(unique_values):,} values"
        values = build_vocabulary(unique_values)[0].values[1:]
    if len(values) <= 2 or not (pa.types.is_integer(values.type) or values.type == pa.float64()):
        return "classify", f"{roles.target} has {len(values):,} classes"
    numbers = values.to_numpy()
    is_consecutive = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    max_class_count = min(_MAX_INTEGER_CLASSES, table.row_count // _MIN_ROWS_PER_INTEGER_CLASS)
    if is_consecutive and len(values) <= max_class_count:
        return "classify", f"{roles.target} has {len(values)} consecutive integer classes"
    return "regress", f"{roles.target} is a number with {len(values):,} values"


def _is_binary_target(target: RawColumn) -> bool:
    try:
        read_binary_target(target)
    except InputError:
        return False
    return True


def fit_task(
    task: str,
    table: RawTable,
    roles: RoleFlags,
    side_tables: dict[str, RawTable],
    params: dict[str, Any],
    read_all_rows: Callable[[ExecutionContext], RawTable] | None,
    fit_arguments: dict[str, Any],
) -> FittedModel:
    """Fit the model for `task`. A role, side table or parameter that it cannot use is an error.

    If `read_all_rows` is given, `table` is only the first batch, and the workers call it instead.
    `fit_arguments` are further arguments of `fit`, in the form that `ClickModel` takes.
    """
    if task not in MODEL_KINDS_BY_TASK:
        raise InputError(f"--task must be one of {', '.join(MODEL_KINDS_BY_TASK)}, got {task!r}")
    if roles.time == ROW_ORDER_COLUMN and task != "click":
        roles = replace(roles, time=None)
    role_columns = drop_unset(**vars(roles))
    for role in _REQUIRED_ROLES.get(task, ("target",)):
        if role not in role_columns:
            raise InputError(f"the task {task!r} needs --{role}")
    for name, tasks in _TASKS_BY_OPTION.items():
        if name in role_columns | fit_arguments and task not in tasks:
            flag = "--" + name.replace("_", "-")
            noun = "tasks" if len(tasks) > 1 else "task"
            raise InputError(f"{flag} is only for the {noun} {', '.join(tasks)}, got {task!r}")

    def prepare_table(raw_table: RawTable) -> RawTable:
        if roles.time == ROW_ORDER_COLUMN:
            raw_table = add_row_order_column(raw_table)
        raw_table.require_columns(role_columns.values())
        return raw_table.drop([roles.group]) if roles.group and task != "rank" else raw_table

    if read_all_rows is None:
        data: RawTable | LazyTable = prepare_table(table)
    else:
        data = LazyTable(lambda context: prepare_table(read_all_rows(context)))
    if task in _EVENT_LOG_TASKS:
        model = _create_model(task, role_columns | params)
        return to_fitted_model(model.fit(data, **side_tables, **fit_arguments))
    if side_tables:
        raise InputError(f"--{min(side_tables)} is joined in click models and recommenders only")
    params = _add_role_types(params, roles)
    target = params.pop("target", roles.target)  # a list of several targets
    if roles.event and "init_model" not in fit_arguments:
        params.setdefault("loss", "cox")
    if "eval_set" in fit_arguments:
        fit_arguments = fit_arguments | {"eval_set": (fit_arguments["eval_set"], target)}
    estimator = _create_model(task, params)
    group = roles.group if task == "rank" else None
    fit_arguments = fit_arguments | drop_unset(
        event=roles.event,
        sample_weight=roles.weight,
        group=group,
        offset=roles.offset,
        validation_groups=roles.validation_groups,
    )
    for name in fit_arguments.keys() - inspect.signature(estimator.fit).parameters.keys():
        raise InputError(f"the task {task!r} does not take --{name.replace('_', '-')}")
    return to_fitted_model(estimator.fit(data, target, **fit_arguments))


def _add_role_types(params: dict[str, Any], roles: RoleFlags) -> dict[str, Any]:
    """Declare the user and item columns as categorical, and the time column as a time."""
    params = dict(params)
    for name, columns in (
        ("categorical_features", (roles.user, roles.item)),
        ("time_features", (roles.time,)),
    ):
        if any(columns):
            params[name] = [*filter(None, columns), *to_name_list(params.get(name))]
    return params


def _create_model(task: str, params: dict[str, Any]) -> Any:
    kind = MODEL_KINDS_BY_TASK[task]
    model_class = getattr(quickwood, kind)
    known_names = inspect.signature(model_class).parameters
    for name in params.keys() - known_names.keys():
        matches = get_close_matches(name, known_names, n=1)
        hint = f"; the closest is {matches[0]}" if matches else ""
        raise InputError(f"a {kind} has no parameter {name}{hint}")
    return model_class(**params)
