"""`quickwood compile`."""

from pathlib import Path
from time import perf_counter
from typing import Annotated

from quickwood.cli.console import print_message, show_progress_bar
from quickwood.cli.options import JobsOption, declare_option

_TARGET_HELP = (
    "native, x86-64-v3, x86-64-v4 or x86-64-v4-vbmi. Default: native, which only this type of CPU "
    "can use. Repeatable."
)


def fill_kernel_cache(
    targets: Annotated[list[str] | None, declare_option("CPU", _TARGET_HELP, "--target")] = None,
    cache_directory: Annotated[
        Path | None,
        declare_option("DIRECTORY", "Write here, for use as NUMBA_CACHE_DIR.", "--cache-dir"),
    ] = None,
    n_jobs: JobsOption = None,
) -> None:
    """Compile all CPU kernels now, so that no later process waits for the compiler."""
    from quickwood.core.execution import ExecutionContext
    from quickwood.precompile import NATIVE_TARGET, compile_kernels

    for target in targets or [NATIVE_TARGET]:
        start_time = perf_counter()
        with show_progress_bar():
            compile_kernels(ExecutionContext.from_n_jobs(n_jobs), target, cache_directory)
        print_message(f"Compiled for the target {target} in {perf_counter() - start_time:.0f} s")
