"""The TCP connection that carries the addresses. Only the first accept has no timeout."""

import socket
import time
from contextlib import ExitStack

from verbs_cffi.worker.errors import StepError


class Peer:
    """`name` is "the server" or "the client"."""

    def __init__(self, connection: socket.socket, name: str, timeout: float) -> None:
        self.connection, self.name, self._timeout = connection, name, timeout

    @property
    def local_address(self) -> str:
        return str(self.connection.getsockname()[0]).partition("%")[0]

    def send_bytes(self, data: bytes, description: str) -> None:
        """Sends `data` in one call, as rdma-core's programs read each item with one call."""
        self.connection.settimeout(self._timeout)
        try:
            self.connection.sendall(data)
        except OSError as error:
            raise StepError(
                f"cannot send {description} to {self.name}: {_describe_error(error)}"
            ) from None

    def receive_bytes(
        self, length: int, description: str, no_data_hint: str = "see its output"
    ) -> bytes:
        data, deadline = b"", time.monotonic() + self._timeout
        while len(data) < length:
            self.connection.settimeout(max(deadline - time.monotonic(), 1e-6))
            try:
                chunk, failure = self.connection.recv(length - len(data)), "closed the connection"
            except TimeoutError:
                chunk, failure = b"", f"timed out ({self._timeout:g} s)"
            except OSError as error:
                chunk, failure = b"", f"disconnected ({_describe_error(error)})"
            if not chunk:
                hint = "run the same pingpong at both endpoints" if data else no_data_hint
                progress = f"{len(data)} of the {length} bytes of {description}"
                raise StepError(f"{self.name} {failure} after {progress}; {hint}")
            data += chunk
        return data

    def send_token(self, token: str) -> None:
        self.send_bytes(f"{token}\0".encode(), repr(token))

    def expect_token(self, token: str) -> None:
        received = self.receive_bytes(len(token) + 1, repr(token))
        if received != f"{token}\0".encode():
            raise StepError(
                f"{self.name} sent {repr(received)[1:]} instead of {token!r};"
                " run the same pingpong at both endpoints"
            )


def connect_to_server(host: str, port: int, timeout: float, cleanup: ExitStack) -> Peer:
    try:
        connection = cleanup.enter_context(socket.create_connection((host, port), timeout))
    except (OSError, UnicodeError) as error:
        hint = "; start the server first" if isinstance(error, ConnectionRefusedError) else ""
        raise StepError(
            f"cannot connect to {host}:{port}: {_describe_error(error)}{hint}"
        ) from None
    return Peer(connection, "the server", timeout)


class Listener:
    """Listens on every address, as rdma-core's servers do."""

    def __init__(self, port: int, client_count: int, timeout: float, cleanup: ExitStack) -> None:
        self._client_count, self._timeout, self._cleanup = client_count, timeout, cleanup
        self._accepted_count = 0
        is_dual_stack = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
        try:
            self._socket = cleanup.enter_context(
                socket.create_server(
                    ("", port), family=family, backlog=client_count, dualstack_ipv6=is_dual_stack
                )
            )
        except OSError as error:
            reason = _describe_error(error).partition(" (")[0]
            raise StepError(f"cannot listen on port {port}: {reason}; try another -p") from None

    def accept(self) -> Peer:
        """Closes the listening socket once the last client has connected."""
        self._socket.settimeout(self._timeout if self._accepted_count else None)
        try:
            connection = self._cleanup.enter_context(self._socket.accept()[0])
        except TimeoutError:
            raise StepError(
                f"only {self._accepted_count} of {self._client_count} clients connected"
                f" within timeout={self._timeout:g}s"
            ) from None
        self._accepted_count += 1
        if self._accepted_count == self._client_count:
            self._socket.close()
        name = f"client {self._accepted_count}" if self._client_count > 1 else "the client"
        return Peer(connection, name, self._timeout)


def _describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
