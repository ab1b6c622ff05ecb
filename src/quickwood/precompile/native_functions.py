"""Enumerating the native functions, whose annotations suffice to compile them."""

import pkgutil
from importlib import import_module

from quickwood.backends import cpu
from quickwood.backends.cpu.bins.row_matrix import MAX_BYTES_PER_BLOCK
from quickwood.backends.cpu.learner.histogram.dense_rows import get_dense_accumulator
from quickwood.backends.cpu.predictors.contiguous_binner import bin_contiguous_columns
from quickwood.backends.cpu.predictors.leaf_accumulation import add_values_by_shuffle
from quickwood.clicks import counters
from quickwood.jit.compiler import NativeFunction
from quickwood.jit.intrinsics import has_cpu_feature


def list_native_functions() -> list[NativeFunction[...]]:
    """Return the native functions of the CPU back end and the counters, in a fixed order."""
    modules = [
        import_module(module.name)
        for package in (cpu, counters)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    functions = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, NativeFunction)
    ]
    functions += map(get_dense_accumulator, range(MAX_BYTES_PER_BLOCK + 1))
    functions = list(dict.fromkeys(functions))
    if not has_cpu_feature("avx512vbmi"):
        functions.remove(add_values_by_shuffle)
    if not has_cpu_feature("avx512f"):
        functions.remove(bin_contiguous_columns)
    return functions
