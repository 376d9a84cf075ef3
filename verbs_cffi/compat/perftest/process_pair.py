"""One run of perftest's server and client, each as a child of that endpoint's worker."""

import re
import time
from collections.abc import Sequence
from typing import Final, NamedTuple

from verbs_cffi.compat.perftest.output import extract_error_message
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.coordinator.workers.process import WorkerProcess
from verbs_cffi.coordinator.workers.redaction import redact_output
from verbs_cffi.model import protocol
from verbs_cffi.model.units import format_time

_SERVER_NOT_LISTENING: Final = re.compile(r"Couldn't connect to|Unable to perform rdma_client")
_POLL_INTERVAL_SECONDS: Final = 0.5
_MIN_REQUEST_TIMEOUT: Final = 2.0


class Command(NamedTuple):
    worker: WorkerProcess
    argv: Sequence[str]


class ProcessPair:
    def __init__(self, pool: WorkerPool, server: Command, client: Command, timeout: float) -> None:
        self._pool, self._server, self._client = pool, server, client
        self._request_timeout = max(timeout, _MIN_REQUEST_TIMEOUT)

    def run(self, timeout: float) -> tuple[str, str]:
        """Returns the server's and client's stdout, or raises CaseError. Ends both processes."""
        self._run_timeout, self._deadline = timeout, time.monotonic() + timeout
        try:
            port = self._spawn_process(self._server, 0)
            client = self._run_client(port)
            server = self._check_exit_status(self._server, self._wait_for_exit(self._server))
        finally:
            alive = (
                command.worker
                for command in (self._server, self._client)
                if not command.worker.exit_reason
            )
            self._pool.send_requests(
                dict.fromkeys(alive, protocol.CloseRequest()), self._request_timeout
            )
        return server.stdout, client.stdout

    def _run_client(self, port: int) -> protocol.WaitResponse:
        """Retries until the server listens; the server would accept a probe as its client."""
        while True:
            self._spawn_process(self._client, port)
            response = self._wait_for_exit(self._client)
            is_early = response.status and _SERVER_NOT_LISTENING.search(
                response.stderr + response.stdout
            )
            if not is_early or time.monotonic() > self._deadline:
                return self._check_exit_status(self._client, response)
            self._send_request(self._client, protocol.CloseRequest(), protocol.CloseResponse)

    def _wait_for_exit(self, command: Command) -> protocol.WaitResponse:
        while True:
            response = self._send_request(
                command, protocol.WaitRequest(seconds=_POLL_INTERVAL_SECONDS), protocol.WaitResponse
            )
            if command is self._client and response.status != 0:  # a failed server is the cause
                self._check_exit_status(
                    self._server,
                    self._send_request(self._server, protocol.WaitRequest(), protocol.WaitResponse),
                )
            if response.status is not None:
                return response
            if time.monotonic() > self._deadline:
                raise CaseError(
                    f"{command.argv[0]} did not finish in"
                    f" {format_time(self._run_timeout, digits=2)};"
                    " it waits indefinitely if a message is lost"
                )

    def _check_exit_status(
        self, command: Command, response: protocol.WaitResponse
    ) -> protocol.WaitResponse:
        if response.status:
            outputs = (response.stderr, response.stdout)
            message = extract_error_message(
                *(redact_output(command.worker.host, text) for text in outputs)
            )
            raise CaseError(f"{command.worker.host.name}: {command.argv[0]} failed: {message}")
        return response

    def _spawn_process(self, command: Command, port: int) -> int:
        request = protocol.SpawnRequest(argv=tuple(command.argv), port_flag="-p", port=port)
        return self._send_request(command, request, protocol.SpawnResponse).port

    def _send_request[T: protocol.Message](
        self, command: Command, request: protocol.Request, expected: type[T]
    ) -> T:
        worker = command.worker
        failures = self._pool.send_requests({worker: request}, self._request_timeout)
        if not failures and isinstance(worker.response, expected):
            return worker.response
        if failures:
            reason = failures[0].error.reason
        else:
            actual = type(worker.response).__name__
            reason = f"protocol error: expected {expected.__name__} response, received {actual}"
        raise CaseError(f"{worker.host.name}: {reason}")
