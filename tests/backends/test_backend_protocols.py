"""The boosting loop uses a back end only through the protocols of `backends.base`."""

import typing
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from quickwood import InputError
from quickwood.backends import base
from quickwood.backends.cpu.backend import CpuBackend
from quickwood.boosting import BoostingParams, Dataset, train_booster, training
from quickwood.core.execution import ExecutionContext

PROTOCOLS = (
    base.BinMatrix,
    base.ScoreUpdater,
    base.PermutedScores,
    base.GradientComputer,
    base.TreeLearner,
    base.LeafFitter,
    base.MetricEvaluator,
    base.TrainingSession,
)


class ProtocolProxy:
    """Exposes only the members of `protocol`, and logs the calls that synchronize."""

    def __init__(self, target, protocol, synchronizations):
        self._target = target
        self._protocol = protocol
        self._synchronizations = synchronizations

    def __getattr__(self, name):
        member = vars(self._protocol)[name]
        if isinstance(member, property):
            return getattr(self._target, name)

        def call_method(*args):
            if "Synchronizes" in member.__doc__:
                self._synchronizations.append(name)
            result = getattr(self._target, name)(*map(unwrap_proxy, args))
            result_type = typing.get_type_hints(member)["return"]
            if result_type in PROTOCOLS:
                return ProtocolProxy(result, result_type, self._synchronizations)
            return result

        return call_method


def unwrap_proxy(value):
    if isinstance(value, list):
        return [unwrap_proxy(item) for item in value]
    if isinstance(value, base.EvalSet):
        return replace(value, scores=unwrap_proxy(value.scores))
    return value._target if isinstance(value, ProtocolProxy) else value


class ProxyBackend:
    """The CPU back end, with every object behind a `ProtocolProxy`."""

    def __init__(self):
        self.synchronizations = []

    @contextmanager
    def open_session(self, *args):
        with CpuBackend().open_session(*args) as session:
            yield ProtocolProxy(session, base.TrainingSession, self.synchronizations)


@pytest.fixture
def dataset():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    return Dataset(X, X[:, 0] + rng.normal(size=600))


@pytest.mark.parametrize("boosting", ["plain", "dart", "ordered", "forest", "adaboost"])
def test_method_needs_only_the_protocols_and_one_synchronization_per_round(
    dataset, boosting, monkeypatch
):
    params = BoostingParams(boosting=boosting, n_estimators=5, drop_rate=0.5, subsample=0.8)
    expected = train_booster(params, dataset, [dataset, dataset])
    backend = ProxyBackend()
    monkeypatch.setattr(training, "get_backend", lambda device: backend)
    actual = train_booster(params, dataset, [dataset, dataset])
    np.testing.assert_array_equal(actual.trees.values, expected.trees.values)
    if boosting != "adaboost":  # which updates its sample weights on the host
        assert backend.synchronizations == ["compute_metrics"] * 5 + ["export_trees"]


def test_unknown_device_raises_input_error(dataset):
    with pytest.raises(InputError, match=r"device must be one of 'cpu'.*got 'tpu'"):
        train_booster(BoostingParams(), dataset, context=ExecutionContext(device="tpu"))


def test_fit_records_the_time_of_each_stage(dataset):
    context = ExecutionContext()
    train_booster(BoostingParams(n_estimators=3), dataset, dataset, context=context)
    stages = ("binning", "gradients", "tree.histogram", "leaf_values", "score_update", "evaluation")
    assert all(context.timer.seconds_by_stage[stage] > 0 for stage in stages)
