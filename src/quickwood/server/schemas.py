"""Request and response bodies, from which the OpenAPI schema is generated."""

from datetime import datetime
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from quickwood.model_api import RecommendOptions
from quickwood.server.limits import MAX_K, MAX_REASONS, MAX_ROWS, MAX_USERS

_ID_TYPES = frozenset({str, int, float})
_ID_MESSAGE = "an id must be a string or a number"


def _validate_id(value: object) -> object:
    if type(value) not in _ID_TYPES:
        raise ValueError(_ID_MESSAGE)
    return value


def _validate_list(element_types: frozenset[type], message: str, value: object) -> object:
    """Check the types only, because Pydantic's own validation would copy every element."""
    if type(value) is not list:
        raise ValueError("Input should be a valid list")
    if len(value) > MAX_ROWS:
        raise ValueError(f"List should have at most {MAX_ROWS:,} items, not {len(value):,}")
    if not element_types.issuperset(map(type, value)):
        index = next(index for index, item in enumerate(value) if type(item) not in element_types)
        raise PydanticCustomError("list_element", message, {"index": index})
    return value


_validate_ids = partial(_validate_list, _ID_TYPES, _ID_MESSAGE)
_validate_objects = partial(_validate_list, frozenset({dict}), "a row must be an object")
_validate_rows = partial(
    _validate_list, frozenset({dict, list}), "a row must be an object or an array"
)


def _validate_candidates(value: object) -> object:
    has_objects = type(value) is list and value and type(value[0]) is dict
    return _validate_objects(value) if has_objects else _validate_ids(value)


def _validate_item_selection(value: object) -> object:
    """Validate a list of item ids, or an object of such lists by user id."""
    if type(value) is not dict:
        return _validate_ids(value)
    for items in value.values():
        _validate_ids(items)
    if (count := count_items(value)) > MAX_ROWS:
        raise ValueError(f"the lists should have at most {MAX_ROWS:,} items in all, not {count:,}")
    return value


def count_items(selection: list[Any] | dict[str, list[Any]] | None) -> int:
    """Return the number of ids in a `JsonItemSelection`."""
    return (
        sum(map(len, selection.values())) if isinstance(selection, dict) else len(selection or ())
    )


JsonItemSelection = Annotated[
    Any,
    PlainValidator(
        _validate_item_selection,
        json_schema_input_type=list[str | int] | dict[str, list[str | int]],
    ),
]
JsonId = Annotated[Any, PlainValidator(_validate_id, json_schema_input_type=str | int)]
JsonIds = Annotated[Any, PlainValidator(_validate_ids, json_schema_input_type=list[str | int])]
JsonObjects = Annotated[
    Any, PlainValidator(_validate_objects, json_schema_input_type=list[dict[str, Any]])
]
JsonRows = Annotated[
    Any, PlainValidator(_validate_rows, json_schema_input_type=list[dict[str, Any] | list[Any]])
]
JsonCandidates = Annotated[
    Any,
    PlainValidator(
        _validate_candidates, json_schema_input_type=list[str | int] | list[dict[str, Any]]
    ),
]


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class PredictRequest(_StrictRequest):
    rows: JsonRows = Field(description="Objects by column name, or arrays in the training order")
    interval: float | None = Field(
        None, gt=0, lt=1, description="Regressor: the coverage of an added prediction interval"
    )


