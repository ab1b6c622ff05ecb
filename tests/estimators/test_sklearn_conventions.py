"""`set_output`, and the thread count inside joblib workers."""

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import quickwood as qw
from quickwood.core.execution import ExecutionContext, count_usable_cores


def test_set_output_gives_named_frames():
    X = pd.DataFrame({"a": np.arange(50.0), "b": np.arange(50.0) % 7}, index=range(100, 150))
    model = qw.QuickwoodClassifier(preset="gbm", n_estimators=2, n_jobs=1)
    pipeline = clone(make_pipeline(StandardScaler(), model).set_output(transform="pandas"))
    assert pipeline.fit(X, X["a"] > 20).score(X, X["a"] > 20) == 1
    pd.testing.assert_frame_equal(pipeline.transform(X), pipeline[0].transform(X))


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_joblib_workers_share_the_cores(backend, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    core_count = count_usable_cores()

    def get_thread_count(n_jobs):
        return ExecutionContext.from_n_jobs(n_jobs).thread_count

    tasks = (delayed(get_thread_count)(n_jobs) for n_jobs in (None, -1, 3))
    expected_share = max(1, core_count // 2) if backend == "loky" else 1
    assert Parallel(2, backend=backend)(tasks) == [expected_share, expected_share, 3]
    assert get_thread_count(None) == core_count
