"""The model file: one versioned, checksummed format for every kind of model."""

from quickwood.serialization.annotations import Array2D, ArrowStrings
from quickwood.serialization.atomic import lock_file, write_atomically
from quickwood.serialization.model_file import read_model, save_model, wrap_load_errors
from quickwood.serialization.parameters import serialize_parameters, to_serializable
from quickwood.serialization.records import register_record, require_indices, require_valid

__all__ = [
    "Array2D",
    "ArrowStrings",
    "lock_file",
    "read_model",
    "register_record",
    "require_indices",
    "require_valid",
    "save_model",
    "serialize_parameters",
    "to_serializable",
    "wrap_load_errors",
    "write_atomically",
]