class _TopKRequest(_StrictRequest):
    """The fields that /rank, /recommend and /similar share."""

    k: int = Field(10, ge=1, le=MAX_K, description="The length of each list")
    allow: JsonIds | None = Field(None, description="List only these items")
    deny: JsonItemSelection | None = Field(
        None, description="Never list these items. Recommender: also an object of lists by user"
    )
    where: dict[str, Any] | None = Field(None, description="A condition on each item attribute")
    reasons: int = Field(0, ge=0, le=MAX_REASONS, description="The number of reasons per item")
    context: dict[str, Any] | None = Field(None, description="A click model's other columns")
    score_weights: dict[str, float] | None = Field(
        None, description="Click model: the weight of each outcome in the score"
    )
    bid: str | None = Field(None, description="Click model: the column that multiplies the score")
    exploration: float | None = Field(
        None, description="Click model: the probability of a random list. Adds propensities"
    )
    random_state: int | None = Field(None, description="Click model: the seed of exploration")
    max_per: dict[str, int] | None = Field(
        None, description="Recommender: by attribute, the maximum item count per value"
    )
    diversity: float | None = Field(None, description="Recommender: the weight of dissimilarity")

    def to_options(self, **other_options: Any) -> RecommendOptions:
        """Return the model's options: the shared fields, overridden by `other_options`."""
        options: dict[str, Any] = {
            "k": self.k,
            "allow": self.allow,
            "user_denials" if type(self.deny) is dict else "deny": self.deny,
            "max_per": self.max_per,
            "diversity": self.diversity,
            "where": self.where,
            "reason_count": self.reasons,
            "context": self.context,
            "score_weights": self.score_weights,
            "bid": self.bid,
            "exploration": self.exploration,
            "random_state": self.random_state,
        }
        return RecommendOptions(uses_current_time=True, **(options | other_options))


class RankRequest(_TopKRequest):
    user: JsonId | None = Field(description="null for an unknown user, or a model without users")
    items: JsonCandidates | None = Field(
        None,
        description="The candidates, by default the whole catalog: ids or, for a click model, "
        "objects with the item column and their own columns",
    )


class RecommendRequest(_TopKRequest):
    users: Annotated[list[JsonId], Field(min_length=1, max_length=MAX_USERS)] | None = None
    recent: JsonItemSelection | None = Field(
        None, description="Items just chosen, oldest first: by users, or by an anonymous user"
    )

    @model_validator(mode="after")
    def _validate_users(self) -> Self:
        if self.users is None and type(self.recent) is not list:
            raise ValueError("give either users or recent, the list of an anonymous user")
        if len(self.users or ()) * self.k > MAX_ROWS:
            raise ValueError(f"users times k must be at most {MAX_ROWS:,}")
        return self


class SimilarRequest(_TopKRequest):
    items: Annotated[list[JsonId], Field(min_length=1, max_length=MAX_USERS)]

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if len(self.items) * self.k > MAX_ROWS:
            raise ValueError(f"items times k must be at most {MAX_ROWS:,}")
        return self


class ObserveRequest(_StrictRequest):
    rows: JsonObjects | None = Field(None, description="Events, whose labels may follow later")
    users: JsonObjects | None = Field(None, description="New or changed user attributes")
    items: JsonObjects | None = Field(None, description="New or changed item attributes")
    labels: JsonObjects | None = Field(None, description="Outcomes, each with its event id")
    delete_users: JsonIds | None = Field(None, description="The ids of the users to delete")

    def to_batch(self) -> dict[str, Any]:
        """Return the fields that are not empty."""
        return {name: value for name, value in vars(self).items() if value}

    @model_validator(mode="after")
    def _validate_atomicity(self) -> Self:
        names = list(self.to_batch())
        if len(names) > 1 and (self.labels or self.delete_users):
            raise ValueError(f"labels and delete_users need requests of their own, got {names}")
        return self


class _Response(BaseModel):
    model_hash: str = Field(description="The SHA-256 of the model file that answered")


class PredictResponse(_Response):
    predictions: list[dict[str, Any]] = Field(description="One object for each row, in order")


class RankedItem(BaseModel):
    model_config = ConfigDict(extra="allow")  # probabilities, reasons and effects

    user: str | int | float | None = Field(None, description="Absent for an anonymous user")
    query: str | int | float | None = Field(None, description="/similar: the requested item")
    item: str | int | float
    rank: int
    score: float
    propensity: float | None = Field(None, description="The probability of this item at this rank")


class RankingResponse(_Response):
    items: list[RankedItem]


class ObserveResponse(_Response):
    counts: dict[str, int] = Field(description="The number of rows that were counted, and so on")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The invalid field or value, and the cause")


class HealthResponse(_Response):
    status: str
    kind: str
    version: int = Field(description="How many times this worker has loaded a model")
    loaded_at: datetime
    reload_error: str | None = Field(description="Why the file now on disk is not being served")
    replay_warning: str | None = Field(description="Which observed batches the model lacks")
    columns: dict[str, str] = Field(description="What each row to predict must hold")
