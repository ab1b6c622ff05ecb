from itertools import count
from types import SimpleNamespace

import pytest

import quickwood as qw
from quickwood.boosting.checkpoints import CheckpointDirectory
from quickwood.core.progress import use_progress_listener

CONFIGURATIONS = {
    "default": ("classifier", {}),
    "clicks": ("clicks", {}),
    "categorical": ("classifier", {"preset": "lightgbm", "boosting": "dart", "subsample": 0.5}),
    "ordered": ("classifier", {"preset": "catboost", "boosting": "ordered", "n_estimators": 20}),
}


@pytest.fixture
def checkpoint_writes(monkeypatch):
    """Counts the trees that are grown instead of restored, and interrupts when `count == limit`."""
    writes = SimpleNamespace(count=0, limit=None)
    original_write = CheckpointDirectory.write

    def count_write(*arguments):
        if writes.count == writes.limit:
            raise KeyboardInterrupt
        writes.count += 1
        original_write(*arguments)

    monkeypatch.setattr(CheckpointDirectory, "write", count_write)
    return writes


@pytest.mark.parametrize(("kind", "params"), CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_interrupted_fit_resumes_to_same_model(log, kind, params, checkpoint_writes, tmp_path):
    params = params | {"n_jobs": 1, "checkpoint": tmp_path}
    expected = log.fit_and_predict(kind, log.table, **params)
    tree_count = checkpoint_writes.count
    assert not list(tmp_path.iterdir())

    checkpoint_writes.limit = tree_count + tree_count // 2
    with pytest.raises(KeyboardInterrupt):
        log.fit_and_predict(kind, log.table, **params)
    checkpoint_path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-5])  # simulates a partial write

    checkpoint_writes.limit = None
    assert log.fit_and_predict(kind, log.table, **params) == expected
    assert checkpoint_writes.count == 2 * tree_count + 1  # only the truncated tree is grown twice


def test_checkpoint_is_ignored_if_labels_differ(log, tmp_path):
    X = log.table.select(["position", "device"])
    y = log.table["click"].to_numpy()
    model = qw.QuickwoodClassifier(preset="lightgbm", checkpoint=tmp_path)
    report_counter = count()

    def interrupt_fit(stage, completed, total):
        if next(report_counter) == 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), use_progress_listener(interrupt_fit):
        model.fit(X, y)
    (tmp_path / "notes.txt").write_text("an unrelated file")
    actual = model.fit(X, y[::-1]).predict_raw(X)
    assert (actual == model.set_params(checkpoint=None).fit(X, y[::-1]).predict_raw(X)).all()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
