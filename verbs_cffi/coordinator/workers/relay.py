"""Runs the workers of one node, over a stdin that all nodes of a group share.

Its source is passed to `python -c`, so it imports only the standard library: verbs-cffi may be
importable only with a host's `env`. `multiplexer.py` is the other endpoint.
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Final

# Frame types to the relays. An empty STDIN payload is end of file.
START, STDIN, KILL = b"S", b"I", b"K"
# Frame types from a relay. The payload of PROGRESS is its `FrameDecoder.buffer_count`.
READY, UNAVAILABLE, STDOUT, STDERR, EXIT, PROGRESS = b"R", b"U", b"O", b"E", b"X", b"P"

_FRAME: Final = re.compile(rb"\x02([A-Z])(\d+):([A-Za-z0-9+/=]*)\x03")
_READ_BYTES: Final = 1 << 16
_MAX_BUFFERED_BYTES: Final = 1 << 20
_SRUN_BUFFER_BYTES: Final = 1024
_PROGRESS_INTERVAL_BUFFERS: Final = 32
_EXIT_TIMEOUT_SECONDS: Final = 1.0
_SPAWN_FAILURE_STATUS: Final = 127


def encode_frame(frame_type: bytes, channel: int = 0, payload: bytes = b"") -> bytes:
    """A frame contains no newline, because `srun --label` inserts them at arbitrary offsets."""
    return b"\x02%b%d:%b\x03" % (frame_type, channel, b2a_base64(payload, newline=False))


class FrameDecoder:
    """Ignores text between frames, such as the output of a task prolog."""

    def __init__(self) -> None:
        self.buffer_count = 0
        """An upper estimate of the srun I/O buffers that the decoded frames occupied."""
        self._pending = b""

    def decode_frames(self, chunk: bytes) -> Iterator[tuple[bytes, int, bytes]]:
        complete, delimiter, self._pending = (self._pending + chunk).rpartition(b"\x03")
        for frame_type, channel, payload in _FRAME.findall(complete + delimiter):
            self.buffer_count += 1 + len(payload) // _SRUN_BUFFER_BYTES
            yield frame_type, int(channel), a2b_base64(payload)


class Writer:
    """Buffers what a pipe does not accept, and discards it if the pipe has no reader."""

    def __init__(self, stream: IO[bytes]) -> None:
        os.set_blocking(stream.fileno(), False)
        self.stream, self.buffer, self._is_closing = stream, bytearray(), False

    def write(self, data: bytes) -> None:
        if not self._is_closing:
            self.buffer += data
            self.flush()

    def close(self) -> None:
        """Takes effect when the buffer is empty."""
        self._is_closing = True
        self.flush()

    def flush(self) -> None:
        try:
            if self.buffer:
                del self.buffer[: os.write(self.stream.fileno(), self.buffer)]
        except BlockingIOError:
            pass
        except OSError:
            self.buffer.clear()
        if self._is_closing and not self.buffer:
            self.stream.close()


class StreamLoop:
    """Passes each reader's data to its callback, and then b"" at end of file."""

    def __init__(self) -> None:
        self.writers: list[Writer] = []
        self.readers: dict[IO[bytes], tuple[Callable[[bytes], None], Sequence[Writer]]] = {}

    def add_writer(self, stream: IO[bytes]) -> Writer:
        self.writers.append(Writer(stream))
        return self.writers[-1]

    def add_reader(
        self, stream: IO[bytes], callback: Callable[[bytes], None], sinks: Sequence[Writer] = ()
    ) -> None:
        """Applies back-pressure: `stream` is not read while the buffer of any sink is full."""
        os.set_blocking(stream.fileno(), False)
        self.readers[stream] = callback, sinks

    def poll_streams(self, timeout_ms: int | None = None) -> None:
        poller = select.poll()
        handlers: dict[int, Callable[[], object]] = {}
        for writer in self.writers:
            if writer.buffer:
                poller.register(writer.stream, select.POLLOUT)
                handlers[writer.stream.fileno()] = writer.flush
        for stream, (_, sinks) in self.readers.items():
            if all(len(sink.buffer) < _MAX_BUFFERED_BYTES for sink in sinks):
                poller.register(stream, select.POLLIN)
                handlers[stream.fileno()] = partial(self.read_stream, stream)
        for descriptor, _ in poller.poll(timeout_ms):
            handlers[descriptor]()

    def read_stream(self, stream: IO[bytes]) -> bool:
        """Returns whether there was data."""
        if stream not in self.readers:
            return False
        try:
            chunk = os.read(stream.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        callback, _ = self.readers[stream]
        if not chunk:
            del self.readers[stream]
            stream.close()
        callback(chunk)
        return bool(chunk)

    def drain_stream(self, stream: IO[bytes]) -> None:
        while self.read_stream(stream):
            pass


def open_pipe() -> tuple[IO[bytes], IO[bytes]]:
    read_fd, write_fd = os.pipe()
    return os.fdopen(read_fd, "rb", 0), os.fdopen(write_fd, "wb", 0)


class _Relay:
    def __init__(self, node: str) -> None:
        self._node, self._loop, self._decoder = node, StreamLoop(), FrameDecoder()
        self._output = self._loop.add_writer(sys.stdout.buffer)
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Writer]] = {}
        self._reported_buffer_count = 0

    def serve_frames(self) -> None:
        """Returns at end of file on stdin, which also follows a SIGKILL of the coordinator."""
        wakeup_reader, wakeup_writer = open_pipe()
        os.set_blocking(wakeup_writer.fileno(), False)
        signal.set_wakeup_fd(wakeup_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._loop.add_reader(wakeup_reader, lambda _: self._report_exits())
        # Always read, because a relay that does not read blocks the stdin of all nodes.
        self._loop.add_reader(sys.stdin.buffer, self._handle_input)
        self._send_frame(READY, 0, self._node.encode())
        try:
            while not sys.stdin.closed:
                self._loop.poll_streams()
        finally:
            signal.set_wakeup_fd(-1)
            self._stop_workers()

    def _handle_input(self, chunk: bytes) -> None:
        for frame_type, channel, payload in self._decoder.decode_frames(chunk):
            if frame_type == START:
                node, argv = json.loads(payload)
                if node == self._node:
                    self._start_worker(channel, argv)
            elif channel in self._workers:
                process, stdin = self._workers[channel]
                if frame_type == KILL:
                    _kill_process_group(process)
                elif payload:
                    stdin.write(payload)
                else:
                    stdin.close()
        buffer_count = self._decoder.buffer_count
        if buffer_count >= self._reported_buffer_count + _PROGRESS_INTERVAL_BUFFERS:
            self._reported_buffer_count = buffer_count
            self._send_frame(PROGRESS, 0, b"%d" % buffer_count)

    def _start_worker(self, channel: int, argv: list[str]) -> None:
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)
        except OSError as error:
            self._send_frame(STDERR, channel, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
            self._send_frame(EXIT, channel, b"%d" % _SPAWN_FAILURE_STATUS)
            return
        assert process.stdin
        self._workers[channel] = process, self._loop.add_writer(process.stdin)
        for frame_type, stream in ((STDOUT, process.stdout), (STDERR, process.stderr)):
            assert stream
            send_output = partial(self._send_frame, frame_type, channel)
            self._loop.add_reader(stream, send_output, [self._output])

    def _report_exits(self) -> None:
        for channel, (process, stdin) in list(self._workers.items()):
            if (status := process.poll()) is not None:
                del self._workers[channel]
                _kill_process_group(process)  # its children may still run
                stdin.close()
                for stream in filter(None, (process.stdout, process.stderr)):
                    self._loop.drain_stream(stream)
                self._send_frame(EXIT, channel, b"%d" % status)

    def _stop_workers(self) -> None:
        for _, stdin in self._workers.values():
            stdin.buffer.clear()
            stdin.close()
        with suppress(subprocess.TimeoutExpired):
            for process, _ in self._workers.values():
                process.wait(_EXIT_TIMEOUT_SECONDS)
        for process, _ in self._workers.values():
            _kill_process_group(process)

    def _send_frame(self, frame_type: bytes, channel: int, payload: bytes) -> None:
        self._output.write(encode_frame(frame_type, channel, payload))


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    _Relay(sys.argv[1]).serve_frames()
