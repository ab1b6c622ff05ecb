import tempfile

import numpy as np
import pyarrow.csv
import pytest

import quickwood as qw
from quickwood.core.spilling import MEMORY_LIMIT_VARIABLE, spill_if_needed


@pytest.fixture
def force_spilling(monkeypatch, tmp_path):
    """A function that sets the memory limit to zero, and returns a growing list of spill files."""

    def set_zero_limit():
        spill_files = []
        open_temporary_file = tempfile.TemporaryFile

        def record_opened_file(**options):
            spill_files.append(open_temporary_file(**options))
            return spill_files[-1]

        monkeypatch.setenv(MEMORY_LIMIT_VARIABLE, "0")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        monkeypatch.setattr(tempfile, "TemporaryFile", record_opened_file)
        return spill_files

    return set_zero_limit


@pytest.mark.parametrize("kind", ["classifier", "clicks"])
def test_out_of_core_fit_gives_same_model_and_leaves_no_files(log, kind, force_spilling, tmp_path):
    expected = log.fit_and_predict(kind, log.table)
    spill_files = force_spilling()
    assert log.fit_and_predict(kind, log.directory) == expected
    assert len(spill_files) > 5
    assert not list(tmp_path.iterdir())


def test_out_of_core_csv_fit_gives_same_model(log, force_spilling, tmp_path):
    path = tmp_path / "log.csv"
    pyarrow.csv.write_csv(log.table, path)
    expected = log.fit_and_predict("clicks", path)
    force_spilling()
    assert log.fit_and_predict("clicks", path) == expected


def test_interrupted_fit_leaves_no_spill_files(log, force_spilling, tmp_path):
    def interrupt_fit(progress):
        assert not list(tmp_path.iterdir())
        raise KeyboardInterrupt

    force_spilling()
    model = qw.QuickwoodClassifier(preset="lightgbm")
    with pytest.raises(KeyboardInterrupt):
        model.fit(log.directory, "click", callbacks=[interrupt_fit])


def test_missing_spill_directory_raises_input_error(force_spilling, tmp_path):
    force_spilling()
    tmp_path.rmdir()
    with pytest.raises(qw.InputError, match="set TMPDIR"):
        spill_if_needed(np.ones(10))
