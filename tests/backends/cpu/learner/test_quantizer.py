"""GradientQuantizer and UnderflowDetector, against NumPy."""

import numpy as np
import pytest

from quickwood.backends.cpu.learner.quantizer import GradientQuantizer, choose_scale, quantize_rows
from quickwood.backends.cpu.learner.records import (
    LEAF_INFO_DTYPE,
    MAX_HISTOGRAM_SUM,
    get_hessian_bits,
)
from quickwood.backends.cpu.learner.underflow import (
    UnderflowDetector,
    count_underflows,
    refine_scale,
)

ROW_COUNT = 10_000


def unpack_rows(quantizer):
    """Return the gradients, hessians and counts, each of shape (output_count, ROW_COUNT)."""
    packed = quantizer.packed.reshape(quantizer.packed_output_count, -1)[:, :ROW_COUNT]
    count_bits, hessian_bits = quantizer.count_bits, get_hessian_bits(quantizer.count_bits)
    hessians = (packed >> count_bits) % (1 << hessian_bits)
    return packed >> (count_bits + hessian_bits), hessians, packed % (1 << count_bits)


@pytest.fixture
def quantize_buffer(make_params, call_compiled):
    def run_quantizer(buffer, output_count=1, seed=0, chunk_starts=(0,), **options):
        quantizer = GradientQuantizer(make_params(**options), buffer, output_count)
        call_compiled(choose_scale, quantizer, 0, seed)
        for output in range(output_count):
            for start, stop in zip(chunk_starts, [*chunk_starts[1:], ROW_COUNT], strict=True):
                call_compiled(quantize_rows, quantizer, output, start, stop)
        return quantizer

    return run_quantizer


@pytest.mark.parametrize("seed", range(8))
def test_quantized_values_are_within_one_unit_and_cannot_overflow(
    seed, make_gradient_buffer, quantize_buffer
):
    rng = np.random.default_rng(seed)
    gradients = rng.standard_t(1 + seed, ROW_COUNT) * 10 ** rng.uniform(-15, 15)
    hessians = rng.lognormal(size=ROW_COUNT) * 10 ** rng.uniform(-15, 15)
    quantizer = quantize_buffer(make_gradient_buffer(gradients, hessians), seed=seed)
    gradient_levels, hessian_levels, counts = unpack_rows(quantizer)
    assert (counts == 1).all()
    for levels, values, unit in (
        (gradient_levels, gradients, quantizer.gradient_unit),
        (hessian_levels, hessians, quantizer.hessian_unit),
    ):
        assert np.log2(unit).is_integer()
        assert np.abs(levels - np.float32(values) / unit).max() <= 1
        assert np.abs(levels).sum() <= MAX_HISTOGRAM_SUM + ROW_COUNT
    max_cell_rows = (1 << quantizer.count_bits) - 1
    assert hessian_levels.max() * max_cell_rows < 1 << get_hessian_bits(quantizer.count_bits)


def test_rounding_is_unbiased_and_keeps_a_hessian_of_one_exact(
    make_gradient_buffer, quantize_buffer
):
    gradients = np.full(ROW_COUNT, 0.3)
    quantizer = quantize_buffer(make_gradient_buffer(gradients, 1.0))
    gradient_levels, hessian_levels, _ = unpack_rows(quantizer)
    assert len(np.unique(gradient_levels)) == 2
    assert gradient_levels.mean() == pytest.approx(0.3 / quantizer.gradient_unit, abs=0.02)
    assert (hessian_levels * quantizer.hessian_unit == 1).all()


def test_rounding_depends_on_the_seed_but_not_on_the_chunks(make_gradient_buffer, quantize_buffer):
    buffer = make_gradient_buffer(np.random.default_rng(0).normal(size=ROW_COUNT), 1.0)
    expected = quantize_buffer(buffer).packed
    assert np.array_equal(quantize_buffer(buffer, chunk_starts=(0, 64, 4160)).packed, expected)
    assert not np.array_equal(quantize_buffer(buffer, seed=1).packed, expected)


def test_an_outlier_takes_bits_from_the_count(make_gradient_buffer, quantize_buffer):
    gradients = np.random.default_rng(0).normal(size=ROW_COUNT)
    usual_bits = quantize_buffer(make_gradient_buffer(gradients, 1.0)).count_bits
    gradients[0] = 1e5
    assert quantize_buffer(make_gradient_buffer(gradients, 1.0)).count_bits < usual_bits


def test_class_labels_expand_to_one_hot_gradients(make_gradient_buffer, quantize_buffer):
    buffer = make_gradient_buffer(-np.ones(ROW_COUNT), 1.0)
    buffer.class_labels = np.random.default_rng(0).integers(0, 3, buffer.stride, np.int32)
    quantizer = quantize_buffer(buffer, output_count=3)
    expected = buffer.class_labels[:ROW_COUNT] == np.arange(3)[:, None]
    assert np.array_equal(unpack_rows(quantizer)[0] * -quantizer.gradient_unit, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_gradient_is_flagged(value, make_gradient_buffer, quantize_buffer):
    gradients = np.ones(ROW_COUNT)
    assert not quantize_buffer(make_gradient_buffer(gradients, 1.0)).has_non_finite
    gradients[5000] = value
    assert quantize_buffer(make_gradient_buffer(gradients, 1.0)).has_non_finite


@pytest.mark.parametrize(("outlier", "expected_leaves"), [(2.0, []), (1e12, [0])])
def test_only_a_leaf_whose_gradients_underflow_is_reopened(
    outlier, expected_leaves, make_params, make_gradient_buffer, quantize_buffer, call_compiled
):
    gradients = np.random.default_rng(0).normal(size=ROW_COUNT)
    gradients[-2:] = outlier
    quantizer = quantize_buffer(make_gradient_buffer(gradients, 1.0))
    detector = UnderflowDetector(make_params(), quantizer)
    leaf_rows = np.split(np.arange(ROW_COUNT, dtype=np.int32), [ROW_COUNT - 2])
    leaves = np.zeros(2, LEAF_INFO_DTYPE)
    leaves["row_count"] = [len(rows) for rows in leaf_rows]
    old_unit = quantizer.gradient_unit
    for leaf_index, rows in enumerate(leaf_rows):
        call_compiled(count_underflows, detector, leaves, leaf_index, rows)
    assert detector.counters[0] == (np.abs(gradients[:-2]) < 8 * old_unit).sum()

    value_factor = refine_scale(detector, leaves.view(np.recarray))  # interpreted
    assert detector.reopened_leaves[: detector.reopened_count].tolist() == expected_leaves
    assert quantizer.gradient_unit == old_unit / value_factor
    assert (value_factor > 1) == bool(expected_leaves)
    assert not detector.counters.any()
