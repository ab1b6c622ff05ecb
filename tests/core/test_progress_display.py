"""What `verbose` shows in a terminal, in a notebook and on any other stream."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

import quickwood as qw
from quickwood.core.progress import report_progress
from quickwood.core.progress_display import show_progress
from quickwood.simulation import simulate


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def fit_estimator(verbose=1):
    model = qw.QuickwoodRegressor(preset="gbm", n_estimators=20, n_jobs=1, verbose=verbose)
    model.fit(np.eye(30), np.arange(30))


def fit_click_model():
    qw.ClickModel("click", n_estimators=20, n_jobs=1, verbose=1).fit(simulate(500).log)


def fit_recommender():
    qw.Recommender(user="user_id", item="item_id", n_jobs=1, verbose=1).fit(simulate(100).log)


def attach_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", FakeTerminal())
    return sys.stderr


@pytest.mark.filterwarnings("ignore:The log has too few users")
@pytest.mark.parametrize("fit", [fit_estimator, fit_click_model, fit_recommender])
def test_terminal_gets_a_bar(fit, monkeypatch):
    terminal = attach_terminal(monkeypatch)
    fit()
    assert "━" in terminal.getvalue()
    assert sys.stderr is terminal


def test_other_streams_get_plain_lines_and_only_if_verbose(capsys):
    fit_estimator(verbose=0)
    assert capsys.readouterr().err == ""
    fit_estimator()
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(": squared")[0] for line in lines] == [
        "quickwood: growing trees",
        "round 10",
        "round 20",
    ]


def test_nested_display_shares_the_bar_which_an_error_removes(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with pytest.raises(KeyboardInterrupt), show_progress(1), show_progress(1):
        report_progress("growing trees", 3, 1000)
        raise KeyboardInterrupt
    assert "3/1,000" in terminal.getvalue()
    assert terminal.getvalue().count("\x1b[?25l") == terminal.getvalue().count("\x1b[?25h") == 1


def test_notebook_gets_one_output_that_is_updated_and_cleared(monkeypatch):
    frames, console = [], Console(file=io.StringIO())
    output = SimpleNamespace(update=lambda frame, raw=False: frames.append(frame))
    modules = {
        "IPython": SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)),
        "IPython.display": SimpleNamespace(display=lambda frame, display_id: output),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    with show_progress(1):
        report_progress("growing trees", 3, 10)
    console.print(frames[0])
    assert console.file.getvalue().startswith("Growing trees")
    assert "3/10" in console.file.getvalue()
    assert not any(frames[-1].values())
