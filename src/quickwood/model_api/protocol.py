"""The `FittedModel` protocol."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import to_raw_table
from quickwood.jit.random import generate_permutation

if TYPE_CHECKING:
    import pyarrow as pa

    from quickwood.boosting import Booster
    from quickwood.data import ColumnName, RawTable, Schema, Table, TableLike
    from quickwood.data.attribute_filter import AttributeFilter
    from quickwood.features import FeaturePipeline
    from quickwood.model_api.evaluation import (
        BaselineComparison,
        EvaluateOptions,
        LabeledPredictions,
        PolicyOptions,
    )
    from quickwood.model_api.profile import DataProfile, DriftSample
    from quickwood.model_api.signature import ModelSignature
    from quickwood.model_api.unit_metrics import UnitMetrics

type Ids = Sequence[object]
type MetricValues = dict[str, Any]
"""Metric names to numbers, or to nested breakdowns. The keys are documented for each model."""


@dataclass(frozen=True)
class RecommendOptions:
    """The options of a top-k request."""

    k: int = 10
    allow: Ids | None = None
    deny: Ids | None = None
    context: Mapping[Any, object] | None = None  # a click model's other columns
    reason_count: int = 0  # per item, for known users
    uses_current_time: bool = False  # if `context` has no time, even for a model of an old log
    where: AttributeFilter | None = None
    # The arguments of `ClickModel.rank`, whose `items` is `candidates`.
    candidates: TableLike | Ids | None = None
    score_weights: Mapping[Any, float] | None = None
    bid: ColumnName | None = None
    exploration: float | None = None
    random_state: int | np.random.Generator | None = None
    # The arguments of `Recommender.recommend`, whose `deny` is either `deny` or `user_denials`.
    recent: Ids | Mapping[Any, Ids] | None = None
    user_denials: TableLike | Mapping[Any, Ids] | None = None
    max_per: Mapping[Any, int] | None = None
    diversity: float | None = None


class EventClock(NamedTuple):
    """How far a model has read its stream of events, in microseconds of event time."""

    latest_us: int
    replay_start_us: int  # earlier events need not be offered to `observe` again


@dataclass(frozen=True)
class ModelMetadata:
    """What `quickwood inspect`, the plots and the report show of a model."""

    schema: Schema  # the columns that SHAP values and partial dependence refer to
    feature_names: list[str]  # the inputs of the trees
    column_types: dict[ColumnName, str]
    column_roles: dict[ColumnName, str]
    settings: dict[str, object]
    prediction_name: str  # an axis label for the result of `predict_table`
    class_names: list[str] | None = None
    pipeline: FeaturePipeline | None = None  # if known, maps a split back to its categories
    column_gains: dict[ColumnName, float] | None = None  # if gain can be attributed to columns
    summary: dict[str, object] = field(default_factory=dict)  # facts particular to the model's kind
    target_names: list[str] | None = None  # if each output has its own target

    def get_output_name(self, output: int) -> str:
        """Return the target or the class name of an output, or else its index."""
        if self.target_names:
            name = self.target_names[output]
            return f"output {output}" if name == str(output) else name
        return self.class_names[output] if self.class_names else f"output {output}"


class FittedModel(Protocol):
    """A fitted model of any kind.

    Implementations subclass this protocol. An operation that one does not override raises
    `InputError`, which names the model's kind.
    """

    kind: str
    """The name of the public class."""
    user_column: ColumnName | None = None
    weight_column: ColumnName | None = None
    """The column that weights the metrics of `evaluate`, if the rows have it."""

    @property
    def input_schema(self) -> Schema:
        """The columns of a raw input row."""

    @property
    def signature(self) -> ModelSignature:
        """What clients depend on, and a replacement of this model must keep."""

    def create_unsupported_error(self, operation: str) -> InputError:
        """Return the error for an operation that this kind of model does not support."""
        return InputError(f"this model is a {self.kind}, which cannot {operation}")

    # Serving

    def predict_columns(self, data: TableLike) -> dict[str, np.ndarray]:
        """Score raw rows, and return the output columns by name."""
        raise self.create_unsupported_error("score rows: use recommend")

    def predict_interval_columns(self, data: TableLike, coverage: float) -> dict[str, np.ndarray]:
        """Return the lower and upper bounds of each row's prediction interval, by column name."""
        raise self.create_unsupported_error("predict intervals: train a regressor")

    def recommend(self, users: Ids, options: RecommendOptions) -> pa.Table:
        """Return the top-k list of each user, with columns user, item, rank and score."""
        raise self.create_unsupported_error("rank or recommend: train with user and item columns")

    def rank_for_user(self, user: object, options: RecommendOptions) -> list[dict[str, Any]]:
        """Return the rows of `recommend` for one user. An override can avoid the cost of Arrow."""
        return self.recommend([user], options).to_pylist()

    def recommend_for_anonymous_user(
        self, recent_items: Ids, options: RecommendOptions
    ) -> pa.Table:
        """Return the top-k list of an anonymous user, given their items from oldest to newest."""
        raise self.create_unsupported_error("recommend from recent items: train a Recommender")

    def recommend_all(self, options: RecommendOptions) -> Iterator[pa.Table]:
        """Yield the top-k lists of all known users, in batches."""
        raise self.create_unsupported_error("rank or recommend: train with user and item columns")

    def find_similar_items(self, items: Ids, options: RecommendOptions) -> pa.Table:
        """Return the top-k list of each item, with columns query, item, rank and score."""
        raise self.create_unsupported_error("find similar items: train a Recommender")

    def observe(
        self, data: TableLike | None, users: TableLike | None = None, items: TableLike | None = None
    ) -> dict[str, int]:
        """Add new events and side-table rows, and return the event counts by outcome."""
        raise self.create_unsupported_error("be updated: train it again")

    @property
    def event_clock(self) -> EventClock | None:
        """None for a model without event times."""
        return None

    def observe_labels(self, data: TableLike) -> dict[str, int]:
        """Join late labels to their events by event id, and return the row counts by result."""
        raise self.create_unsupported_error("join late labels: train a ClickModel with event_id")

    def delete_users(self, ids: Ids) -> dict[str, int]:
        """Remove everything that is keyed by the user `ids`, and return their counts by result."""
        raise self.create_unsupported_error("delete users: train it again without their rows")

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file."""

    def warm_up(self) -> None:
        """Load the kernels and index the vocabularies, so that the first request is not slow."""
        with suppress(InputError):
            self.predict_columns([dict.fromkeys(self.input_schema.names)])
        with suppress(InputError):
            self.recommend([None], RecommendOptions(uses_current_time=True))

    # Evaluation

    def evaluate(self, data: TableLike, options: EvaluateOptions) -> MetricValues:
        """Compute the model's metrics on labeled rows."""

    def predict_labeled(self, data: TableLike, options: EvaluateOptions) -> LabeledPredictions:
        """Return labeled rows with the predictions that `evaluate` scores."""
        raise self.create_unsupported_error("predict the label of a row: it only orders items")

    def compare_with_baseline(
        self,
        data: RawTable,
        options: EvaluateOptions,
        metrics: MetricValues,
        slice_columns: Sequence[ColumnName],
    ) -> BaselineComparison:
        """Score a trivial baseline beside the model. `metrics` is the result of `evaluate`."""

    def compute_unit_metrics(self, data: RawTable, options: EvaluateOptions) -> UnitMetrics:
        """Return the per-unit values whose means are the metrics of `evaluate`."""

    def evaluate_policy(
        self, data: TableLike, policy: RecommendOptions, options: PolicyOptions
    ) -> MetricValues:
        """Estimate the reward of `recommend` with the options `policy`, from propensities."""
        raise self.create_unsupported_error("evaluate a policy: train a click model")

    # Drift

    @property
    def profile(self) -> DataProfile | None:
        """The distributions of the training data. None for a file of format 1."""

    def sample_for_drift(self, data: RawTable) -> DriftSample:
        """Return the columns and the scores of unlabeled rows, as `profile` summarizes them."""

    # Inspection

    @property
    def metadata(self) -> ModelMetadata: ...

    @property
    def has_trees(self) -> bool:
        """False for a recommender that fell back to a single retriever."""
        return True

    @property
    def booster(self) -> Booster:
        """The trees. Raises `InputError` unless `has_trees`."""

    def sample_table(self, data: TableLike, max_row_count: int) -> Table:
        """Return a deterministic sample of `data` in the columns of `metadata.schema`."""

    def predict_table(self, table: Table) -> np.ndarray:
        """Predict the rows of `sample_table`, as (rows,) or (rows, outputs)."""

    def compute_shap_values(self, table: Table) -> np.ndarray:
        """Explain the rows of `sample_table`, as (rows, [outputs,] columns + 1)."""


class FittedModelFactory(Protocol):
    """The constructors of one package's implementations of `FittedModel`."""

    def from_record(self, kind: str, record: Any, n_jobs: int | None) -> FittedModel:
        """Wrap the record of a model file."""

    def from_model(self, kind: str, model: Any) -> FittedModel:
        """Wrap a fitted instance of the public class `kind`."""


def sample_raw_rows(data: TableLike, max_row_count: int) -> RawTable:
    """Return at most `max_row_count` rows of `data`, always the same ones."""
    raw_table = to_raw_table(data)
    if not raw_table.row_count:
        raise InputError("data has no rows")
    if raw_table.row_count <= max_row_count:
        return raw_table
    return raw_table.take_rows(
        np.sort(generate_permutation(raw_table.row_count, 0)[:max_row_count])
    )
