"""Large values that stay on the worker that computed them, and references to them."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any


@dataclass(frozen=True, eq=False)
class ObjectRef[T]:
    """A reference to a value. Pickling it drops the value, which only the owner can read.

    If `owner_rank` is None, every worker has its own copy of the value.
    """

    value: T
    owner_rank: int | None = None
    key: int = 0

    def __reduce__(self) -> tuple[type, tuple[None, int | None, int]]:
        return ObjectRef, (None, self.owner_rank, self.key)


class ObjectStore:
    """The values that one worker owns.

    A value outlives its local reference until `remove_objects`, because a slower worker may still
    request it.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[ObjectRef], Any]] = {}
        self._keys = count()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Objects belong to one process, so a copy of the store starts empty.
        return ObjectStore, ()

    def put_object[T](self, value: T, owner_rank: int) -> ObjectRef[T]:
        """Store `value` and return a reference to it."""
        reference = ObjectRef(value, owner_rank, next(self._keys))
        self._entries[reference.key] = (weakref.ref(reference), value)
        return reference

    def apply_function[T, R](self, keys: list[int], function: Callable[[T], R]) -> list[R]:
        """Return `function(value)` for the value of each of `keys`."""
        return [function(self._entries[key][1]) for key in keys]

    def find_unreferenced_keys(self) -> list[int]:
        """Return the keys whose local reference has been garbage collected."""
        return [key for key, (reference, _) in self._entries.items() if reference() is None]

    def remove_objects(self, keys: list[int]) -> None:
        """Delete the values of `keys`."""
        for key in keys:
            del self._entries[key]
