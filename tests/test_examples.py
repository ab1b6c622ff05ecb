import re
import runpy
import socket
from pathlib import Path

import matplotlib
import pytest

import quickwood as qw

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_optuna_example_prunes_trials(capsys):
    study = runpy.run_path(str(EXAMPLES / "tune_with_optuna.py"))["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    preset, tuned = map(float, re.findall(r": (0\.\d+)$", capsys.readouterr().out, re.MULTILINE))
    assert tuned < 1.05 * preset


def test_migration_example_matches_peer_loss(capsys):
    runpy.run_path(str(EXAMPLES / "migrate.py"))
    _, *rows = map(str.split, capsys.readouterr().out.splitlines())
    assert rows[0][0] == "lightgbm"
    for _, before, after in rows:
        assert float(after) == pytest.approx(float(before), rel=0.05)


def test_plot_example_writes_png(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "picture.png")])
    figure = runpy.run_path(str(EXAMPLES / "plot_click_model.py"))["figure"]
    assert figure.axes[0].get_yticklabels()[0].get_text() in ("user_id", "item_id")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_migration_table_lists_existing_parameters():
    page = (EXAMPLES.parent / "docs" / "migrating.md").read_text("utf-8")
    table = page.partition("## Parameters")[2].partition("## Losses")[0]
    documented_names = set(re.findall(r"^\| `(\w+)", table, re.MULTILINE))
    assert len(documented_names) > 25
    assert documented_names <= set(qw.QuickwoodClassifier().get_params())


@pytest.mark.parametrize(
    ("page", "output_name"),
    [
        ("explaining.md", "report.html"),
        ("integrations.md", "mlflow.db"),
        ("intervals.md", "model.qw"),
        ("onnx.md", "model.onnx"),
    ],
)
def test_documented_code_runs(page, output_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host_lookups = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: host_lookups.append(args) or [])
    matplotlib.use("agg")
    text = (EXAMPLES.parent / "docs" / page).read_text("utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert (tmp_path / output_name).stat().st_size
    assert not host_lookups
