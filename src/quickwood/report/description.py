"""A JSON-compatible description of a model, for `quickwood inspect` and the report."""

from typing import Any

import numpy as np

from quickwood.boosting import Booster
from quickwood.model_api import FittedModel, ModelMetadata

type ModelDescription = dict[str, Any]

_MAX_HISTORY_ROWS = 10


def describe_model(model: FittedModel) -> ModelDescription:
    """Return the model's kind and size, its columns, its settings and its training history."""
    metadata = model.metadata
    description: ModelDescription = {"kind": model.kind, **metadata.summary}
    if model.has_trees:
        trees = model.booster.trees
        description["trees"] = len(trees)
        description["leaves"] = len(trees.values)
        description["features"] = model.booster.feature_count
    description["columns"] = _describe_columns(metadata)
    description["settings"] = {
        name: value for name, value in metadata.settings.items() if value not in (None, [])
    }
    description["history"] = _sample_history(model.booster) if model.has_trees else []
    return description


def _describe_columns(metadata: ModelMetadata) -> list[dict[str, object]]:
    roles, types, gains = metadata.column_roles, metadata.column_types, metadata.column_gains
    rows = []
    for name in roles | types:
        row: dict[str, object] = {
            "column": name,
            "role": roles.get(name, "feature"),
            "type": types.get(name),
        }
        if gains is not None and metadata.schema.column_types:
            row["share of gain"] = gains.get(name)
        rows.append(row)
    return rows


def _sample_history(booster: Booster) -> list[dict[str, float]]:
    """Return the evaluation metrics at evenly spaced rounds."""
    history = {
        f"{name} {booster.metric}"
        if name in booster.learning_curves
        else name.replace(":", " ", 1): scores
        for name, scores in booster.eval_history.items()
    }
    round_count = min(map(len, history.values()), default=0)
    rounds = np.linspace(1, round_count, min(round_count, _MAX_HISTORY_ROWS)).astype(int)
    return [
        {"round": round_number}
        | {name: float(scores[round_number - 1]) for name, scores in history.items()}
        for round_number in np.unique(rounds).tolist()
    ]
