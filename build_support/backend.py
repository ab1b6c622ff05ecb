"""Hatchling's build backend, with the packages that compiling the kernels of a wheel needs.

Hatchling's own option for this would also install them for an editable build.
"""

import os
import tomllib
from pathlib import Path

from hatchling.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings=None):
    if os.environ.get("QUICKWOOD_BUILD_TARGETS") == "none":
        return []
    return tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
