"""`quickwood evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from quickwood.cli import options
from quickwood.cli.console import show_progress_bar
from quickwood.cli.display import print_json, print_sections
from quickwood.cli.options import declare_option
from quickwood.core.errors import InputError

if TYPE_CHECKING:
    from quickwood.data.io import FileOptions


@options.add_file_options
def evaluate_model(
    model_path: options.ModelArgument,
    data_paths: options.DataArgument,
    as_json: options.JsonOption = False,
    report: Annotated[
        Path | None, declare_option("FILE", "Also write an HTML report with plots and slices.")
    ] = None,
    by: Annotated[
        list[str] | None,
        declare_option("NAME", 'Also slice by a column, "cold", "day" or "history".'),
    ] = None,
    replay: options.ReplayOption = False,
    k: options.CutoffOption = None,
    target: options.TargetOption = None,
    group: options.GroupOption = None,
    event: options.EventOption = None,
    device: options.DeviceOption = None,
    *,
    file_options: "FileOptions",
    n_jobs: options.JobsOption = None,
) -> None:
    """Compute a model's metrics on labeled rows."""
    from quickwood.cli.output import validate_output_path
    from quickwood.data.io import read_file
    from quickwood.data.io.listing import describe_source
    from quickwood.model_api import EvaluateOptions

    validate_output_path(report, model_path, *data_paths)
    model = options.load_model_on_device(model_path, n_jobs, device)
    evaluate_options = EvaluateOptions(
        options.unwrap_single(target), group, k, by or None, replay or None, event
    )
    with show_progress_bar():
        table = read_file(data_paths, file_options).drop_non_data_rows()
        if not table.row_count:
            raise InputError(f"{describe_source(data_paths)} has no rows")
        if report is None:
            metrics = model.evaluate(table, evaluate_options)
        else:
            from quickwood.report.page import evaluate_with_report

            metrics = evaluate_with_report(model, table, evaluate_options, report)
    if "outcomes" in metrics and not as_json:  # the first outcome's slices are among them
        metrics = {name: value for name, value in metrics.items() if name != "by"}
    (print_json if as_json else print_sections)(metrics)
