"""The handlers of the JSON routes."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from math import isfinite
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from quickwood.model_api import FittedModel
from quickwood.server import schemas
from quickwood.server.metrics import ServerMetrics
from quickwood.server.observer import Observer
from quickwood.server.reloading import ModelReloader

# Up to this size, scoring on the event loop is faster than a round trip to a worker thread.
_MAX_INLINE_ROWS = 256
_MAX_MONITORED_OUTPUTS = 4

type Reply = tuple[bytes, str]
"""A JSON body, and the hash of the model that produced it."""


class Route(NamedTuple):
    """A handler, which takes the parsed and the raw body. Without `request_type` it is a GET."""

    handler: Callable[[Any, bytes], Awaitable[Reply]]
    request_type: type[BaseModel] | None
    response_type: type[BaseModel]
    requires_token: bool = False


class RouteHandlers:
    """The routes of one worker, by path in `routes`."""

    def __init__(
        self, reloader: ModelReloader, observer: Observer | None, metrics: ServerMetrics
    ) -> None:
        self.reloader, self.metrics = reloader, metrics
        self._observer = observer
        self._observe_executor = ThreadPoolExecutor(1)  # batches apply in their order of arrival
        self.routes = {
            "/predict": Route(self._predict_rows, schemas.PredictRequest, schemas.PredictResponse),
            "/rank": Route(self._rank_items, schemas.RankRequest, schemas.RankingResponse),
            "/recommend": Route(
                self._recommend_items, schemas.RecommendRequest, schemas.RankingResponse
            ),
            "/similar": Route(
                self._find_similar_items, schemas.SimilarRequest, schemas.RankingResponse
            ),
            "/observe": Route(
                self._observe_batch, schemas.ObserveRequest, schemas.ObserveResponse, True
            ),
            "/health": Route(self._get_health, None, schemas.HealthResponse),
        }

    async def _predict_rows(self, request: schemas.PredictRequest, body: bytes) -> Reply:
        """Score raw rows."""

        def compute_predictions(model: FittedModel) -> list[dict[str, object]]:
            if not request.rows:
                return []
            columns = model.predict_columns(request.rows)
            values = {name: column.tolist() for name, column in columns.items()}
            for name in list(columns)[:_MAX_MONITORED_OUTPUTS]:
                if columns[name].dtype.kind == "f":
                    self._record_score(name, sum(values[name]) / len(request.rows))
            if request.interval is not None:
                bounds = model.predict_interval_columns(request.rows, request.interval)
                values |= {name: column.tolist() for name, column in bounds.items()}
            row_values = zip(*values.values(), strict=True)
            return [dict(zip(values, row, strict=True)) for row in row_values]

        return await self._build_reply("predictions", compute_predictions, len(request.rows))

    async def _rank_items(self, request: schemas.RankRequest, body: bytes) -> Reply:
        """Rank candidate items for one user."""
        items = request.items
        if items is None or (request.allow is None and not (items and type(items[0]) is dict)):
            options = request.to_options(allow=request.allow if items is None else items)
        else:
            options = request.to_options(candidates=items)

        def compute_ranking(model: FittedModel) -> list[dict[str, Any]]:
            return self._record_top_score(model.rank_for_user(request.user, options))

        row_count = len(items or ()) + _count_listed_items(request)
        return await self._build_reply("items", compute_ranking, row_count)

    async def _recommend_items(self, request: schemas.RecommendRequest, body: bytes) -> Reply:
        """Return the top k items of the catalog for each user, or for an anonymous user."""
        options = request.to_options(recent=None if request.users is None else request.recent)

        def compute_ranking(model: FittedModel) -> list[dict[str, Any]]:
            if request.users is None:
                ranking = model.recommend_for_anonymous_user(request.recent or (), options)
            else:
                ranking = model.recommend(request.users, options)
            return self._record_top_score(ranking.to_pylist())

        # Ranking for one user costs about as much as scoring the largest inline request.
        row_count = max(
            schemas.count_items(request.recent) + _count_listed_items(request),
            _MAX_INLINE_ROWS * len(request.users or ()),
        )
        return await self._build_reply("items", compute_ranking, row_count)

    async def _find_similar_items(self, request: schemas.SimilarRequest, body: bytes) -> Reply:
        """Return the k items most similar to each item."""

        def compute_ranking(model: FittedModel) -> list[dict[str, Any]]:
            return model.find_similar_items(request.items, request.to_options()).to_pylist()

        # Each query reads the whole catalog, so it never runs on the event loop.
        return await self._build_reply("items", compute_ranking, _MAX_INLINE_ROWS + 1)

    async def _observe_batch(self, request: schemas.ObserveRequest, body: bytes) -> Reply:
        """Update the model, and respond once the batch is on disk."""
        assert self._observer is not None
        try:
            counts, model_hash = await asyncio.wrap_future(
                self._observe_executor.submit(
                    self._observer.observe_batch, request.to_batch(), body
                )
            )
        except sqlite3.Error as error:
            detail = f"cannot write the log ({error}): send the batch again"
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, detail) from None
        return _encode_reply({"counts": counts}, model_hash)

    async def _get_health(self, request: None, body: bytes) -> Reply:
        """Describe the served model and its input columns."""
        served = self.reloader.served
        column_types = served.model.input_schema.describe()
        content = {
            "status": "ok",
            "kind": served.model.kind,
            "version": served.version,
            "loaded_at": served.loaded_at,
            "reload_error": self.reloader.reload_error,
            "replay_warning": self._observer and self._observer.replay_warning,
            "columns": {str(name): column_type for name, column_type in column_types.items()},
        }
        return _encode_reply(content, served.model_hash)

    async def _build_reply(
        self, key: str, compute_result: Callable[[FittedModel], object], row_count: int
    ) -> Reply:
        """Return `{key: compute_result(model)}`, computed on a thread if `row_count` is large."""
        served = self.reloader.served

        def compute_reply() -> Reply:
            return _encode_reply({key: compute_result(served.model)}, served.model_hash)

        if row_count <= _MAX_INLINE_ROWS:
            return compute_reply()
        return await asyncio.to_thread(compute_reply)

    def _record_top_score(self, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if items:
            self._record_score("top_item", items[0]["score"])
        return items

    def _record_score(self, output_name: str, score: float) -> None:
        if isfinite(score):  # one NaN would stay in the sum
            self.metrics.get_score_summary(output_name).observe(score)


def _count_listed_items(request: schemas.RankRequest | schemas.RecommendRequest) -> int:
    """Return the size of the filters, plus a size that moves reasons off the event loop."""
    reason_rows = _MAX_INLINE_ROWS + 1 if request.reasons else 0
    return len(request.allow or ()) + schemas.count_items(request.deny) + reason_rows


def _encode_reply(content: dict[str, Any], model_hash: str) -> Reply:
    content["model_hash"] = model_hash
    return to_json(content, inf_nan_mode="null"), model_hash
