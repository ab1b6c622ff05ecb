"""Atomic file replacement, and file locks between processes."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_MAX_NAME_PREFIX = 100  # keeps the temporary file's name within the file system's limit


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path` only if the `with` block succeeds.

    A symbolic link and the permissions of an existing file are preserved. The content and the
    directory entry are on disk when the block ends. An `OSError` from writing names `path`.
    """
    target = Path(path).resolve()
    temporary_path = target.parent / f".{target.name[:_MAX_NAME_PREFIX]}.{os.urandom(6).hex()}.tmp"
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or device cannot be replaced
            with Path(path).open("wb") as stream:
                yield stream
            return
        with temporary_path.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
        _sync_directory(target.parent)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with suppress(OSError):  # must not replace the error that prevented its creation
            temporary_path.unlink()


def _sync_directory(directory: Path) -> None:
    """Make a rename durable, if the platform and the file system can sync a directory."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # Windows, or a directory without read permission
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive advisory lock on `path`, if it exists, during the `with` block.

    This does nothing on Windows, where an open file cannot be replaced.
    """
    if sys.platform != "win32":
        import fcntl

        while path.is_file():
            mode = "r+b" if os.access(path, os.W_OK) else "rb"  # NFS locks need write access
            with path.open(mode) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # If the previous lock holder replaced the file, retry on the new one.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield
                    return
    yield
