"""The worker's side of the line-based protocol on stdin and stdout."""

import os
import select
import sys
import time
from collections.abc import Callable, Iterator

import msgspec

from verbs_cffi.model import protocol


class CoordinatorChannel:
    """Reserves stdin and stdout for the protocol, and redirects other stdout output to stderr."""

    def __init__(self, write_output: Callable[[int, bytes], None]) -> None:
        """`write_output` must not interleave its data with the reports of the timed loops."""
        self._write_output = write_output
        self.input_fd = sys.stdin.fileno()
        self.output_fd = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self.heartbeat_seconds = 1.0
        self._last_activity_time = time.monotonic()
        self._input_buffer = bytearray()
        self._decoder = msgspec.json.Decoder(protocol.RequestEnvelope)

    def read_requests(self) -> Iterator[protocol.RequestEnvelope]:
        """Yields each request until end of file, except a StopRequest whose run has ended."""
        while (line := self._read_line()) is not None:
            envelope = self._decoder.decode(line)
            if not isinstance(envelope.request, protocol.StopRequest):
                self.heartbeat_seconds = envelope.heartbeat_seconds
                self._last_activity_time = time.monotonic()
                yield envelope

    def consume_stop_request(self) -> bool:
        """Returns whether a StopRequest was pending. Any other input remains pending."""
        if not self.has_pending_input() or (line := self._read_line()) is None:
            return False
        if isinstance(self._decoder.decode(line).request, protocol.StopRequest):
            return True
        self._input_buffer[:0] = line + b"\n"
        return False

    def has_pending_input(self) -> bool:
        """Whether a new request or end of file is pending. Either aborts the current request."""
        return bool(self._input_buffer or select.select([self.input_fd], [], [], 0)[0])

    def send_message(self, message: protocol.Handshake | protocol.ResponseEnvelope) -> None:
        self._write_all(protocol.encode_message(message))

    def send_counters(self, report: protocol.CounterReport) -> None:
        """Any thread may call it. It does not replace a heartbeat."""
        self._write_output(self.output_fd, protocol.encode_message(report))

    def send_heartbeat(self) -> None:
        """Sends a heartbeat if one is due. Call it regularly during a long request."""
        if time.monotonic() > self._last_activity_time + self.heartbeat_seconds:
            self._write_all(b"\n")

    def _read_line(self) -> bytearray | None:
        searched_bytes = 0
        while (newline_index := self._input_buffer.find(b"\n", searched_bytes)) < 0:
            searched_bytes = len(self._input_buffer)
            if searched_bytes > protocol.MAX_LINE_BYTES:
                raise msgspec.DecodeError(f"a line is longer than {protocol.MAX_LINE_BYTES} bytes")
            if not (chunk := os.read(self.input_fd, 1 << 16)):
                return None
            self._input_buffer += chunk
        line = self._input_buffer[:newline_index]
        self._input_buffer = self._input_buffer[newline_index + 1 :]
        return line

    def _write_all(self, data: bytes) -> None:
        self._write_output(self.output_fd, data)
        self._last_activity_time = time.monotonic()
