"""The input and the result of a training recipe."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from quickwood.boosting import Booster, BoostingParams, Dataset, PermutedMatrix, RoundResult
from quickwood.boosting.early_stopping import RoundCallback
from quickwood.core.errors import InputError
from quickwood.core.execution import SERIAL_CONTEXT, ExecutionContext
from quickwood.core.matrix import FeatureMatrix
from quickwood.core.parameters import get_parameter_specs
from quickwood.data import ColumnName, EmbeddingType, Schema, Table
from quickwood.estimators.interval_model import IntervalModel
from quickwood.estimators.params import ParamOverrides
from quickwood.features import CenteredTarget, FeaturePipeline, TrainingFeatures
from quickwood.features.target import clip_outliers
from quickwood.features.transforms import MaskedValue
from quickwood.jit.random import generate_permutation
from quickwood.objectives import SURVIVAL_LOSSES, Labels, create_objective

_ROUNDS_PER_PROGRESS_LINE = 10


@dataclass(frozen=True)
class LabeledTable:
    """A typed table with each row's target, sample weight, offset and query group.

    Attributes
    ----------
    validation_groups : int32 array of shape (row_count,) or None
        The non-negative code of each row's entity, if the user gave `validation_groups`.
    validation_group_column : str or None
        The feature column that holds those entities, if there is one.
    """

    table: Table
    target: np.ndarray
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    group: np.ndarray | None = None
    validation_groups: np.ndarray | None = None
    validation_group_column: ColumnName | None = None

    @property
    def row_count(self) -> int:
        return len(self.target)

    def to_dataset(self, matrix: FeatureMatrix | None) -> Dataset:
        """Return the engine's dataset with the features `matrix`; None gives only the labels."""
        return Dataset(matrix, self.target, self.weight, self.offset, self.group)

    def take_rows(self, row_indices: np.ndarray) -> "LabeledTable":
        """Return the rows at `row_indices`. A distributed table stays distributed."""
        weight, offset, group, validation_groups = (
            None if values is None else values[row_indices]
            for values in (self.weight, self.offset, self.group, self.validation_groups)
        )
        table = self.table.take_distributed_rows(row_indices)
        return replace(
            self,
            table=table,
            target=self.target[row_indices],
            weight=weight,
            offset=offset,
            group=group,
            validation_groups=validation_groups,
        )


@dataclass(frozen=True)
class FitResult:
    """A feature pipeline, the booster that reads its output, and the estimator's `settings_`."""

    pipeline: FeaturePipeline
    booster: Booster
    settings: dict[str, object]
    intervals: IntervalModel | None = None


