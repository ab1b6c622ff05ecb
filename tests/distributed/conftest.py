import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pyarrow.parquet
import pytest

import quickwood as qw
from quickwood.collective import Communicator, ObjectStore
from quickwood.core.execution import ExecutionContext
from quickwood.distributed.allreduce import TOKEN_BYTES, TcpAllreduce, WorkerLostError
from quickwood.simulation import simulate

CLICK_COLUMNS = {"time": "timestamp", "user": "user_id", "item": "item_id", "position": "position"}
FILE_COUNT = 4
ROWS_PER_FILE = 4000


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """A click log, as `table` and as a `directory` of Parquet files, with `fit_and_predict`."""
    directory = tmp_path_factory.mktemp("log")
    table = simulate(FILE_COUNT * ROWS_PER_FILE).log
    for index in range(FILE_COUNT):
        file_rows = table.slice(index * ROWS_PER_FILE, ROWS_PER_FILE)
        pyarrow.parquet.write_table(file_rows, directory / f"{index}.parquet")

    def fit_and_predict(kind, data, **params):
        """Fit a model on `data`, and return the bytes of its predictions for `table`."""
        if kind == "clicks":
            model = qw.ClickModel("click", **CLICK_COLUMNS, **params)
            return model.fit(data).predict(table).tobytes()
        return qw.QuickwoodClassifier(**params).fit(data, "click").predict_raw(table).tobytes()

    return SimpleNamespace(table=table, directory=directory, fit_and_predict=fit_and_predict)


def copy_as_read_only(value):
    """Return a pickled and unpickled copy of `value` whose arrays are read-only, as on Ray."""
    buffers = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=[bytes(buffer.raw()) for buffer in buffers])


def run_threaded_workers(worker_count, function, transports=None):
    """Return `function(context)` of each worker, in rank order."""
    transports = transports or [TcpAllreduce("127.0.0.1") for _ in range(worker_count)]
    addresses = [transport.address for transport in transports]
    stores = [ObjectStore() for _ in range(worker_count)]

    def apply_remote(rank, keys, remote_function):
        results = stores[rank].apply_function(keys, copy_as_read_only(remote_function))
        return copy_as_read_only(results)

    def run_worker(rank):
        # Closing after a failure unblocks the other workers.
        with closing(transports[rank]) as transport:
            transport.connect_peers(rank, addresses, b"t" * TOKEN_BYTES)
            communicator = Communicator(
                rank, worker_count, transport.allreduce_sum, apply_remote, stores[rank]
            )
            return function(ExecutionContext(communicator=communicator))

    with ThreadPoolExecutor(worker_count) as executor:
        futures = [executor.submit(run_worker, rank) for rank in range(worker_count)]
    # Raise the root cause, not the connection errors that it caused on other workers.
    for future in sorted(futures, key=lambda f: isinstance(f.exception(), WorkerLostError)):
        future.result()
    return [future.result() for future in futures]


@pytest.fixture
def run_workers():
    """Simulates Ray workers with threads that communicate over loopback and by pickling."""
    return run_threaded_workers
