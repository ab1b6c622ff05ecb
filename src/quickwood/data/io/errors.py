"""Conversion of reading errors to an `InputError` that names the file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from quickwood.core.errors import InputError
from quickwood.data.arrow import pa


class FileReadError(InputError):
    """An error whose message already names its file."""


@contextmanager
def wrap_read_errors(name: str, encoding: str | None = None) -> Iterator[None]:
    """Re-raise decoding, I/O and parsing errors as a `FileReadError` that starts with `name`."""
    try:
        yield
    except FileReadError:
        raise
    except UnicodeError:
        raise FileReadError(
            f"{name} is not {encoding or 'UTF-8'} text; specify its encoding, such as cp1252, "
            "cp949 or utf-16, with --encoding [FILE=]NAME or read_table(path, encoding=...)"
        ) from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise FileReadError(f"{error.filename or name}: {cause}") from None
    except (InputError, pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise FileReadError(f"{name}: {error}") from None