@dataclass(frozen=True)
class FitContext:
    """The validated data and options of one call of `fit`.

    Attributes
    ----------
    class_count : int
        Number of classes, which is 2 for several labels, or 0 if the target is numeric.
    user_params : ParamOverrides
        The parameters that the user set, which override every recipe's. It always includes `loss`
        and `random_state`.
    monotone_constraints : dict
        1 or -1 for each constrained column.
    interaction_groups : list of set, or None
        The groups of columns that may appear in the same branch.
    callbacks : sequence of callable
        The user's callbacks.
    target_config : ParamOverrides
        Whether several targets share their trees, once the default recipe has chosen.
    """

    schema: Schema
    train_set: LabeledTable
    eval_sets: Sequence[LabeledTable]
    class_count: int
    user_params: ParamOverrides
    monotone_constraints: dict[ColumnName, int] = field(default_factory=dict)
    interaction_groups: list[set[ColumnName]] | None = None
    callbacks: Sequence[RoundCallback] = ()
    is_verbose: bool = False
    execution: ExecutionContext = SERIAL_CONTEXT
    target_config: ParamOverrides = field(default_factory=ParamOverrides)

    @property
    def is_multiclass(self) -> bool:
        return self.class_count > 2

    @property
    def target_count(self) -> int:
        return math.prod(self.train_set.target.shape[1:])

    @property
    def output_count(self) -> int:
        """The number of targets, or of classes if there are more than two."""
        return self.class_count if self.is_multiclass else self.target_count

    @property
    def is_multi_output(self) -> bool:
        return self.output_count > 1

    @property
    def has_separate_trees(self) -> bool:
        """Whether the default recipe grows trees for each of several targets."""
        return self.target_config.vector_leaves is False

    @property
    def has_class_indices(self) -> bool:
        """Whether the target is one class per row, by which samples are stratified."""
        return self.class_count > 0 and self.target_count == 1

    @property
    def is_survival(self) -> bool:
        """Whether the target holds durations that are negated if censored."""
        return self.user_params.loss in SURVIVAL_LOSSES

    @property
    def seed(self) -> int:
        return self.user_params.random_state or 0

    @property
    def effort(self) -> float:
        return self.user_params.effort or 1

    @property
    def crossable_columns(self) -> list[ColumnName]:
        """The columns that derived features may combine: neither constrained nor embeddings."""
        if self.interaction_groups is not None:
            return []
        return [
            name
            for name in self.schema.names
            if name not in self.monotone_constraints
            and not isinstance(self.schema[name], EmbeddingType)
        ]

    @property
    def round_callbacks(self) -> list[RoundCallback]:
        """The user's callbacks, followed by the progress printer if `is_verbose`."""
        return [*self.callbacks, *([_print_round_result] if self.is_verbose else [])]

    @cached_property
    def clipped_target(self) -> np.ndarray:
        """The target for trials: regression outliers are clipped, so they cannot decide a trial."""
        if self.class_count or self.is_survival or self.train_set.group is not None:
            return self.train_set.target
        return clip_outliers(self.train_set.target)

    def with_time_fraction(self, fraction: float) -> "FitContext":
        """Return this context with `fraction` of the remaining time, if there is a time limit."""
        if self.user_params.time_limit is None:
            return self
        return replace(self, execution=self.execution.with_time_fraction(fraction))

    def build_centered_target(self) -> CenteredTarget:
        """Return the training target in the form that target encoding uses."""
        train_set = self.train_set
        target = train_set.target
        if self.is_survival:  # the martingale residuals of a model without features
            risk_sets = train_set.to_dataset(None).labels.risk_sets
            target = risk_sets.is_event - risk_sets.compute_expected_counts(np.ones(len(target)))
        return CenteredTarget.from_target(target, self.class_count or None, train_set.weight)

    def compute_survival_residuals(self, labels: Labels, margins: np.ndarray) -> np.ndarray:
        """Return the negative gradients, which unlike errors in the duration respect censoring."""
        params = BoostingParams(**self.user_params.select_params("loss", "aft_scale").to_dict())
        objective = create_objective(params, labels)
        return -objective.compute_gradients(objective.encode_labels(labels), margins)[0]

    def build_train_dataset(
        self, features: TrainingFeatures, permutation_count: int, params: BoostingParams
    ) -> Dataset:
        """Return the training rows, target encoded under `permutation_count` permutations.

        The first permutation determines the leaf values and the others the tree structure.
        """
        seeds = range(params.random_state, params.random_state + permutation_count)
        with self.execution.timer.measure("build_features"):
            matrices = [features.build_matrix(seed, context=self.execution) for seed in seeds]
        if params.boosting == "ordered" and features.pipeline.target_encoders:
            # Ordered boosting must visit the rows in the order of their target encoding.
            # Otherwise a row's target leaks into its own margin through the encoded features.
            permutations = [
                PermutedMatrix(matrices[index], self._compute_row_order(features, seeds[index]))
                for index in range(1, permutation_count) or [0]
            ]
        else:
            permutations = [PermutedMatrix(matrix) for matrix in matrices[1:]]
        return replace(self.train_set.to_dataset(matrices[0]), permutations=permutations)

    def _compute_row_order(self, features: TrainingFeatures, seed: int) -> np.ndarray:
        """Return the order in which target encoding with `seed` visits the training rows."""
        if features.timestamps is None:
            return generate_permutation(self.train_set.row_count, seed)
        return np.argsort(features.timestamps, kind="stable")

    def build_eval_datasets(self, pipeline: FeaturePipeline) -> list[Dataset]:
        """Return the evaluation sets, transformed by `pipeline`."""
        with self.execution.timer.measure("build_features"):
            return [
                eval_set.to_dataset(pipeline.transform(eval_set.table, self.execution))
                for eval_set in self.eval_sets
            ]

    def resolve_params(self, config: ParamOverrides, pipeline: FeaturePipeline) -> BoostingParams:
        """Return the engine's parameters: `config`, overridden by the user's, plus constraints."""
        engine_specs = get_parameter_specs(BoostingParams)
        merged_params = (config | self.user_params).to_dict()
        values = {name: value for name, value in merged_params.items() if name in engine_specs}
        for name in ("max_leaves", "max_depth"):
            if values.get(name) == 0:  # no limit
                values[name] = None
        needs_scalar_leaves = self.monotone_constraints or pipeline.categorical_indices
        if self.target_count > 1 and needs_scalar_leaves and not self.user_params.vector_leaves:
            values["vector_leaves"] = False
        return BoostingParams(
            **values,
            classes=self.class_count,
            categorical=pipeline.categorical_indices,
            monotonic_cst=self._map_monotone_constraints(pipeline),
            interaction_cst=self._map_interaction_groups(pipeline),
        )

    def _map_monotone_constraints(self, pipeline: FeaturePipeline) -> list[int] | None:
        """Translate the constraints from input columns to the features of `pipeline`."""
        if not self.monotone_constraints:
            return None
        directions = [0] * len(pipeline.names)
        for name, direction in self.monotone_constraints.items():
            if name not in pipeline.passthrough_indices:
                raise InputError(
                    f"monotonic_cst names {name!r}, which is not a numeric or time column"
                )
            directions[pipeline.passthrough_indices[name]] = direction
        for index, transform in enumerate(pipeline.transforms, len(pipeline.numeric_columns)):
            if isinstance(transform, MaskedValue):
                directions[index] = self.monotone_constraints.get(transform.column, 0)
        return directions

    def _map_interaction_groups(self, pipeline: FeaturePipeline) -> list[list[int]] | None:
        """Return, for each group, the features that are computed only from its columns."""
        if self.interaction_groups is None:
            return None
        source_columns = pipeline.source_columns
        return [
            [index for index, columns in enumerate(source_columns) if group.issuperset(columns)]
            for group in self.interaction_groups
        ]


def _print_round_result(result: RoundResult) -> None:
    if result.round % _ROUNDS_PER_PROGRESS_LINE == 0:
        metrics = "; ".join(
            f"{metric}: " + ", ".join(f"{name} {score:.6g}" for name, score in scores.items())
            for metric, scores in result.scores_by_metric.items()
        )
        print(f"round {result.round}: {metrics}", file=sys.stderr)
