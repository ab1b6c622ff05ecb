"""All-reduce over a binary tree of direct TCP connections.

A call through Ray takes milliseconds, and growing one tree takes over a dozen all-reduce calls.
Both ends of a connection prove that they know the fit's random token, without sending it. A peer
may compute for any length of time: TCP keepalive detects a link failure, and the driver's heartbeat
a stalled worker.
"""

import hmac
import secrets
import socket

import numpy as np

type SocketAddress = tuple[str, int]

TOKEN_BYTES = 32
_CONNECT_TIMEOUT_SECONDS = 60.0
_HANDSHAKE_TIMEOUT_SECONDS = 6.0
LINK_TIMEOUT_SECONDS = 30
# A larger payload waits for the parent's request. Otherwise it could fill the socket buffers of a
# parent that is still computing, which TCP_USER_TIMEOUT would treat as a link failure.
_MAX_EAGER_BYTES = 1 << 15


class WorkerLostError(Exception):
    """Raised when the connection to another worker fails."""


class TcpAllreduce:
    """One worker's connections to its parent and children. Rank r's parent is (r - 1) // 2.

    Attributes
    ----------
    address : (host, port)
        Where this worker listens for its children.
    traffic : dict
        The number of all-reduce "calls" so far, and the "bytes" of their input.
    """

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.address: SocketAddress = self._listener.getsockname()[:2]
        self._parent: socket.socket | None = None
        self._children: list[socket.socket] = []
        self.traffic = {"calls": 0, "bytes": 0}

    def connect_peers(self, rank: int, addresses: list[SocketAddress], token: bytes) -> None:
        """Connect to the parent of `rank`, accept its children, and stop listening."""
        child_count = len(addresses[2 * rank + 1 : 2 * rank + 3])
        try:
            if rank:
                parent_address = addresses[(rank - 1) // 2]
                self._parent = socket.create_connection(parent_address, _CONNECT_TIMEOUT_SECONDS)
                _authenticate_peer(self._parent, token, b"child", b"parent")
                _configure_socket(self._parent)
            with self._listener:
                self._listener.settimeout(_CONNECT_TIMEOUT_SECONDS)
                while len(self._children) < child_count:
                    connection, _ = self._listener.accept()
                    self._authenticate_child(connection, token)
        except OSError as error:
            raise WorkerLostError(f"rank {rank} could not connect to its peers: {error}") from None

    def _authenticate_child(self, connection: socket.socket, token: bytes) -> None:
        """Add `connection` as a child if it authenticates with `token`, or else close it."""
        connection.settimeout(_HANDSHAKE_TIMEOUT_SECONDS)
        try:
            _authenticate_peer(connection, token, b"parent", b"child")
        except OSError:
            connection.close()
            return
        _configure_socket(connection)
        self._children.append(connection)

    def close(self) -> None:
        """Close the connections, which makes any peer that waits on them fail."""
        for connection in filter(None, (self._parent, *self._children)):
            connection.close()

    def allreduce_sum(self, values: np.ndarray, checksum: int) -> np.ndarray:
        """Return the sum of `values` over all workers, which must pass the same `checksum`.

        The order of addition varies. For a reproducible result, `values` must be integers, or
        floats of which each element is nonzero on at most one worker.
        """
        header = np.array([checksum, values.nbytes], np.int64)
        total = values.copy()
        needs_request = values.nbytes > _MAX_EAGER_BYTES
        try:
            for child in self._children:
                child_header = _receive_array(child, np.empty_like(header))
                if (child_header != header).any():
                    raise RuntimeError(
                        f"the workers disagree on (checksum, byte count), {header.tolist()} and "
                        f"{child_header.tolist()}: they need the same files, software and CPU type"
                    )
                if needs_request:
                    child.sendall(b"\0")
                total += _receive_array(child, np.empty_like(total))
            if self._parent:
                self._parent.sendall(header.data)
                if needs_request:
                    _receive_bytes(self._parent, 1)
                self._parent.sendall(total.data)
                _receive_array(self._parent, total)
            for child in self._children:
                child.sendall(total.data)
        except OSError as error:
            raise WorkerLostError(f"a connection failed during all-reduce: {error}") from None
        self.traffic["calls"] += 1
        self.traffic["bytes"] += values.nbytes
        return total


def _authenticate_peer(
    connection: socket.socket, token: bytes, role: bytes, peer_role: bytes
) -> None:
    """Exchange challenges and their HMACs. Raises ConnectionError if the peer lacks `token`."""
    nonce = secrets.token_bytes(TOKEN_BYTES)
    connection.sendall(nonce)
    peer_nonce = _receive_bytes(connection, TOKEN_BYTES)
    connection.sendall(hmac.digest(token, role + peer_nonce + nonce, "sha256"))
    expected_proof = hmac.digest(token, peer_role + nonce + peer_nonce, "sha256")
    if not hmac.compare_digest(_receive_bytes(connection, len(expected_proof)), expected_proof):
        raise ConnectionError("the peer does not know this fit's token")


def _configure_socket(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probe_interval = max(1, LINK_TIMEOUT_SECONDS // 3)
    for option, value in (
        ("TCP_KEEPIDLE", probe_interval),
        ("TCP_KEEPINTVL", probe_interval),
        ("TCP_USER_TIMEOUT", LINK_TIMEOUT_SECONDS * 1000),  # also bounds unacknowledged data
    ):
        if hasattr(socket, option):  # Linux has all three
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _receive_bytes(connection: socket.socket, byte_count: int) -> bytes:
    return _receive_array(connection, np.empty(byte_count, np.uint8)).tobytes()


def _receive_array(connection: socket.socket, output: np.ndarray) -> np.ndarray:
    """Fill the contiguous array `output` from `connection`, and return it."""
    remaining_buffer = output.data.cast("B")
    while remaining_buffer:
        byte_count = connection.recv_into(remaining_buffer)
        if not byte_count:
            raise ConnectionError("the peer closed the connection")
        remaining_buffer = remaining_buffer[byte_count:]
    return output
