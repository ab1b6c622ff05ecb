"""`quickwood compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from quickwood.cli import options
from quickwood.cli.console import show_progress_bar
from quickwood.cli.display import print_json, print_sections
from quickwood.cli.options import declare_option

if TYPE_CHECKING:
    from quickwood.data.io import FileOptions


@options.add_file_options
def compare_model_files(
    old_path: Annotated[Path, Argument(metavar="OLD", help="The model in use.")],
    new_path: Annotated[Path, Argument(metavar="NEW", help="Its replacement.")],
    data_paths: options.DataArgument,
    cluster: options.ClusterOption = None,
    confidence: options.ConfidenceOption = 0.95,
    as_json: options.JsonOption = False,
    report: Annotated[
        Path | None, declare_option("FILE", "Also write the report of NEW, with this comparison.")
    ] = None,
    replay: options.ReplayOption = False,
    k: options.CutoffOption = None,
    target: options.TargetOption = None,
    group: options.GroupOption = None,
    event: options.EventOption = None,
    *,
    file_options: "FileOptions",
    n_jobs: options.JobsOption = None,
) -> None:
    """Compare two models on labeled rows: paired differences with confidence intervals."""
    from quickwood.cli.output import validate_output_path
    from quickwood.data.io import read_file
    from quickwood.model_api import EvaluateOptions, load_fitted_model
    from quickwood.model_api.comparison import compare_fitted_models

    validate_output_path(report, old_path, new_path, *data_paths)
    old, new = load_fitted_model(old_path, n_jobs), load_fitted_model(new_path, n_jobs)
    evaluate_options = EvaluateOptions(
        options.unwrap_single(target), group, k, None, replay or None, event
    )
    with show_progress_bar():
        table = read_file(data_paths, file_options).drop_non_data_rows()
        comparison = compare_fitted_models(old, new, table, evaluate_options, cluster, confidence)
        if report is not None:
            from quickwood.report.page import evaluate_with_report

            evaluate_with_report(new, table, evaluate_options, report, comparison)
    (print_json if as_json else print_sections)(comparison)
