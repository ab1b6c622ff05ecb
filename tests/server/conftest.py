import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import quickwood
from quickwood.simulation import simulate

ROLES = {"user": "user_id", "item": "item_id", "time": "timestamp", "n_jobs": 1}


@contextmanager
def run_server(path, options, setup_code):
    """Run `quickwood serve` on a free loopback port, after executing `setup_code`."""
    script = f"{setup_code}\nfrom quickwood.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", str(path), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://\S+", line)))
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                address = ("127.0.0.1", client.base_url.port)
                yield SimpleNamespace(client=client, process=process, address=address)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def start_server():
    """Return a function that serves a model file until the end of the test module."""
    with ExitStack() as stack:
        yield lambda path, *options, setup_code="": stack.enter_context(
            run_server(path, options, setup_code)
        )


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    directory, log = tmp_path_factory.mktemp("models"), simulate(20_000).log
    shops = {"shop": ["7", "007"] * 50, "size": np.arange(100.0)}
    fast_params = {"preset": "lightgbm", "n_estimators": 20, "n_jobs": 1}
    fitted_models = {
        "classes": quickwood.QuickwoodClassifier(**fast_params).fit(shops, ["yes", "no"] * 50),
        "values": quickwood.QuickwoodRegressor(**fast_params).fit(shops, [10, 20] * 50),
        "intervals": quickwood.QuickwoodRegressor(effort=0.3, n_jobs=1).fit(
            shops, np.sin(shops["size"])
        ),
        "clicks": quickwood.ClickModel("click", n_estimators=20, **ROLES).fit(log),
        "lists": quickwood.Recommender(**ROLES).fit(log.filter(log["click"].to_numpy() == 1)),
    }
    for name, model in fitted_models.items():
        model.save(directory / name)
    return directory
