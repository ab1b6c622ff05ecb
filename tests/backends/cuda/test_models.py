"""Every model class grows all of its trees on the device that `device` names."""

import numpy as np
import pytest

import quickwood as qw
from quickwood.backends.cpu.backend import CpuBackend
from quickwood.backends.cuda.learner.histogram import build_histograms
from quickwood.cli import main
from quickwood.simulation import simulate


def fit_classifier():
    rng = np.random.default_rng(0)
    table = {"number": rng.normal(size=300), "category": rng.choice(list("abcdef"), 300)}
    return qw.QuickwoodClassifier(device="cuda", n_jobs=2).fit(table, rng.integers(2, size=300))


def fit_click_model():
    roles = {"time": "timestamp", "user": "user_id", "item": "item_id"}
    return qw.ClickModel("click", device="cuda", n_jobs=1, **roles).fit(simulate(1500).log)


def fit_recommender():
    rng = np.random.default_rng(0)
    log = {
        "user": rng.integers(60, size=1500),
        "item": rng.zipf(1.4, 1500) % 50,
        "time": 1_700_000_000 + 3600 * np.arange(1500),
    }
    return qw.Recommender(user="user", item="item", time="time", device="cuda", n_jobs=1).fit(log)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the recorder's trees have no splits
@pytest.mark.parametrize("fit_model", [fit_classifier, fit_click_model, fit_recommender])
def test_trees_are_grown_on_the_device_and_load_on_the_cpu(
    fit_model, recorder, monkeypatch, tmp_path
):
    monkeypatch.delattr(CpuBackend, "open_session")
    fit_model().save(tmp_path / "model.qw")
    assert build_histograms in {kernel for kernel, _, _ in recorder.bindings}
    assert qw.load(tmp_path / "model.qw").device == "cpu"


def test_command_line_trains_on_the_device(recorder, monkeypatch, tmp_path):
    monkeypatch.delattr(CpuBackend, "open_session")
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(100, 3))
    rows[:, 2] = rows[:, 2] > 0  # a regressor would calibrate its intervals on the host
    np.savetxt("train.csv", rows, delimiter=",", header="a,b,y", comments="")
    with pytest.raises(SystemExit, match="0"):
        main(["train", "train.csv", "--target", "y", "--device", "cuda", "-o", "model.qw"])
    assert build_histograms in {kernel for kernel, _, _ in recorder.bindings}
