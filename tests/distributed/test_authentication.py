import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from quickwood.distributed.allreduce import TOKEN_BYTES, TcpAllreduce, WorkerLostError

TOKEN = b"t" * TOKEN_BYTES


def test_child_rejects_parent_without_token_and_does_not_reveal_it():
    def impersonate_parent(listener):
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            connection.sendall(bytes(2 * TOKEN_BYTES))
            return stream.read(2 * TOKEN_BYTES)

    child = TcpAllreduce("127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        received_bytes = executor.submit(impersonate_parent, listener)
        with pytest.raises(WorkerLostError, match="does not know this fit's token"):
            child.connect_peers(1, [listener.getsockname(), child.address], TOKEN)
        child.close()
        assert TOKEN not in received_bytes.result()


def test_missing_private_ray_attribute_raises():
    connection = pytest.importorskip("quickwood.distributed.connection")
    override = connection.override_ray_attribute(object(), "start_api_server", None)
    with pytest.raises(RuntimeError, match="has no attribute start_api_server"), override:
        pass
