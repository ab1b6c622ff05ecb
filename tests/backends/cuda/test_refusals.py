"""What `device="cuda"` cannot do is refused by name, and never done on the CPU instead."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import quickwood as qw
from quickwood.backends.base import get_backend
from quickwood.backends.cuda import gpu
from quickwood.boosting import BoostingParams, Dataset, find_bin_thresholds, train_booster
from quickwood.collective import LOCAL_COMMUNICATOR
from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext

CUDA = ExecutionContext(device="cuda")
DATASET = Dataset(np.arange(200.0).reshape(100, 2), np.arange(100.0))


def fit_estimator():
    qw.QuickwoodRegressor(device="cuda").fit(DATASET.matrix, DATASET.target)


def install_mock_cupy(monkeypatch, get_device):
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDevice=get_device)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(gpu, "find_spec", lambda name: object())


def test_missing_extra_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"needs cupy: run .* install"):
        fit_estimator()


def test_missing_gpu_is_refused(monkeypatch):
    def get_device():
        raise RuntimeError("cudaErrorNoDevice")

    install_mock_cupy(monkeypatch, get_device)
    with pytest.raises(InputError, match=r"requires an NVIDIA GPU.*cudaErrorNoDevice"):
        fit_estimator()


def test_old_gpu_is_refused(monkeypatch):
    install_mock_cupy(monkeypatch, lambda: 0)
    monkeypatch.setattr(gpu, "_get_properties", lambda gpu_index: ((7, 5), 40))
    with pytest.raises(InputError, match=r"compute capability 8\.0 or higher, got 7\.5"):
        fit_estimator()


def test_insufficient_memory_is_refused_before_any_kernel(recorder):
    recorder.free_bytes = 1000
    with pytest.raises(InputError, match="too little device memory: 100 rows of 2 features"):
        train_booster(BoostingParams(), DATASET, context=CUDA)
    assert not recorder.bindings


def test_distributed_training_is_refused(recorder):
    communicator = replace(LOCAL_COMMUNICATOR, allreduce_sum=lambda values, tag: values)
    thresholds = find_bin_thresholds(BoostingParams(), DATASET)
    session = get_backend("cuda").open_session(
        CUDA.with_communicator(communicator), thresholds, (100, 2), 1
    )
    with pytest.raises(InputError, match="cannot be combined with ray_workers"), session:
        pass
