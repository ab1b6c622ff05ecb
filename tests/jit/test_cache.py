import os
import subprocess
import sys

import pytest

from quickwood.jit.cache import install_cache
from quickwood.jit.targets import get_target_settings, list_fallback_settings

SOURCE = "from quickwood.jit.compiler import kernel\n@kernel\ndef get_version():\n    return {}\n"
FAIL_WRITES = """
import pathlib
def raise_disk_full(*arguments):
    raise OSError(28, "No space left on device")
pathlib.Path.write_bytes = raise_disk_full
"""


@pytest.fixture
def call_kernel(tmp_path):
    """Return a function that calls sample.py's kernel in a new process, after `statement`."""
    (tmp_path / "sample.py").write_text(SOURCE.format(1))
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "user_cache")

    def run_script(statement="", **variables):
        """Return (kernel result, whether it was compiled) after executing `statement`."""
        script = f"import sample\n{statement}\nprint(sample.get_version())"
        command = [sys.executable, "-B", "-c", script]
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment | variables,
            capture_output=True,
            text=True,
            check=True,
        )
        return int(result.stdout), "compiling" in result.stderr

    return run_script


def test_kernel_compiled_after_source_change_is_not_cached_for_new_source(call_kernel):
    assert call_kernel(f"open('sample.py', 'w').write({SOURCE.format(2)!r})") == (1, True)
    assert call_kernel() == (2, True)


def test_failed_write_after_source_change_leaves_no_stale_code(call_kernel, tmp_path):
    assert call_kernel() == (1, True)
    assert call_kernel(FAIL_WRITES) == (1, False)  # a read-only cache is still used
    (tmp_path / "sample.py").write_text(SOURCE.format(2))
    assert call_kernel(FAIL_WRITES) == (2, True)
    assert call_kernel() == (2, True)
    assert len(list(tmp_path.glob("__pycache__/*"))) == 1


def test_truncated_or_zeroed_entry_is_recompiled(call_kernel, tmp_path):
    call_kernel()
    (entry,) = tmp_path.glob("__pycache__/*")
    content = entry.read_bytes()
    for damaged_content in (
        content[: len(content) // 2],
        content[:500] + bytes(500) + content[1000:],
    ):
        entry.write_bytes(damaged_content)
        assert call_kernel() == (1, True)
    assert call_kernel() == (1, False)


@pytest.mark.skipif(not list_fallback_settings(), reason="requires a native x86-64-v3 CPU")
def test_entry_of_portable_target_is_used_only_by_compatible_cpu(call_kernel):
    cpu_name, features = get_target_settings("x86-64-v3")
    assert call_kernel(NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features) == (1, True)
    assert call_kernel() == (1, False)
    assert call_kernel(NUMBA_CPU_NAME="generic") == (1, True)


def test_missing_private_numba_attribute_raises():
    with pytest.raises(RuntimeError, match=r"has no object\._cache"):
        install_cache(object(), None)
