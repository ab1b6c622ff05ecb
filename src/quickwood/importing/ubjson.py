"""A decoder of Universal Binary JSON (draft 12), XGBoost's default format.

Unlike general decoders, it checks every count against the input size before allocating, and it
returns typed arrays as NumPy views.
"""

from struct import Struct
from typing import Any

import numpy as np

from quickwood.core.errors import InputError

_NUMBER_FORMATS = {
    marker.encode(): Struct(f">{code}") for marker, code in zip("iUIlLdD", "bBhiqfd", strict=True)
}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}
_MAX_NESTING = 32


def decode_ubjson(data: bytes) -> Any:
    """Return the value at the start of `data`."""
    decoder = _Decoder(data)
    return decoder.read_value(decoder.read_bytes(1), 0)


class _Decoder:
    """A cursor over the input."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_bytes(self, count: int) -> bytes:
        start, self._offset = self._offset, self._offset + count
        if self._offset > len(self._data):
            raise InputError(f"the file is truncated: expected {count:,} bytes at offset {start:,}")
        return self._data[start : self._offset]

    def read_value(self, marker: bytes, depth: int) -> Any:
        if number_format := _NUMBER_FORMATS.get(marker):
            return number_format.unpack(self.read_bytes(number_format.size))[0]
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker in (b"S", b"C"):
            return self.read_bytes(self._read_count() if marker == b"S" else 1).decode()
        if marker not in (b"[", b"{"):
            raise InputError(f"invalid UBJSON marker {marker!r} at offset {self._offset - 1:,}")
        if depth == _MAX_NESTING:
            raise InputError(f"UBJSON containers are nested more than {_MAX_NESTING} deep")
        return self._read_container(marker == b"{", depth + 1)

    def _skip_marker(self, marker: bytes) -> bool:
        """Advance past the next byte if it is `marker`, and return whether it is."""
        is_present = self._data.startswith(marker, self._offset)
        self._offset += is_present
        return is_present

    def _read_count(self) -> int:
        marker = self.read_bytes(1)
        count = self.read_value(marker, 0) if marker in _NUMBER_FORMATS else marker
        if type(count) is not int or not 0 <= count <= len(self._data):
            raise InputError(f"invalid UBJSON count {count!r} before offset {self._offset:,}")
        return count

    def _read_container(self, is_object: bool, depth: int) -> Any:
        item_marker = self.read_bytes(1) if self._skip_marker(b"$") else None
        count = self._read_count() if self._skip_marker(b"#") else None
        if item_marker is not None:
            if is_object or count is None or item_marker not in _NUMBER_FORMATS:
                raise InputError(f"unsupported UBJSON container before offset {self._offset:,}")
            item_format = _NUMBER_FORMATS[item_marker]
            return np.frombuffer(self.read_bytes(count * item_format.size), item_format.format)
        keys, values, end_marker = [], list[Any](), b"}" if is_object else b"]"
        while not self._skip_marker(end_marker) if count is None else len(values) < count:
            if is_object:
                keys.append(self.read_value(b"S", depth))
            values.append(self.read_value(self.read_bytes(1), depth))
        return dict(zip(keys, values, strict=True)) if is_object else values
