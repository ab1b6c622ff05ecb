"""The CPU's gradient and sampling kernels, against NumPy."""

import numpy as np
import pytest

from quickwood.backends.cpu.bins.column_matrix import ColumnBinMatrix
from quickwood.backends.cpu.gradient_computer import CpuGradientComputer
from quickwood.backends.cpu.score_updater import CpuScoreUpdater
from quickwood.backends.params import SamplingParams
from quickwood.backends.row_shard import BLOCK_SIZE, RowShard
from quickwood.boosting import BoostingParams
from quickwood.jit.thread_pool import ThreadPool
from quickwood.objectives import OBJECTIVES, SURVIVAL_LOSSES, Labels, create_objective
from quickwood.tree.buffer import TreeBuffer

SAMPLE_RATE = 0.3


def create_computer(objective, labels, margins, sampling=None):
    """Return a single-threaded gradient computer whose scores equal `margins`."""
    bins = ColumnBinMatrix(row_count=len(labels))
    base_score = np.zeros(objective.output_count)
    scores = CpuScoreUpdater(bins, base_score, margins, TreeBuffer.create_empty(1), ThreadPool(1))
    return CpuGradientComputer(objective, labels, scores, RowShard(0, len(labels)), sampling, None)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss": loss} for loss in OBJECTIVES),
        {"loss": "quantile", "quantile": [0.2, 0.7]},
        {"loss": "log_loss", "classes": 3},
        {"loss": "log_loss", "classes": 3, "boosting": "forest"},
    ],
    ids=str,
)
def test_kernel_gradients_match_the_weighted_host_gradients(options):
    rng = np.random.default_rng(0)
    row_count = BLOCK_SIZE + 101
    if "classes" in options:
        target = rng.integers(options["classes"], size=row_count)
    else:
        target = rng.uniform(0.01, 1, row_count)
    if options["loss"] in SURVIVAL_LOSSES:
        target[::3] *= -1
    weight = rng.uniform(0.5, 2, row_count)
    labels = Labels(target[:, None], weight, group=rng.integers(90, size=row_count))
    objective = create_objective(BoostingParams(**options), labels)
    labels = objective.encode_labels(labels)
    margins = rng.normal(size=(row_count, objective.output_count)).squeeze()

    computer = create_computer(objective, labels, margins)
    computer.compute_gradients()
    buffer = computer.buffer
    host_derivatives = objective.compute_gradients(labels, margins)
    for padded, expected in zip((buffer.gradients, buffer.hessians), host_derivatives, strict=True):
        actual = padded.reshape(-1, buffer.stride)[:, :row_count].squeeze()
        np.testing.assert_allclose(actual, expected.T * weight, rtol=1e-4, atol=1e-5)


def draw_multipliers(method, gradients, seed_count):
    """Return the (seed_count, row_count) sample multipliers for `gradients` and unit hessians."""
    labels = Labels(np.zeros((len(gradients), 1)))
    objective = create_objective(BoostingParams(), labels)
    sampling = SamplingParams(method, SAMPLE_RATE, learning_rate=0.1)
    computer = create_computer(objective, labels, gradients, sampling)
    multipliers = np.empty((seed_count, len(gradients)))
    for index, seed in enumerate(np.random.default_rng(0).integers(2**31, size=seed_count)):
        computer.compute_gradients(int(seed))
        multipliers[index] = computer.buffer.multipliers[: len(gradients)]
    return multipliers


@pytest.fixture
def gradients():
    """One block of heavy-tailed gradients, in order of decreasing magnitude."""
    values = np.random.default_rng(0).standard_t(2, BLOCK_SIZE)
    return values[np.argsort(-np.abs(values))]


def test_goss_keeps_the_largest_gradients_and_reweights_the_rest(gradients):
    multipliers = draw_multipliers("goss", gradients, seed_count=20)
    assert (multipliers[:, : int(0.19 * BLOCK_SIZE)] == 1).all()
    remaining = multipliers[:, int(0.21 * BLOCK_SIZE) :]
    # A tenth of all rows is drawn from the remaining eight tenths.
    np.testing.assert_allclose(remaining[remaining > 0], 8, rtol=0.03)
    assert remaining.mean() == pytest.approx(1, rel=0.03)


def test_mvs_probability_is_proportional_to_the_gradient_magnitude(gradients):
    multipliers = draw_multipliers("mvs", gradients, seed_count=200)
    threshold = np.abs(gradients).sum() / (SAMPLE_RATE * BLOCK_SIZE)
    for _ in range(100):  # solve mean(probabilities) == SAMPLE_RATE
        probabilities = np.minimum(np.abs(gradients) / threshold, 1)
        threshold *= probabilities.mean() / SAMPLE_RATE
    is_sampled = multipliers > 0
    np.testing.assert_allclose((multipliers * probabilities)[is_sampled], 1, rtol=1e-3)
    np.testing.assert_allclose(is_sampled.mean(axis=0), probabilities, atol=0.17)


def test_bootstrap_counts_have_poisson_mean_and_variance(gradients):
    counts = draw_multipliers("bootstrap", gradients, seed_count=20)
    assert counts.mean() == pytest.approx(SAMPLE_RATE, rel=0.03)
    assert counts.var() == pytest.approx(SAMPLE_RATE, rel=0.03)
