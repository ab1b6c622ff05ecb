"""Transcendental functions of vectors, in float32 unless their name says otherwise."""

import numpy as np

from quickwood.jit.compiler import inline_function
from quickwood.jit.vectors import Vector, convert, floor, maximum, minimum, reinterpret

_LOG_2 = 0.6931471805599453
_MAX_EXP_ARGUMENT = 80.0
_FLOAT32_EXPONENT_BIAS = 127
_FLOAT32_MANTISSA_BITS = 23
_MAX_FLOAT64_EXP_ARGUMENT = 700.0
_FLOAT64_EXPONENT_BIAS = 1023
_FLOAT64_MANTISSA_BITS = 52
_FLOAT64_EXP_DEGREE = 12
_ARTANH_DEGREE = 19
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


@inline_function
def exp(value: Vector) -> Vector:
    """Return e ** `value`, with `value` clipped to [-80, 80].

    Computed as 2 ** exponent * exp(remainder), with a degree 6 Taylor series for the second
    factor. The relative error is below 1e-6 near zero and below 1e-5 at the limits.
    """
    value = minimum(maximum(value, -_MAX_EXP_ARGUMENT), _MAX_EXP_ARGUMENT)
    exponent = floor(value * (1 / _LOG_2) + 0.5)
    remainder = value - exponent * _LOG_2
    series = 1 / 24 + remainder * (1 / 120 + remainder * (1 / 720))
    series = 1.0 + remainder * (
        1.0 + remainder * (1 / 2 + remainder * (1 / 6 + remainder * series))
    )
    biased_exponent = convert(exponent, np.int32) + _FLOAT32_EXPONENT_BIAS
    return series * reinterpret(biased_exponent << _FLOAT32_MANTISSA_BITS, np.float32)


@inline_function
def exp_float64(value: Vector) -> Vector:
    """Return e ** `value`, with `value` clipped to [-700, 700], to a relative error of 1e-13."""
    value = minimum(_MAX_FLOAT64_EXP_ARGUMENT, maximum(-_MAX_FLOAT64_EXP_ARGUMENT, value))
    exponent = floor(value * (1 / _LOG_2) + 0.5)
    remainder = value - exponent * _LOG_2
    series = 1.0 + remainder * (1 / _FLOAT64_EXP_DEGREE)
    for degree in range(_FLOAT64_EXP_DEGREE - 1, 0, -1):
        series = 1.0 + series * (remainder * (1 / degree))
    # Only AVX-512 converts between float64 and int64 directly.
    biased_exponent = convert(convert(exponent, np.int32) + _FLOAT64_EXPONENT_BIAS, np.int64)
    return series * reinterpret(biased_exponent << _FLOAT64_MANTISSA_BITS, np.float64)


@inline_function
def log_float64(value: Vector) -> Vector:
    """Return the natural logarithm of a positive, normal `value`, to a relative error of 1e-15.

    Computed as exponent * log(2) + 2 * artanh((m - 1) / (m + 1)), for m from 0.71 to 1.41.
    """
    bits = reinterpret(value, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _FLOAT64_MANTISSA_BITS
    mantissa = reinterpret(bits - (exponent << _FLOAT64_MANTISSA_BITS), np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = square * (1 / _ARTANH_DEGREE)
    for degree in range(_ARTANH_DEGREE - 2, 1, -2):
        series = square * (series + 1 / degree)
    exponent_term = convert(convert(exponent, np.int32), np.float64) * _LOG_2
    return exponent_term + 2.0 * ratio * (1.0 + series)
