"""A Hatch build hook that puts compiled kernels into a wheel.

QUICKWOOD_BUILD_TARGETS is a comma-separated list of the targets of `quickwood compile`. The default
is "native", and "none" builds a pure Python wheel.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PrecompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        targets = os.environ.get("QUICKWOOD_BUILD_TARGETS", "native")
        if version == "editable" or targets == "none":
            return
        self._cache_directory = TemporaryDirectory()  # deleted at exit, after the wheel is written
        command = [sys.executable, "-m", "quickwood", "compile"]
        command += ["--cache-dir", self._cache_directory.name]
        command += [f"--target={target}" for target in targets.split(",")]
        # pip passes its isolated build environment in PYTHONPATH.
        search_path = [str(Path(self.root, "src")), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
        is_required = "QUICKWOOD_BUILD_TARGETS" in os.environ
        if subprocess.run(command, env=environment, check=is_required).returncode:
            self.app.display_warning("Building a pure Python wheel, which compiles on first use")
            return
        entries = str(Path(self._cache_directory.name, "quickwood"))
        build_data["force_include"][entries] = "quickwood/jit/precompiled"
        build_data.update(pure_python=False, infer_tag=True)
