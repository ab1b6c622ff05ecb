"""`quickwood demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from quickwood.cli.console import print_message, show_progress_bar
from quickwood.cli.display import print_rows, print_table
from quickwood.cli.options import JobsOption, declare_option
from quickwood.core.errors import InputError
from quickwood.core.extras import MissingExtraError

if TYPE_CHECKING:
    from quickwood.simulation import Simulation

_TRAIN_FILE = "log.parquet"
_TEST_FILE = "later.parquet"
_USERS_FILE = "users.parquet"
_ITEMS_FILE = "items.parquet"
_MODEL_FILE = "clicks.qw"
_REPORT_FILE = "report.html"
_KEPT_FILES = (_TRAIN_FILE, _TEST_FILE, _USERS_FILE, _ITEMS_FILE, _MODEL_FILE)
_ROLES: dict[str, Any] = {
    "time": "timestamp",
    "user": "user_id",
    "item": "item_id",
    "position": "position",
}


def run_demo(
    row_count: Annotated[
        int, Option("--rows", min=1000, max=10**8, help="Number of impressions to simulate.")
    ] = 100_000,
    directory: Annotated[
        Path | None,
        declare_option("DIRECTORY", "Keep the files here, to try other commands on.", "--folder"),
    ] = None,
    n_jobs: JobsOption = None,
) -> None:
    """Train on a simulated click log, evaluate the model and rank items for one user."""
    if directory is None:
        with TemporaryDirectory() as temporary_directory:
            _run_steps(row_count, Path(temporary_directory), None, n_jobs)
        return
    for name in (*_KEPT_FILES, _REPORT_FILE):
        if (directory / name).exists():
            raise InputError(f"{directory / name} exists already; choose another directory")
    directory.mkdir(parents=True, exist_ok=True)
    _run_steps(row_count, directory, directory / _REPORT_FILE, n_jobs)
    print_message(f"Kept in {directory}: {', '.join(_KEPT_FILES)}")


def _run_steps(
    row_count: int, directory: Path, report_path: Path | None, n_jobs: int | None
) -> None:
    from quickwood.simulation import simulate

    simulation, train_row_count = simulate(row_count), row_count * 4 // 5
    _write_data(simulation, train_row_count, directory)
    _train_model(train_row_count, directory, n_jobs)
    _evaluate_and_rank(simulation, train_row_count, directory)
    _write_report(directory, report_path, n_jobs)


def _write_data(simulation: "Simulation", train_row_count: int, directory: Path) -> None:
    from pyarrow.parquet import write_table

    log = simulation.log
    write_table(log[:train_row_count], directory / _TRAIN_FILE)
    write_table(log[train_row_count:], directory / _TEST_FILE)
    write_table(simulation.users, directory / _USERS_FILE)
    write_table(simulation.items, directory / _ITEMS_FILE)
    print(f"1. A simulated log of {len(log):,} impressions, with tables of users and items\n")
    print_table(log[:3])


def _train_model(train_row_count: int, directory: Path, n_jobs: int | None) -> None:
    import quickwood

    flags = " ".join(f"--{role} {column}" for role, column in _ROLES.items())
    print(f"\n2. quickwood train {_TRAIN_FILE} --target click {flags} \\")
    print(f"       --users {_USERS_FILE} --items {_ITEMS_FILE} -o {_MODEL_FILE}\n", flush=True)
    start_time = perf_counter()
    with show_progress_bar():
        model = quickwood.ClickModel(target="click", n_jobs=n_jobs, **_ROLES)
        users, items = directory / _USERS_FILE, directory / _ITEMS_FILE
        model.fit(directory / _TRAIN_FILE, users=users, items=items).save(directory / _MODEL_FILE)
    seconds = perf_counter() - start_time
    print(f"Trained on the first {train_row_count:,} rows and saved in {seconds:.1f} s")


def _evaluate_and_rank(simulation: "Simulation", train_row_count: int, directory: Path) -> None:
    import numpy as np

    import quickwood
    from quickwood.metrics.classification import compute_auc, compute_log_loss

    print(f"\n3. quickwood evaluate {_MODEL_FILE} {_TEST_FILE}\n")
    model = quickwood.load(directory / _MODEL_FILE)
    train_labels, labels = np.split(simulation.log["click"].to_numpy(), [train_row_count])
    predictions = {
        "the average click rate": np.full(len(labels), train_labels.mean()),
        "Quickwood": model.predict(directory / _TEST_FILE),
        "the true probabilities": simulation.probabilities[train_row_count:],
    }
    rows = [
        [name, compute_log_loss(labels, probabilities), compute_auc(labels, probabilities)]
        for name, probabilities in predictions.items()
    ]
    print_rows([["predicting with", "log loss", "AUC"], *rows])

    print(f"\n4. quickwood recommend {_MODEL_FILE} --user u1 --context timestamp=now -k 5\n")
    print_table(model.rank("u1", context={"timestamp": "now"}, k=5))


def _write_report(directory: Path, report_path: Path | None, n_jobs: int | None) -> None:
    """Write the HTML report to `report_path`, or if None to a persistent temporary directory."""
    from quickwood.model_api import load_fitted_model
    from quickwood.report.html import require_matplotlib
    from quickwood.report.page import write_report

    print(f"\n5. quickwood evaluate {_MODEL_FILE} {_TEST_FILE} --report {_REPORT_FILE}\n")
    try:
        require_matplotlib()
    except MissingExtraError as error:
        print(f"Skipped: {error}")
        return
    report_path = report_path or Path(mkdtemp(prefix="quickwood-")) / _REPORT_FILE
    model = load_fitted_model(directory / _MODEL_FILE, n_jobs)
    write_report(model, directory / _TEST_FILE, report_path)
    print(f"Open {report_path.resolve().as_uri()}")
