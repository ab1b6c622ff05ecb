"""Hot reloading, timeouts and shutdown."""

import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

import quickwood as qw
from quickwood.model_api import to_fitted_model

ROW = {"shop": 7, "size": 1.5}
SHOPS = {"shop": ["7", "007"] * 50, "size": np.arange(100.0)}
PARTIAL_REQUEST = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"


def fit_regressor(X=SHOPS, y=(30, 40) * 50):
    return qw.QuickwoodRegressor(preset="lightgbm", n_estimators=2, n_jobs=1).fit(X, y)


def wait_until(client, condition):
    """Poll /health until `condition` holds for its response."""
    deadline = time.monotonic() + 120
    while not condition(client.get("/health").json()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_requests_succeed_while_file_is_corrupted_removed_and_replaced(
    start_server, model_directory, tmp_path
):
    path, replacement, stop_event = tmp_path / "served.qw", fit_regressor(), Event()
    shutil.copy(model_directory / "values", path)
    expected = {model.predict([ROW])[0] for model in (qw.load(path), replacement)}
    client = start_server(path).client

    def request_prediction():
        response = client.post("/predict", json={"rows": [ROW]}).raise_for_status()
        return response.json()["predictions"][0]["prediction"]

    def send_requests():
        predictions = set()
        while not stop_event.is_set():
            predictions.add(request_prediction())
        return predictions | {request_prediction()}

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_requests) for _ in range(2)]
        try:
            path.write_bytes(path.read_bytes()[:-5])
            wait_until(client, lambda health: "checksum" in (health["reload_error"] or ""))
            path.unlink()
            wait_until(client, lambda health: "No such file" in health["reload_error"])
            shutil.copy(model_directory / "clicks", path)
            wait_until(client, lambda health: "is a ClickModel" in health["reload_error"])
            assert client.get("/health").json()["kind"] == "QuickwoodRegressor"
            replacement.save(path)
            wait_until(client, lambda health: health["version"] == 2)
        finally:
            stop_event.set()
    assert set.union(*(future.result() for future in futures)) == expected
    assert client.get("/health").json()["reload_error"] is None


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (SHOPS | {"age": np.arange(100)}, range(100), "adds or removes columns: 'age'"),
        (dict(reversed(SHOPS.items())), range(100), "another order"),
        (SHOPS | {"size": ["s", "m"] * 50}, range(100), "reads column 'size' as category"),
        (SHOPS | {"price": np.arange(100.0)}, "price", "predicts 'price'"),
    ],
)
def test_replacement_with_other_schema_is_refused(X, y, message):
    signature = to_fitted_model(fit_regressor()).signature
    with pytest.raises(qw.InputError, match=message):
        signature.validate_replacement(to_fitted_model(fit_regressor(X, y)).signature)


def test_stalled_connections_are_closed(start_server, model_directory):
    setup_code = (
        "from quickwood.server import timeouts\n"
        "timeouts.HEADER_TIMEOUT_SECONDS = timeouts.BODY_TIMEOUT_SECONDS = 0.5"
    )
    server = start_server(model_directory / "values", setup_code=setup_code)
    for sent_bytes in (b"", PARTIAL_REQUEST[:20], PARTIAL_REQUEST):
        with socket.create_connection(server.address, timeout=60) as connection:
            connection.sendall(sent_bytes)
            assert connection.recv(1) == b""


def test_stalled_client_does_not_block_sigterm(start_server, model_directory):
    setup_code = "from quickwood.server import timeouts; timeouts.BODY_TIMEOUT_SECONDS = 600"
    server = start_server(model_directory / "values", setup_code=setup_code)
    with socket.create_connection(server.address) as connection:
        connection.sendall(PARTIAL_REQUEST)
        server.client.get("/health")  # the server has now read the partial request
        server.process.terminate()
        assert server.process.wait(timeout=60) in (0, -signal.SIGTERM)
