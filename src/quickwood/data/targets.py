"""Conversion and validation of class labels, regression targets, sample weights and groups."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quickwood.core.errors import InputError
from quickwood.core.limits import MAX_CLASSES
from quickwood.data.arrow import ArrowArray, decode_dictionary, is_string_type, pa, pc, to_numpy
from quickwood.data.columns import MISSING_CODE, UNSEEN_CODE, ColumnName
from quickwood.data.conversion import to_raw_column, to_raw_table
from quickwood.data.errors import prefix_errors
from quickwood.data.factorization import factorize_column
from quickwood.data.input_types import ColumnLike, TableLike
from quickwood.data.parsing.inference import infer_values
from quickwood.data.parsing.numbers import read_numbers
from quickwood.data.parsing.text import FALSE_STRINGS, TRUE_STRINGS
from quickwood.data.raw_column import NUMERIC_DTYPE_KINDS, RawColumn, TextColumn, to_arrow, to_key
from quickwood.data.raw_table import RawTable
from quickwood.data.vocabulary import build_vocabulary
from quickwood.serialization import register_record, require_valid

_NON_FINITE_TARGET_MESSAGE = "the target is missing (NaN) or infinite"
_MAX_CLASSES_IN_MESSAGE = 10


@register_record("labels")
@dataclass(frozen=True, eq=False)
class LabelEncoder:
    """Maps class labels to their indices in `classes`, which is sorted."""

    classes: np.ndarray

    def validate_fields(self) -> None:
        require_valid(
            self.classes.ndim == 1 and len(self.classes),
            f"the classes must be a non-empty 1-D array, got shape {self.classes.shape}",
        )
        duplicate_count = len(self.classes) - len(np.unique(self.classes))
        require_valid(
            duplicate_count == 0,
            f"the classes have duplicates: {duplicate_count} of {len(self.classes)}",
        )

    def encode(self, y: ColumnLike, strict: bool = True) -> NDArray[np.int32]:
        """Return each label's class index. An unseen label raises if `strict`, else gives -1."""
        unique_labels, indices = _factorize_labels(y)
        codes = []
        for label in unique_labels:
            key = to_key(label)
            code = self._code_by_key.get(key)
            if code is None:
                code = self._code_by_key.get(_normalize_label(key), UNSEEN_CODE)
            if strict and code == UNSEEN_CODE:
                classes = ", ".join(map(repr, self.classes[:_MAX_CLASSES_IN_MESSAGE].tolist()))
                raise InputError(f"the label {label.item()!r} is not one of the classes: {classes}")
            codes.append(code)
        return np.array(codes, np.int32)[indices]

    @cached_property
    def _code_by_key(self) -> dict[str | None, int]:
        """The exact keys, and also the normalized keys if no two classes share one."""
        exact_keys = [to_key(label) for label in self.classes]
        exact_codes = {key: code for code, key in enumerate(exact_keys)}
        normalized_codes = {_normalize_label(key): code for code, key in enumerate(exact_keys)}
        if len(normalized_codes) < len(exact_keys):
            return exact_codes
        return normalized_codes | exact_codes


def split_target(data: TableLike, y: ColumnLike | ColumnName | None) -> tuple[RawTable, RawColumn]:
    """Return the features and the target. `y` is the values, or the name of a column of `data`."""
    raw_table = to_raw_table(data)
    if y is None:
        # scikit-learn's estimator checks match this wording.
        raise InputError("fit requires y to be passed, but the target y is None")
    if isinstance(y, str | int):
        return raw_table.drop([y]), raw_table[y]
    with prefix_errors("y"):
        return raw_table, _to_column_of_length(y, raw_table.row_count)


def fit_label_encoder(y: ColumnLike) -> tuple[LabelEncoder, NDArray[np.int32]]:
    """Return the encoder of a classification target, and the class index of each row."""
    classes, codes = _factorize_labels(y)
    if classes.dtype.kind == "f" and len(non_integers := classes[classes != np.floor(classes)]):
        raise InputError(
            f"Unknown label type: continuous. The target contains {non_integers[0]:g}, "
            "so it needs a regressor"
        )
    _validate_class_count(len(classes))
    return LabelEncoder(classes), codes


def infer_target_values(column: RawColumn) -> ArrowArray:
    """Convert a target to Arrow. In a text file, 1.0 is read as 1 and letter case is ignored."""
    if not isinstance(column, TextColumn):
        return to_arrow(column)
    array, _ = infer_values(column, "target")
    array = decode_dictionary(array)
    if pa.types.is_floating(array.type):
        with suppress(pa.ArrowInvalid):  # the cast fails unless all values are whole numbers
            return array.cast(pa.int64())
    if not is_string_type(array.type):
        return array
    unique_labels = pc.unique(array).drop_null()
    first_match_indices = pc.index_in(pc.utf8_lower(array), pc.utf8_lower(unique_labels))
    return unique_labels.take(first_match_indices)


def read_numeric_target(y: ColumnLike) -> NDArray[np.float64]:
    """Return a regression target as a contiguous array. Every value must be finite."""
    with prefix_errors("the target"):
        values = np.ascontiguousarray(read_numbers(to_raw_column(y)), np.float64)
    _reject_rows(~np.isfinite(values), _NON_FINITE_TARGET_MESSAGE)
    return values


