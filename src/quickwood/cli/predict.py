"""`quickwood predict`."""

from collections.abc import Iterator
from itertools import chain, count
from typing import TYPE_CHECKING, Annotated

from quickwood.cli import options
from quickwood.cli.console import show_progress_bar
from quickwood.cli.options import declare_option
from quickwood.core.errors import InputError
from quickwood.core.progress import report_progress

if TYPE_CHECKING:
    import pyarrow as pa

    from quickwood.data import RawTable
    from quickwood.data.io import FileOptions
    from quickwood.model_api import FittedModel


@options.add_file_options
def predict_rows(
    model_path: options.ModelArgument,
    data_paths: options.DataArgument,
    output: options.OutputOption = None,
    keep: Annotated[
        list[str] | None, declare_option("COLUMN", "A column to copy to the output. Repeatable.")
    ] = None,
    interval: Annotated[
        float | None,
        declare_option("COVERAGE", "Add a regressor's prediction interval, such as 0.9 for 90%."),
    ] = None,
    device: options.DeviceOption = None,
    *,
    file_options: "FileOptions",
    n_jobs: options.JobsOption = None,
) -> None:
    """Score raw rows in batches, keeping their order."""
    from quickwood.cli.output import validate_output_path, write_tables
    from quickwood.core.execution import ExecutionContext
    from quickwood.data.io import read_batches

    validate_output_path(output, model_path, *data_paths)
    model = options.load_model_on_device(model_path, n_jobs, device)
    with show_progress_bar(writes_stdout=output is None):
        batches = read_batches(data_paths, file_options, model.input_schema.column_types)
        first_batch = next(batches)  # on the main thread, where Ctrl-C interrupts a blocked pipe
        context = ExecutionContext.from_n_jobs(n_jobs)
        prefetched_batches = context.map_prefetched(lambda _: next(batches, None), count())
        all_batches = chain([first_batch], iter(prefetched_batches.__next__, None))
        write_tables(_score_batches(model, all_batches, keep or [], interval), output)


def _score_batches(
    model: "FittedModel",
    batches: "Iterator[RawTable]",
    kept_names: list[str],
    coverage: float | None,
) -> "Iterator[pa.Table]":
    from quickwood.data import to_arrow
    from quickwood.data.arrow import decode_dictionary, pa

    scored_row_count = 0
    for batch in batches:
        kept_columns = [decode_dictionary(to_arrow(batch[name])) for name in kept_names]
        try:
            columns = model.predict_columns(batch)
            if coverage is not None:
                columns |= model.predict_interval_columns(batch, coverage)
        except InputError as error:
            if not scored_row_count:
                raise
            message = f"{error}, counting after the first {scored_row_count:,} rows"
            raise InputError(message) from None
        yield pa.table([*kept_columns, *columns.values()], [*kept_names, *columns])
        scored_row_count += batch.row_count
        report_progress(f"scored {scored_row_count:,} rows")
