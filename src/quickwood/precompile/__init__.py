"""Filling the kernel cache ahead of time, for `quickwood compile` and for wheels."""

import os
import subprocess
import sys
from pathlib import Path

from quickwood.core.errors import InputError
from quickwood.core.execution import ExecutionContext
from quickwood.core.progress import report_progress
from quickwood.core.validation import one_of, validate_parameter
from quickwood.jit.targets import get_target_settings, list_host_targets
from quickwood.precompile.workloads import WORKLOADS

NATIVE_TARGET = "native"


def compile_kernels(
    context: ExecutionContext, target: str = NATIVE_TARGET, cache_directory: Path | None = None
) -> None:
    """Compile every CPU kernel, in `context.thread_count` processes.

    Parameters
    ----------
    context : ExecutionContext
    target : str, default="native"
        "native" for this CPU, or a portable target that this CPU can run, such as "x86-64-v3".
    cache_directory : Path, default=None
        The value of NUMBA_CACHE_DIR. By default, the directory that a fit would use.
    """
    validate_parameter("target", target, one_of((NATIVE_TARGET, *list_host_targets())))
    environment = dict(os.environ)
    if target != NATIVE_TARGET:
        cpu_name, features = get_target_settings(target)
        environment |= {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    if cache_directory is not None:
        environment["NUMBA_CACHE_DIR"] = str(cache_directory)

    def run_worker(arguments: list[str]) -> None:
        command = [sys.executable, "-P", "-m", "quickwood.precompile", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise InputError(f"compiling {arguments[0]} failed: {result.stderr[-2000:]}")

    # The workloads share the native functions, so compiling those first avoids duplicate work.
    report_progress("compiling the tree learner and the predictors")
    shard_count = context.thread_count
    shards = [["native_functions", str(shard), str(shard_count)] for shard in range(shard_count)]
    context.map_threads(run_worker, shards)
    report_progress("compiling the features, counters and retrievers")
    context.map_threads(run_worker, [[name] for name in WORKLOADS])
