"""Conversion and validation of the data that `fit` and `score` receive."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.data import (
    ColumnLike,
    ColumnSelection,
    ContentSelection,
    LabelEncoder,
    RawTable,
    Schema,
    Table,
    TableLike,
    fit_label_encoder,
    infer_schema,
    read_groups,
    read_numeric_target,
    read_weights,
    resolve_column_selection,
    to_raw_table,
)
from quickwood.data.multi_target import (
    TargetNames,
    fit_indicator_encoder,
    get_target_names,
    read_target_matrix,
    require_target_count,
    split_targets,
)
from quickwood.data.survival import read_signed_durations
from quickwood.estimators.argument_parsing import (
    ClassWeight,
    compute_class_weights,
    parse_offset,
    parse_validation_groups,
)
from quickwood.estimators.fit_context import LabeledTable
from quickwood.estimators.params import ParamOverrides
from quickwood.estimators.table_model import TableModel
from quickwood.features.pruning import prune_rare_tags

type ColumnArgument = ColumnLike | str  # one value per row, or the name of a column of X
type EvalPair = tuple[TableLike, ColumnArgument]
type EvalSetArgument = EvalPair | Sequence[EvalPair]
type EvalColumnArgument = ColumnArgument | Sequence[ColumnArgument | None]  # parallel to eval_set


@dataclass(frozen=True)
class FitArguments:
    """The data arguments of `fit` or `score`, as the user passed them."""

    X: TableLike
    y: ColumnArgument
    sample_weight: ColumnArgument | None = None
    offset: ColumnArgument | None = None
    group: ColumnArgument | None = None
    eval_sets: Sequence["FitArguments"] = ()
    validation_groups: ColumnArgument | None = None
    event: ColumnArgument | None = None

    def with_eval_sets(
        self,
        eval_set: EvalSetArgument | None,
        eval_sample_weight: EvalColumnArgument | None,
        eval_offset: EvalColumnArgument | None,
        eval_group: EvalColumnArgument | None = None,
        eval_event: EvalColumnArgument | None = None,
    ) -> "FitArguments":
        """Return a copy with evaluation sets.

        `eval_set` is a pair (X, y), or a list of pairs with a list for each other argument.
        """
        if eval_set is None:
            return self
        is_single_pair = isinstance(eval_set, tuple) and not all(
            isinstance(item, tuple) for item in eval_set
        )
        pairs = _validate_eval_pairs([eval_set] if is_single_pair else eval_set)
        weights, offsets, groups, events = (
            _expand_eval_argument(name, [value] if is_single_pair else value, default, len(pairs))
            for name, value, default in (
                ("eval_sample_weight", eval_sample_weight, self.sample_weight),
                ("eval_offset", eval_offset, self.offset),
                ("eval_group", eval_group, self.group),
                ("eval_event", eval_event, self.event),
            )
        )
        if self.offset is not None and any(offset is None for offset in offsets):
            raise InputError("eval_set needs eval_offset when offset is given")
        if any((event is None) != (self.event is None) for event in events):
            raise InputError("eval_set needs eval_event if, and only if, event is given")
        eval_sets = [
            FitArguments(X, y, weight, offset, group, event=event)
            for (X, y), weight, offset, group, event in zip(
                pairs, weights, offsets, groups, events, strict=True
            )
        ]
        return replace(self, eval_sets=eval_sets)

    def resolve_columns(
        self, context: ExecutionContext = SERIAL_CONTEXT
    ) -> tuple[RawTable, "FitArguments"]:
        """Open `X`; return its feature columns, and the arguments with column names looked up.

        `offset` is looked up later, by `parse_offset`.
        """
        raw_table = to_raw_table(self.X, context)
        if getattr(self.y, "ndim", 1) == 2 and getattr(self.y, "shape", ())[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected"
            warnings.warn(message, DataConversionWarning, stacklevel=5)
        features, y = split_targets(raw_table, self.y)
        sample_weight, group, event = (
            raw_table[value] if isinstance(value, str) else value
            for value in (self.sample_weight, self.group, self.event)
        )
        non_feature_columns = [
            value
            for value in (self.sample_weight, self.offset, self.group, get_column_name(self.event))
            if isinstance(value, str)
        ]
        resolved = FitArguments(raw_table, y, sample_weight, self.offset, group, event=event)
        return features.drop(non_feature_columns), resolved


def _validate_eval_pairs(eval_set: object) -> Sequence[EvalPair]:
    if isinstance(eval_set, tuple | list) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 for pair in eval_set
    ):
        return eval_set
    raise InputError(
        f"eval_set must be a pair (X, y) or a list of pairs, got {type(eval_set).__name__}"
    )


def _expand_eval_argument(
    name: str, values: object, training_value: ColumnArgument | None, eval_set_count: int
) -> list[ColumnArgument | None]:
    """Return one value per evaluation set. None becomes the training column's name, if any."""
    default = training_value if isinstance(training_value, str) else None
    if values is None:
        return [default] * eval_set_count
    if not isinstance(values, Collection) or len(values) != eval_set_count:
        raise InputError(
            f"{name} must be a list with one entry for each of the {eval_set_count} pairs "
            "in eval_set"
        )
    return [default if value is None else value for value in values]


def get_column_name(values: ColumnArgument | None) -> str | None:
    """Return a column argument's name: the string itself, or the name of a Series."""
    name = values if isinstance(values, str) else getattr(values, "name", None)
    return name if isinstance(name, str) and name else None


@dataclass(frozen=True)
class TrainingData:
    """The typed form of `FitArguments`. `label_encoder` is None unless the target is classes."""

    schema: Schema
    label_encoder: LabelEncoder | None
    train_set: LabeledTable
    eval_sets: list[LabeledTable]
    target_names: TargetNames = ()

    @property
    def class_count(self) -> int:
        return _count_classes(self.label_encoder)


