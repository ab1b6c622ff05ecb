"""Helpers that measure time and memory."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

MAX_RUN_COUNT = 1000


def measure_time(function):
    """Call `function` once, and return its duration in seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_best_time(function, min_seconds=1.0):
    """Call `function` for at least `min_seconds`; return its best duration and its last result."""
    durations = []
    while sum(durations) < min_seconds and len(durations) < MAX_RUN_COUNT:
        seconds, result = measure_time(function)
        durations.append(seconds)
    return min(durations), result


def compute_geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(list(ratios)))))


def read_memory_mib(field):
    """Return a field of /proc/self/status in MiB: "VmRSS" (current) or "VmHWM" (peak)."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


def run_python(*arguments, **options):
    """Run a new Python process with `arguments`, and raise if it fails."""
    subprocess.run([sys.executable, *arguments], check=True, **options)


@contextmanager
def start_server(*arguments):
    """Run a Python HTTP server with `arguments`, and yield the port that it logs to stderr."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r":(\d+) ", line) for line in process.stderr)
            yield int(next(match for match in matches if match)[1])
        finally:
            process.terminate()
