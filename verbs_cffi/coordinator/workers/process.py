"""The coordinator's handle to one worker: a child process and its protocol state."""

import os
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Final
lazy import random

import msgspec

from verbs_cffi import __version__
from verbs_cffi.coordinator.workers.clock import Clock
from verbs_cffi.coordinator.workers.launchers import describe_exit, get_launcher
from verbs_cffi.coordinator.workers.spawn import Process, spawn_process
from verbs_cffi.model import protocol
from verbs_cffi.model.host import Host
from verbs_cffi.model.port import Port
lazy from verbs_cffi.coordinator.workers.redaction import redact_output

_READ_BYTES: Final = 1 << 16
_STDERR_TAIL_BYTES: Final = 4096
_FIRST_RETRY_SECONDS: Final = 0.2
_MAX_RETRY_SECONDS: Final = 5.0
_MAX_RETRIES: Final = 30
_decode_response: Final = msgspec.json.Decoder(protocol.ResponseEnvelope).decode
_decode_report: Final = msgspec.json.Decoder(protocol.Report).decode


class WorkerProcess:
    """Its I/O is non-blocking: it registers its streams with the selector, with itself as data."""

    def __init__(
        self,
        host: Host,
        selector: selectors.BaseSelector,
        on_stderr: Callable[[bytes], None] | None = None,
    ) -> None:
        self.host, self._selector, self._on_stderr = host, selector, on_stderr
        self.launcher = get_launcher(host)
        self.handshake: protocol.Handshake | None = None
        self.response: protocol.Response | None = None
        """To the most recent request."""
        self.exit_reason: str | None = None
        """Set once the process has exited, has been terminated or has failed to start."""
        self.last_activity_time = time.monotonic()
        self.ports: dict[int, tuple[protocol.PortSelector, Port]] = {}
        """The open port of each device context, by context index."""
        self.clock = Clock()
        self.retried_failure = ""
        """The most recent start failure that was retried."""
        self._retry_count = 0
        self._retry_time: float | None = None
        self.on_report: Callable[[protocol.Report], None] | None = None
        """Raising msgspec.ValidationError in it terminates the worker with a protocol error."""
        self._serial = 0
        self._is_response_pending = self._has_open_case = False
        self._process: Process | None = None
        self._stdin_buffer, self._stdout_buffer, self._stderr_tail = b"", bytearray(), b""

    @property
    def hostname(self) -> object:
        """For display. Containers on one machine differ in it, and cloned machines do not."""
        return self.handshake.metadata.get("hostname") if self.handshake else None

    @property
    def machine_id(self) -> object:
        """Equal for workers under one kernel, which share its cores and NICs."""
        return (self.handshake and self.handshake.boot_id) or self.hostname

    @property
    def network_id(self) -> object:
        """Equal for workers that reach each other at 127.0.0.1."""
        return self.machine_id, self.handshake and self.handshake.network_namespace

    @property
    def is_busy(self) -> bool:
        """Whether a request or a case is in progress."""
        return self._is_response_pending or self._has_open_case

    @property
    def needs_replacement(self) -> bool:
        """Whether it is idle, and should be restarted before another node blocks its stdin."""
        return bool(self._process and self._process.is_group_degraded and not self.is_busy)

    def start(self, emulated: bool, group_member: Process | None = None) -> None:
        """The launcher's own command is the fallback if the group of `group_member` fails."""
        self._command = self.launcher.build_command(emulated)
        self._spawn_process(group_member)

    def retry_start_if_due(self) -> None:
        if self._retry_time and time.monotonic() >= self._retry_time and not self.exit_reason:
            self._retry_time = None
            self._spawn_process()

    def _spawn_process(self, group_member: Process | None = None) -> None:
        command = self._command
        try:
            self._process = process = group_member or spawn_process(command)
        except (OSError, ValueError) as error:
            self.exit_reason = f"cannot run {command.argv[0]}: {getattr(error, 'strerror', error)}"
            return
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        for stream in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(stream.fileno(), False)
        self._selector.register(self._stdout, selectors.EVENT_READ, self)
        self._selector.register(self._stderr, selectors.EVENT_READ, self)
        self._stdin_buffer, self._stdout_buffer, self._stderr_tail = command.stdin, bytearray(), b""
        self._flush_stdin()

    def send_request(self, request: protocol.Request, heartbeat_seconds: float) -> None:
        self._serial += 1
        if not self._is_response_pending:  # otherwise the pending request's timeout keeps running
            self.last_activity_time = time.monotonic()
        self.response, self._is_response_pending = None, True
        if isinstance(request, protocol.PrepareRequest | protocol.SpawnRequest):
            self._has_open_case = True
        elif isinstance(request, protocol.CloseRequest):
            self._has_open_case = False
        self.clock.record_request()
        self._write_request(request, heartbeat_seconds)

    def request_stop(self) -> None:
        """Ends the traffic of the pending RunRequest, whose response is still expected."""
        if self._is_response_pending:
            self._write_request(protocol.StopRequest(), heartbeat_seconds=0)

    def _write_request(self, request: protocol.Request, heartbeat_seconds: float) -> None:
        envelope = protocol.RequestEnvelope(
            serial=self._serial, heartbeat_seconds=heartbeat_seconds, request=request
        )
        if not self.exit_reason:
            self._stdin_buffer += protocol.encode_message(envelope)
            self._flush_stdin()

    def handle_stream(self, stream: object) -> None:
        """Reads or writes a stream that the selector reported as ready."""
        if self.exit_reason or self._retry_time:
            return
        if stream is self._stdout:
            self._read_stdout()
        elif stream is self._stderr:
            self._read_stderr()
        else:
            self._flush_stdin()

    def detect_exit(self) -> None:
        """Sets `exit_reason` if the process has exited, even if its stdout has unread data."""
        if not self.exit_reason and self._process and self._process.wait_for_exit(0) is not None:
            self.terminate(self._describe_exit())

    def request_shutdown(self) -> None:
        """Closes stdin, which makes the worker exit even during a timed loop."""
        if not self.exit_reason:
            self._close_stream(self._stdin)

    def terminate(self, reason: str) -> None:
        """Ends the process in any state, and sets `exit_reason`."""
        if self.exit_reason or not self._process:
            return
        self.exit_reason = reason
        if not self._retry_time:
            self._kill_process()

    def _kill_process(self) -> None:
        assert self._process
        for stream in (self._stdin, self._stdout, self._stderr):
            self._close_stream(stream)
        self._process.kill()

    def _flush_stdin(self) -> None:
        try:
            self._stdin_buffer = self._stdin_buffer[self._stdin.write(self._stdin_buffer) or 0 :]
        except BrokenPipeError:
            self._stdin_buffer = b""  # the exit is reported at EOF on stdout
        is_registered = self._stdin.fileno() in self._selector.get_map()
        if self._stdin_buffer and not is_registered:
            self._selector.register(self._stdin, selectors.EVENT_WRITE, self)
        elif is_registered and not self._stdin_buffer:
            self._selector.unregister(self._stdin)

    def _read_stdout(self) -> None:
        chunk = self._stdout.read(_READ_BYTES)
        if not chunk:
            self._handle_exit()
            return
        self._stdout_buffer += chunk
        is_activity = True
        if b"\n" in chunk:
            *lines, self._stdout_buffer = self._stdout_buffer.split(b"\n")
            for line in lines:
                self._handle_line(line)
            is_activity = not all(line.startswith(protocol.COUNTER_REPORT_PREFIX) for line in lines)
        if self.handshake and is_activity:  # login output does not extend the start timeout
            self.last_activity_time = time.monotonic()
        if len(self._stdout_buffer) > protocol.MAX_LINE_BYTES:
            self.terminate(
                f"the worker sent a line longer than {protocol.MAX_LINE_BYTES >> 20} MiB"
            )

    def _handle_exit(self) -> None:
        assert self._process
        if self._process.has_group_start_failed:
            self._kill_process()
            self._retry_time = self.last_activity_time = time.monotonic()
            return
        reason = self._describe_exit()
        can_retry = not self.handshake and self._retry_count < _MAX_RETRIES
        if not (can_retry and self.launcher.is_transient_failure(self._get_stderr_lines())):
            self.terminate(reason)
            return
        self._kill_process()
        # The jitter separates the hosts that one jump host refused at the same time.
        delay = min(_FIRST_RETRY_SECONDS * 2**self._retry_count, _MAX_RETRY_SECONDS)
        self._retry_time = time.monotonic() + random.uniform(0, delay)
        self._retry_count += 1
        self.retried_failure = reason

    def _handle_line(self, line: bytearray) -> None:
        try:
            if not self.handshake and (start := line.find(protocol.HANDSHAKE_PREFIX)) >= 0:
                self._accept_handshake(msgspec.json.decode(line[start:], type=protocol.Handshake))
            elif self.handshake and line.startswith(b"["):
                report = _decode_report(line)
                if self.on_report:
                    self.on_report(report)
            elif self.handshake and line.strip():
                envelope = _decode_response(line)
                if envelope.serial == self._serial:
                    self.response, self._is_response_pending = envelope.response, False
                    self.clock.record_response(envelope.clock_ns)
        except protocol.DECODE_ERRORS as error:
            self.terminate(
                f"protocol error: cannot decode the worker's line ({error}): {bytes(line[:60])!r}"
            )

    def _accept_handshake(self, handshake: protocol.Handshake) -> None:
        if (handshake.verbs_worker, handshake.version) == (protocol.PROTOCOL, __version__):
            self.handshake = handshake
        else:
            self.terminate(
                f"the worker is verbs-cffi {handshake.version} with protocol"
                f" {handshake.verbs_worker}, and the runner {__version__} with protocol"
                f" {protocol.PROTOCOL}; install one version"
            )

    def _read_stderr(self) -> None:
        """Output before the handshake is used only to describe a start failure."""
        chunk = None if self._stderr.closed else self._stderr.read(_READ_BYTES)
        if chunk == b"":
            self._close_stream(self._stderr)
        elif chunk:
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]
            if self.handshake and self._on_stderr:
                self._on_stderr(os.fsencode(redact_output(self.host, os.fsdecode(chunk))))

    def _get_stderr_lines(self) -> list[str]:
        text = self._stderr_tail.decode(errors="replace")
        if len(self._stderr_tail) == _STDERR_TAIL_BYTES:  # a truncated value would not be redacted
            text = text.partition("\n")[2]
        return redact_output(self.host, text).strip().splitlines()

    def _describe_exit(self) -> str:
        assert self._process
        status = self._process.wait_for_exit()
        self._read_stderr()
        stderr_lines = self._get_stderr_lines()
        if status is None:
            return "the worker closed its output"
        if not self.handshake:
            return self.launcher.describe_start_failure(status, stderr_lines)
        detail = f" ({stderr_lines[-1].strip()})" if stderr_lines and status > 0 else ""
        return f"the worker {describe_exit(status)}{detail}"

    def _close_stream(self, stream: IO[bytes]) -> None:
        if not stream.closed:
            with suppress(KeyError):
                self._selector.unregister(stream)
            stream.close()
