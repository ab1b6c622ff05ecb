"""Arguments and options that several subcommands share."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option
from typer.models import OptionInfo

from quickwood.core.errors import InputError

if TYPE_CHECKING:
    from quickwood.data import RawTable
    from quickwood.data.io import FileOptions
    from quickwood.model_api import FittedModel


def declare_option(metavar: str, help: str, *flags: str) -> OptionInfo:
    return Option(*flags, metavar=metavar, help=help, show_default=False)


ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
DataArgument = Annotated[
    list[Path],
    Argument(metavar="DATA...", help='Files, directories or globs, or "-" for standard input.'),
]
OptionalDataArgument = Annotated[list[Path] | None, get_args(DataArgument)[1]]
OutputOption = Annotated[
    Path | None,
    declare_option(
        "FILE", "Write a .csv, .csv.gz or .parquet file, not standard output.", "--output", "-o"
    ),
]
UsersOption = Annotated[
    Path | None, declare_option("FILE", "A side table with one row for each user.")
]
ItemsOption = Annotated[
    Path | None, declare_option("FILE", "A side table with one row for each item.")
]
JobsOption = Annotated[
    int | None, declare_option("N", "Number of threads. Default: all usable cores.", "--n-jobs")
]
DeviceOption = Annotated[str | None, declare_option("DEVICE", "cpu or cuda. Default: cpu.")]
JsonOption = Annotated[bool, Option("--json", help="Write JSON instead of tables.")]
ReplayOption = Annotated[
    bool, Option("--replay", help="Click model: update the counters while scoring the rows.")
]
CutoffOption = Annotated[
    int | None, Option("-k", min=1, help="Recommender or ranker: the cutoff. Default: 10.")
]
TargetOption = Annotated[
    list[str] | None,
    declare_option("COLUMN", "The label column; repeat it for several. Default: as in training."),
]
GroupOption = Annotated[str | None, declare_option("COLUMN", "Ranker: the query id column.")]
EventOption = Annotated[
    str | None, declare_option("COLUMN", "Survival: 1 if the duration ended in the event, else 0.")
]
ClusterOption = Annotated[
    str | None, declare_option("COLUMN", "The ids of correlated rows. Default: the user.")
]
ConfidenceOption = Annotated[
    float, declare_option("FRACTION", "The coverage of each interval. Default: 0.95.")
]

_FORMAT_HELP = (
    "csv, jsonl, parquet, arrow, xlsx, libsvm, criteo, avazu or movielens. Default: detected."
)
_ENCODING_HELP = "The encoding of all text files, or of one. Repeatable. Default: UTF-8."
_FILE_OPTIONS = {
    "format": Annotated[str | None, declare_option("FORMAT", _FORMAT_HELP)],
    "encoding": Annotated[list[str] | None, declare_option("[FILE=]NAME", _ENCODING_HELP)],
    "decimal": Annotated[
        str | None, declare_option("MARK", 'The decimal mark, "." or ",", if 1.234 is ambiguous.')
    ],
    "day_first": Annotated[
        bool | None,
        Option("--day-first/--month-first", help="The date order, if 01/02/2026 is ambiguous."),
    ],
    "zero_based": Annotated[
        bool | None,
        Option("--zero-based/--one-based", help="libsvm: the first feature index, if ambiguous."),
    ],
}


def add_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for reading files to `command`, which receives them as `file_options`.

    `command` must also have the parameter `data_paths`, which is put in reading order.
    """

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        from quickwood.data.io import FileOptions

        values = {name: arguments.pop(name) for name in _FILE_OPTIONS}
        values["encoding"] = _parse_encodings(values["encoding"])
        arguments["data_paths"] = _sort_numbered_paths(arguments["data_paths"] or [])
        file_options = FileOptions(**values)
        side_paths = filter(None, (arguments.get("users"), arguments.get("items")))
        file_options.validate_encoding_patterns([*arguments["data_paths"], *side_paths])
        command(**arguments, file_options=file_options)

    parameters = dict(inspect.signature(command).parameters)
    placeholder = parameters.pop("file_options")
    for name, annotation in _FILE_OPTIONS.items():
        parameters[name] = placeholder.replace(name=name, annotation=annotation, default=None)
    run_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: item.annotation for name, item in parameters.items()}
    return run_command


def _parse_encodings(entries: list[str] | None) -> dict[str, str]:
    """Parse the [FILE=]NAME entries of --encoding to a dict from file patterns to encodings."""
    from quickwood.data.io.common import ANY_FILE_PATTERN

    parsed_entries = (entry.rpartition("=") for entry in entries or ())
    return {pattern or ANY_FILE_PATTERN: encoding for pattern, _, encoding in parsed_entries}


def _sort_numbered_paths(paths: list[Path]) -> list[Path]:
    """Return `paths` in natural order if they differ only in digits, and otherwise unchanged.

    Shell glob expansion is lexicographic, so day_10 precedes day_2.
    """
    from quickwood.data.io.listing import get_natural_sort_key

    differ_only_in_numbers = len({re.sub(r"\d+", "0", str(path)) for path in paths}) == 1
    return sorted(paths, key=get_natural_sort_key) if differ_only_in_numbers else paths


def unwrap_single(names: list[str] | None) -> str | list[str] | None:
    """Return the only entry of a repeatable option, or else its list or None."""
    return names[0] if names and len(names) == 1 else names or None


def drop_unset[T](**options: T | None) -> dict[str, T]:
    """Return the `options` that are neither None nor [], so that defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None and value != []}


def parse_assignments(entries: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE entries of the option `flag`."""
    assignments = {}
    for entry in entries or ():
        name, separator, value = entry.partition("=")
        if not separator:
            raise InputError(f"{flag} takes NAME=VALUE, got {entry!r}")
        assignments[name] = value
    return assignments


def parse_literal(text: str) -> object:
    """Parse a JSON value, or Python's True, False or None. Any other text stays a string."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def load_model_on_device(path: Path, n_jobs: int | None, device: str | None) -> "FittedModel":
    """Open a model file for prediction on `device`. None means the CPU."""
    import quickwood
    from quickwood.model_api import load_fitted_model, to_fitted_model

    if device in (None, "cpu"):
        return load_fitted_model(path, n_jobs)
    model = quickwood.load(path)
    if not hasattr(model, "device"):
        raise InputError(f"--device must be cpu for a {type(model).__name__}, got {device!r}")
    return to_fitted_model(model.set_params(n_jobs=n_jobs, device=device))


def read_side_tables(file_options: "FileOptions", **paths: Path | None) -> "dict[str, RawTable]":
    """Read each non-None entry of `paths`. `file_options.format` applies only if "movielens"."""
    from quickwood.data.io import read_file

    def read_side_table(path: Path) -> "RawTable":
        keeps_format = file_options.format == "movielens" and path.suffix != ".parquet"
        side_options = file_options if keeps_format else replace(file_options, format=None)
        return read_file(path, side_options).drop_non_data_rows()

    return {name: read_side_table(path) for name, path in paths.items() if path}
