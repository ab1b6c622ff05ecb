"""The `quickwood` command. Each subcommand imports its dependencies lazily, so `--help` is fast."""

import sys
import warnings
from collections.abc import Sequence

import typer

from quickwood.cli.compare import compare_model_files
from quickwood.cli.compile import fill_kernel_cache
from quickwood.cli.console import print_message
from quickwood.cli.demo import run_demo
from quickwood.cli.drift import print_drift
from quickwood.cli.evaluate import evaluate_model
from quickwood.cli.evaluate_policy import evaluate_ranking_policy
from quickwood.cli.export import export_model
from quickwood.cli.import_model import import_model_file
from quickwood.cli.inspect import inspect_model
from quickwood.cli.predict import predict_rows
from quickwood.cli.recommend import recommend_items
from quickwood.cli.serve import serve_model
from quickwood.cli.similar import find_similar_items
from quickwood.cli.startup import configure_process
from quickwood.cli.train import train_model
from quickwood.cli.update import update_model
from quickwood.core.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(run_demo)
app.command("train")(train_model)
app.command("predict")(predict_rows)
app.command("evaluate")(evaluate_model)
app.command("compare")(compare_model_files)
app.command("drift")(print_drift)
app.command("evaluate-policy")(evaluate_ranking_policy)
app.command("recommend")(recommend_items)
app.command("similar")(find_similar_items)
app.command("update")(update_model)
app.command("inspect")(inspect_model)
app.command("import")(import_model_file)
app.command("export")(export_model)
app.command("serve")(serve_model)
app.command("compile")(fill_kernel_cache)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"quickwood {version('quickwood')}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, help="Show the version and exit."
    ),
) -> None:
    """Gradient boosting for click prediction, recommendation and any other table."""
    configure_process()


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_message(f"Warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand and exit. Invalid input prints one line and exits with status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(arguments, prog_name="quickwood")
    except InputError as error:
        print_message(f"Error: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print_message(f"Error: {cause}")
    except MemoryError:
        print_message("Error: out of memory")
    sys.exit(1)
