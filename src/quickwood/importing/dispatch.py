"""`import_model`: detection of the source's format, and the errors of all readers."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quickwood.core.errors import InputError
from quickwood.data import ColumnLike, ColumnName, RawTable, prefix_errors, to_arrow, to_raw_column
from quickwood.importing.catboost_binary import MAGIC, read_catboost_binary
from quickwood.importing.catboost_json import read_catboost_json
from quickwood.importing.estimator import build_estimator
from quickwood.importing.fitted_objects import read_fitted_object
from quickwood.importing.lightgbm_text import read_lightgbm_text
from quickwood.importing.source_model import SourceModel
from quickwood.importing.ubjson import decode_ubjson
from quickwood.importing.xgboost_document import read_xgboost_document

_PROBE_BYTES = 4096
_UNSUPPORTED_PREFIXES = {
    b"\x80": "it is a pickle, which is never loaded: load it yourself, and pass the object",
    b"binf": "it has XGBoost's legacy binary format: save it as .ubj with XGBoost 3.0",
    b"\x89QWOOD": "it is already a Quickwood model: use quickwood.load",
}
_UNKNOWN_FORMAT_MESSAGE = (
    "expected a file from save_model: LightGBM text, XGBoost JSON or UBJSON, or CatBoost .cbm or "
    "JSON (the output of dump_model is not a complete model)"
)


def import_model(source: object, categories: Mapping[ColumnName, ColumnLike] | None = None) -> Any:
    """Convert a LightGBM, XGBoost or CatBoost model to a Quickwood estimator that predicts alike.

    Parameters
    ----------
    source : str, path-like or fitted model
        A file that the library's `save_model` wrote, which is read without that library, or a
        fitted booster or scikit-learn wrapper.
    categories : dict of column to array-like, default=None
        The categories of columns for which `source` stores no names, in the order of their codes,
        such as `{"city": train["city"].cat.categories}`. For CatBoost, any order is valid.

    Returns
    -------
    QuickwoodClassifier, QuickwoodRegressor or QuickwoodRanker

    Raises
    ------
    InputError
        If `source` is damaged, or uses a feature that cannot be imported exactly.
    """
    if not isinstance(categories, Mapping | None):
        raise InputError(f"categories must be a dict keyed by column, got {categories!r:.60}")
    with prefix_errors("categories"):
        lists = {
            name: to_arrow(to_raw_column(values)).to_pylist()
            for name, values in (categories or {}).items()
        }
    label = source if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        with np.errstate(all="ignore"):  # non-finite results are validated
            if isinstance(source, str | os.PathLike):
                model = _read_file(Path(source), list(lists.values()))
            else:
                model = read_fitted_object(source, list(lists.values()))
            _assign_categories(model, lists)
            return build_estimator(model)
    except (ImportError, OSError, MemoryError):
        raise
    except InputError as error:
        raise InputError(f"cannot import {label}: {error}") from None
    except Exception as error:  # a field of a modified file can have any type
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"cannot import {label}: it is not a valid model: {cause:.200}") from error


def _read_file(path: Path, user_categories: Sequence[list[Any]]) -> SourceModel:
    """Select the reader by the file's contents, because the libraries accept any file name."""
    with path.open("rb") as stream:
        head = stream.read(_PROBE_BYTES)
        if not head.lstrip().startswith((MAGIC, b"tree", b"{")):
            causes = [text for key, text in _UNSUPPORTED_PREFIXES.items() if head.startswith(key)]
            raise InputError(causes[0] if causes else _UNKNOWN_FORMAT_MESSAGE)
        data = head + stream.read()
    if data.startswith(MAGIC):
        return read_catboost_binary(data)
    if data.startswith(b"tree"):
        return read_lightgbm_text(data.decode(), user_categories)
    is_ubjson = data[1:2].isalpha()  # the type marker of the first key's length
    document = decode_ubjson(data) if is_ubjson else json.loads(data)
    if "learner" in document:
        return read_xgboost_document(document)
    if "features_info" in document:
        return read_catboost_json(document)
    raise InputError(_UNKNOWN_FORMAT_MESSAGE)


def _assign_categories(model: SourceModel, categories: Mapping[ColumnName, list[Any]]) -> None:
    """Set the user's `categories`, whose keys are matched like the columns of a table."""
    names: Sequence[ColumnName] = model.column_names or range(model.column_count)
    columns = RawTable(names, 0, lambda _: [])
    for name, values in categories.items():
        is_index = isinstance(name, int) and 0 <= name < model.column_count
        column = int(name) if is_index else columns.get_column_index(name)
        model.categorical_columns[column] = values