def read_training_data(
    arguments: FitArguments,
    *,
    is_classifier: bool,
    user_params: ParamOverrides,
    categorical_features: ColumnSelection,
    time_features: ColumnSelection,
    content: ContentSelection,
    class_weight: ClassWeight | None,
    init_model: TableModel | None,
    context: ExecutionContext,
) -> TrainingData:
    """Convert `arguments` with the schema and classes of `init_model`, or with inferred ones."""
    features, resolved = arguments.resolve_columns(context)
    target: np.ndarray
    names = get_target_names(resolved.y) if init_model is None else init_model.target_names
    if names and class_weight is not None:
        raise InputError(
            f"class_weight needs one target, got {len(names)} labels: use sample_weight"
        )
    if init_model is None:
        time_columns = resolve_column_selection(features, time_features, "time_features")
        schema, table = infer_schema(
            features, categorical_features, (), time_columns, context, content
        )
        schema, table = prune_rare_tags(schema, table)
        if isinstance(resolved.y, RawTable):
            label_encoder = fit_indicator_encoder(resolved.y) if is_classifier else None
            target = encode_target(resolved.y, label_encoder, names)
        elif is_classifier:
            label_encoder, target = fit_label_encoder(resolved.y)
        else:
            label_encoder, target = None, read_numeric_target(resolved.y)
    elif is_classifier != (init_model.label_encoder is not None):
        raise InputError("init_model must be of the same kind: both classifiers, or neither")
    else:
        schema, label_encoder = init_model.schema, init_model.label_encoder
        schema = schema.with_new_categories(features)
        table = schema.convert_table(features, context)
        schema, table = prune_rare_tags(schema, table, init_model.schema)
        target = encode_target(resolved.y, label_encoder, names)
    if label_encoder and len(label_encoder.classes) == 1:
        raise InputError(f"the target has only one class, {label_encoder.classes[0].item()!r}")

    output_count = len(names) or _count_outputs(label_encoder, user_params)
    train_set = _build_labeled_table(table, target, resolved, output_count, user_params.loss)
    if arguments.validation_groups is not None:
        column = get_column_name(arguments.validation_groups)
        train_set = replace(
            train_set,
            validation_groups=parse_validation_groups(
                arguments.validation_groups, resolved.X, table.row_count
            ),
            validation_group_column=column if column in schema.column_types else None,
        )
    eval_sets = []
    for eval_arguments in arguments.eval_sets:
        eval_features, eval_resolved = eval_arguments.resolve_columns()
        eval_table = schema.convert_table(eval_features, context.to_local())
        eval_target = encode_target(eval_resolved.y, label_encoder, names)
        eval_sets.append(
            _build_labeled_table(
                eval_table, eval_target, eval_resolved, output_count, user_params.loss
            )
        )

    if label_encoder and class_weight is not None:
        class_weights = compute_class_weights(class_weight, label_encoder, target, train_set.weight)
        train_set = _apply_class_weights(train_set, class_weights)
        eval_sets = [_apply_class_weights(eval_set, class_weights) for eval_set in eval_sets]
    if train_set.weight is not None and not train_set.weight.all():
        # Rows of weight 0 must not affect bins, counts or `min_samples_leaf`.
        train_set = train_set.take_rows(np.flatnonzero(train_set.weight))
    return TrainingData(schema, label_encoder, train_set, eval_sets, names)


def read_labeled_table(
    arguments: FitArguments, model: TableModel, context: ExecutionContext
) -> LabeledTable:
    """Convert `arguments` with the schema and the targets of a fitted `model`."""
    features, resolved = arguments.resolve_columns(context)
    table = model.schema.convert_table(features, context)
    target = encode_target(resolved.y, model.label_encoder, model.target_names)
    return _build_labeled_table(table, target, resolved, model.booster.output_count, None)


def _count_classes(label_encoder: LabelEncoder | None) -> int:
    return len(label_encoder.classes) if label_encoder else 0


def _count_outputs(label_encoder: LabelEncoder | None, user_params: ParamOverrides) -> int:
    """Return the number of margins per row, which determines the shape of an offset."""
    class_count = _count_classes(label_encoder)
    if class_count > 2:
        return class_count
    if user_params.loss == "quantile" and user_params.quantile is not None:
        return np.size(user_params.quantile)
    return 1


def encode_target(y: Any, label_encoder: LabelEncoder | None, names: TargetNames) -> np.ndarray:
    """Convert a resolved `y` for a model with these classes and, if it has several, targets."""
    if names:
        return read_target_matrix(y, names, is_binary=label_encoder is not None)
    require_target_count(y, 1)
    return label_encoder.encode(y) if label_encoder else read_numeric_target(y)


def _build_labeled_table(
    table: Table, target: np.ndarray, resolved: FitArguments, output_count: int, loss: object
) -> LabeledTable:
    if resolved.event is not None:
        if target.ndim > 1:
            raise InputError(f"loss={loss!r} needs one target, got {target.shape[1]}")
        target = read_signed_durations(target, resolved.event, str(loss))
    row_count = table.row_count
    shape = (row_count, output_count) if output_count > 1 else (row_count,)
    offset = None if resolved.offset is None else parse_offset(resolved.offset, resolved.X, shape)
    group = None if resolved.group is None else read_groups(resolved.group, row_count)
    weight = read_weights(resolved.sample_weight, row_count)
    return LabeledTable(table, target, weight, offset, group)


def _apply_class_weights(labeled_table: LabeledTable, class_weights: np.ndarray) -> LabeledTable:
    sample_weight = 1 if labeled_table.weight is None else labeled_table.weight
    return replace(labeled_table, weight=class_weights[labeled_table.target] * sample_weight)