def read_binary_target(y: ColumnLike, subject: str = "the target") -> NDArray[np.uint8]:
    """Return 1 and 0 for a target of 1 and 0, 1 and -1, booleans, or strings such as "yes"."""
    unique_labels, indices = _factorize_labels(y)
    keys = [_normalize_label(to_key(label)) for label in unique_labels]
    allowed_keys = ("1", "0") if "0" in keys else ("1", "-1")
    for label, key in zip(unique_labels.tolist(), keys, strict=True):
        if key not in allowed_keys:
            raise InputError(f"{subject} must be 0 or 1, or false or true, got {label!r}")
    return np.array([key == "1" for key in keys], np.uint8)[indices]


def find_missing_labels(y: ColumnLike) -> NDArray[np.bool_]:
    """Return the mask of the null and NaN values of a target."""
    return to_numpy(infer_target_values(to_raw_column(y)).is_null(nan_is_null=True))


def read_weights(weights: ColumnLike | float | None, row_count: int) -> NDArray[np.float64] | None:
    """Return sample weights that are finite, non-negative and not all 0. A scalar is broadcast."""
    if weights is None:
        return None
    with prefix_errors("sample_weight"):
        if isinstance(weights, int | float | np.number):
            weights = np.full(row_count, weights)
        values = read_nonnegative_weights(_to_column_of_length(weights, row_count))
        if not values.any():
            raise InputError("every weight is zero")
    return values


def read_nonnegative_weights(column: RawColumn) -> NDArray[np.float64]:
    """Return weights that are finite and non-negative."""
    values = np.ascontiguousarray(read_numbers(column), np.float64)
    _reject_rows(~np.isfinite(values), "a weight is missing or infinite")
    _reject_rows(values < 0, "a weight is negative")
    return values


def read_groups(group_ids: ColumnLike, row_count: int | None = None) -> NDArray[np.int32]:
    """Return the zero-based group index of each row, with groups in ascending order of id."""
    with prefix_errors("group, the query id of each row"):
        if row_count is not None:
            group_ids = _to_column_of_length(group_ids, row_count)
        _, codes = build_vocabulary(group_ids)
        _reject_rows(codes == MISSING_CODE, "the id is missing")
    return codes - 1


def _to_column_of_length(values: ColumnLike, row_count: int) -> RawColumn:
    column = to_raw_column(values)
    if len(column) != row_count:
        raise InputError(f"got {len(column):,} values for {row_count:,} rows")
    return column


def _reject_rows(is_invalid: np.ndarray, message: str) -> None:
    """Raise `InputError` with the first one-based row number if any row is invalid."""
    if is_invalid.any():
        other_count = is_invalid.sum() - 1
        suffix = f" and {other_count:,} more" if other_count else ""
        raise InputError(f"{message} in row {is_invalid.argmax() + 1:,}{suffix}")


def _validate_class_count(class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise InputError(f"the target has {class_count:,} classes; the limit is {MAX_CLASSES:,}")


def _normalize_label(key: str | None) -> str:
    """Map equivalent labels such as "Yes", "TRUE", "1" and "1.0" to one string."""
    label = str(key).strip().lower().removesuffix(".0")
    if label in TRUE_STRINGS:
        return "1"
    return "0" if label in FALSE_STRINGS else label


def _factorize_labels(y: ColumnLike) -> tuple[np.ndarray, NDArray[np.int32]]:
    """Return the sorted unique labels and each row's index. Missing labels are an error."""
    column = to_raw_column(y)
    if isinstance(column, np.ndarray) and column.dtype.kind in NUMERIC_DTYPE_KINDS:
        if column.dtype.kind == "f":
            _reject_rows(~np.isfinite(column), _NON_FINITE_TARGET_MESSAGE)
        return _factorize_numbers(column)
    with prefix_errors("the target"):
        unique_values, indices = factorize_column(infer_target_values(column))
    if is_string_type(unique_values.type):  # fail before converting millions of ids to Python
        _validate_class_count(len(unique_values) - unique_values.null_count)
    keys = [to_key(value) for value in unique_values.to_pylist()]
    # The last entry is for the index -1 of a null.
    is_non_finite = np.array([*(key in (None, "inf", "-inf") for key in keys), True])
    _reject_rows(is_non_finite[indices], _NON_FINITE_TARGET_MESSAGE)
    labels = to_numpy(unique_values)
    if labels.dtype == object:
        labels = np.array(keys, str)
    classes, codes = np.unique(labels, return_inverse=True)
    return classes, codes.astype(np.int32)[indices]


def _factorize_numbers(values: np.ndarray) -> tuple[np.ndarray, NDArray[np.int32]]:
    """Return the sorted unique values and each row's index, without sorting for two classes."""
    if len(values):
        min_value, max_value = values.min(), values.max()
        is_above_min = values != min_value
        if np.count_nonzero(is_above_min) == np.count_nonzero(values == max_value):
            return np.array([min_value, max_value]), is_above_min.astype(np.int32)
    classes = np.unique(values)
    return classes, np.searchsorted(classes, values).astype(np.int32)
