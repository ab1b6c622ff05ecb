"""The disk cache of compiled functions.

An entry's file name is a digest of everything that its machine code depends on, so a stale entry
is never found and installations can share a directory. An entry is written atomically and ends
with a checksum; a damaged one counts as a cache miss.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from uuid import uuid4

import numba
import numpy as np
from numba.core import caching, config, serialize
from numba.core.base import BaseContext
from numba.core.codegen import Codegen
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from quickwood.jit.targets import list_fallback_settings

_PRECOMPILED_DIRECTORY = Path(__file__).with_name("precompiled")  # exists only in a wheel
_SUFFIX = ".qwc"
_CHECKSUM_BYTES = 32


@cache
def _find_imported_modules(module: str) -> frozenset[str]:
    """Return the Quickwood modules that define the objects in the namespace of `module`."""
    names = (
        getattr(value, "__module__", None) or getattr(value, "__name__", "")
        for value in list(vars(sys.modules[module]).values())
    )
    return frozenset(
        name for name in names if isinstance(name, str) and name.startswith("quickwood.")
    )


@cache
def _hash_module(module: str) -> bytes:
    """Hash the source of `module` and its numeric globals, which Numba compiles as constants."""
    namespace = vars(sys.modules[module])
    constants = [item for item in namespace.items() if isinstance(item[1], int | float | np.dtype)]
    source = Path(namespace["__file__"]).read_bytes()
    return hashlib.sha256(source + repr(constants).encode()).digest()


@cache
def _hash_jit_package() -> bytes:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def _hash_sources(module: str) -> str:
    """Hash every file whose code may be compiled into a function of `module`."""
    visited: set[str] = set()
    pending = {module}
    while pending:
        visited |= pending
        pending = {name for source in pending for name in _find_imported_modules(source)} - visited
    digests = [_hash_jit_package(), *map(_hash_module, sorted(visited))]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@cache
def print_compile_notice() -> None:
    """Explain the delay of compilation, once per process."""
    print("quickwood: compiling for this machine; later runs reuse the result", file=sys.stderr)


def get_user_cache_directory() -> Path:
    """Return the cache directory outside the installation, within `NUMBA_CACHE_DIR` if set."""
    if config.CACHE_DIR:
        return Path(config.CACHE_DIR, "quickwood")
    return Path(user_cache_dir("quickwood", appauthor=False))


def write_entry(path: Path, payload: bytes) -> None:
    """Write `payload` and its checksum atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(payload + hashlib.sha256(payload).digest())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_entry(path: Path) -> bytes | None:
    """Return the payload of a cache entry, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


class KernelCache(caching.NullCache):
    """The cache of one function, behind the interface that Numba's dispatchers call.

    A wheel can carry entries. New ones go to `NUMBA_CACHE_DIR` if that is set, and otherwise to the
    `__pycache__` beside the source or, if that is read-only, to the user's cache directory.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        assert isinstance(function, FunctionType)
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._source_path = function.__code__.co_filename
        # Hashed at import, so that a process that outlives an upgrade keeps matching code.
        self._source_digest = _hash_sources(function.__module__)

    def _get_file_name(self, signature: object, machine: tuple[str, ...]) -> str:
        """Return an entry's name. `machine` is the LLVM triple, CPU name and CPU features."""
        toolchain = (sys.implementation.cache_tag, numba.__version__, config.BOUNDSCHECK)
        variant = f"{self._name} {signature} {machine} {toolchain}"
        variant_digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
        return f"{variant_digest}-{self._source_digest}{_SUFFIX}"

    def _list_writable_directories(self) -> list[Path]:
        if config.CACHE_DIR:
            return [get_user_cache_directory()]
        return [
            Path(self._source_path).with_name("__pycache__"),
            get_user_cache_directory(),
        ]

    def _iterate_entry_paths(self, signature: object, codegen: Codegen) -> Iterator[Path]:
        """Yield the possible paths of an entry: for this CPU, and then for portable targets."""
        triple, *host_settings = codegen.magic_tuple()
        directories = [_PRECOMPILED_DIRECTORY, *self._list_writable_directories()]
        for settings in (host_settings, *list_fallback_settings()):
            file_name = self._get_file_name(signature, (triple, *settings))
            yield from (directory / file_name for directory in directories)

    def load_overload(self, sig: object, target_context: BaseContext) -> CompileResult | None:
        # Numba's own cache refreshes the context here, which imports much of the compiler.
        rtsys.initialize(target_context)
        for path in self._iterate_entry_paths(sig, target_context.codegen()):
            if payload := read_entry(path):
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        print_compile_notice()
        return None

    def save_overload(self, sig: object, cres: CompileResult) -> None:
        if cres.library.has_dynamic_globals:  # the code holds addresses of this process
            return
        payload = serialize.dumps(cres._reduce())
        file_name = self._get_file_name(sig, cres.codegen.magic_tuple())
        for path in (directory / file_name for directory in self._list_writable_directories()):
            with suppress(OSError):  # a failed write only makes the next process compile again
                write_entry(path, payload)
                _remove_outdated_entries(path)
                return


def _remove_outdated_entries(current: Path) -> None:
    """Remove the entries of earlier sources from a `__pycache__`, which serves one installation."""
    if current.parent.name == "__pycache__":
        variant_digest = current.name.partition("-")[0]
        for path in current.parent.glob(f"{variant_digest}-*{_SUFFIX}"):
            if path != current:
                path.unlink(missing_ok=True)


def install_cache(compiled: object, cache: KernelCache) -> None:
    """Give a Numba dispatcher or C callback `cache`, for which Numba has no public interface."""
    if not isinstance(getattr(compiled, "_cache", None), caching.NullCache):
        raise RuntimeError(
            f"Numba {numba.__version__} has no {type(compiled).__name__}._cache: "
            "install the version that Quickwood requires"
        )
    compiled._cache = cache  # type: ignore[attr-defined]
