"""Carries the stdio of several workers over one command, which runs `relay.py` on each node.

Each worker has its own pipes, which a thread connects to the command. The command broadcasts its
stdin, and prefixes each line of its stdout with a label for the node and a colon.
"""

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from verbs_cffi.coordinator.workers import relay
from verbs_cffi.coordinator.workers.launchers import GroupCommand
from verbs_cffi.coordinator.workers.spawn import EXIT_TIMEOUT_SECONDS, Process, spawn_process

_START_TIMEOUT_SECONDS: Final = 30.0
_START_POLL_MS: Final = 100
_MAX_LAG_BUFFERS: Final = 128
"""srun has 1024 stdin buffers, and frees one only when it has been sent to every node."""
_LOST_STATUS: Final = 1
_STDERR_TAIL_BYTES: Final = 1024
# Runs the relay with the first interpreter that works on the node.
_RELAY_SCRIPT: Final = """node=$1 source=$2 failure=$3; shift 3
for python; do
    "$python" -ISc "" </dev/null >/dev/null 2>&1 && exec "$python" -ISc "$source" "$node"
done
printf %s "$failure"
"""


class GroupMember(Process):
    """One worker of a group, with the interface of a child process."""

    def __init__(self, group: Multiplexer, channel: int, loop: relay.StreamLoop) -> None:
        self._group, self._channel = group, channel
        self.input, self.stdin = relay.open_pipe()
        self.stdout, stdout_writer = relay.open_pipe()
        self.stderr, stderr_writer = relay.open_pipe()
        self.outputs = {
            relay.STDOUT: loop.add_writer(stdout_writer),
            relay.STDERR: loop.add_writer(stderr_writer),
        }
        self._status: int | None = None
        self._exited = threading.Event()

    @property
    def has_group_start_failed(self) -> bool:
        return self._exited.is_set() and not self._group.has_started

    @property
    def is_group_degraded(self) -> bool:
        return self._group.has_unresponsive_node

    def wait_for_exit(self, timeout: float = EXIT_TIMEOUT_SECONDS) -> int | None:
        self._exited.wait(timeout)
        return self._status

    def kill(self) -> None:
        self._group.kill_member(self._channel)

    def record_exit(self, status: int, stderr: bytes = b"") -> None:
        if not self._exited.is_set():
            self.outputs[relay.STDERR].write(stderr)
            self._status = status
            self._exited.set()
            for writer in self.outputs.values():
                writer.close()


class Multiplexer:
    """Owns the group's command until `kill` has been called on all `members`."""

    def __init__(self, group: GroupCommand) -> None:
        """Raises OSError if the command cannot be run."""
        self._group, self._loop = group, relay.StreamLoop()
        self._process = process = spawn_process(group.command)
        self.members = [GroupMember(self, index, self._loop) for index in range(len(group.workers))]
        self.has_started = self._has_lagging_node = False
        self._open_channels = set(range(len(self.members)))
        self._missing_nodes = {worker.node for worker in group.workers.values()}
        self._start_deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        self._decoders: defaultdict[bytes, relay.FrameDecoder] = defaultdict(relay.FrameDecoder)
        self._buffer_counts: dict[bytes, int] = {}
        self._partial_line = self._stderr_tail = b""
        self._input = self._loop.add_writer(process.stdin)
        self._kill_reader, self._kill_writer = relay.open_pipe()
        sinks = [writer for member in self.members for writer in member.outputs.values()]
        self._loop.add_reader(self._kill_reader, self._send_kills)
        self._loop.add_reader(process.stdout, self._handle_stdout, sinks)
        self._loop.add_reader(process.stderr, self._handle_stderr)
        self._thread = threading.Thread(target=self._forward_streams, daemon=True)
        self._thread.start()

    @property
    def has_unresponsive_node(self) -> bool:
        """Whether a relay lags in reading stdin, or has not reported a killed worker's exit."""
        killed = (m for index, m in enumerate(self.members) if index not in self._open_channels)
        is_exit_missing = self.has_started and any(m.wait_for_exit(0) is None for m in killed)
        return self._has_lagging_node or is_exit_missing

    def kill_member(self, channel: int) -> None:
        """Runs in the pool's thread, so it passes `channel` to the forwarding thread by pipe."""
        self._open_channels.remove(channel)
        with suppress(BrokenPipeError):
            self._kill_writer.write(bytes([channel]))
        if self.has_started:
            self.members[channel].wait_for_exit()
        if not self._open_channels:
            self._kill_writer.close()
            self._thread.join()

    def _forward_streams(self) -> None:
        try:
            while not (self._kill_reader.closed or self._process.stdout.closed):
                if not self.has_started and time.monotonic() > self._start_deadline:
                    break
                self._loop.poll_streams(None if self.has_started else _START_POLL_MS)
        finally:
            self._stop_command()

    def _stop_command(self) -> None:
        self._input.buffer.clear()
        self._input.close()
        status = self._process.wait_for_exit()
        self._loop.drain_stream(self._process.stderr)
        self._process.kill()
        for member in self.members:
            member.record_exit(status or _LOST_STATUS, self._stderr_tail)
            member.input.close()
        for stream in self._loop.readers:
            stream.close()
        self._loop.readers.clear()
        while any(writer.buffer for writer in self._loop.writers):
            self._loop.poll_streams()

    def _start_workers(self) -> None:
        """Called when all nodes are ready, because srun cancels a step that starts only in part."""
        self.has_started = True
        for channel, worker in enumerate(self._group.workers.values()):
            if channel in self._open_channels:
                self._send_frame(relay.START, channel, json.dumps(worker).encode())
                send_input = partial(self._send_frame, relay.STDIN, channel)
                self._loop.add_reader(self.members[channel].input, send_input, [self._input])

    def _send_kills(self, channels: bytes) -> None:
        for channel in channels:
            self._send_frame(relay.KILL, channel, b"")

    def _send_frame(self, frame_type: bytes, channel: int, payload: bytes) -> None:
        self._input.write(relay.encode_frame(frame_type, channel, payload))

    def _handle_stderr(self, chunk: bytes) -> None:
        self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]

    def _handle_stdout(self, chunk: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            label, _, text = line.partition(b": ")
            for frame in self._decoders[label].decode_frames(text):
                self._handle_frame(label, *frame)

    def _handle_frame(self, label: bytes, frame_type: bytes, channel: int, payload: bytes) -> None:
        match frame_type:
            case relay.STDOUT | relay.STDERR:
                self.members[channel].outputs[frame_type].write(payload)
            case relay.EXIT:
                self.members[channel].record_exit(int(payload))
            case relay.PROGRESS:
                self._buffer_counts[label] = int(payload)
                counts = self._buffer_counts.values()
                self._has_lagging_node = max(counts) - min(counts) > _MAX_LAG_BUFFERS
            case relay.READY if payload.decode() in self._missing_nodes:
                self._buffer_counts[label] = 0
                self._missing_nodes.remove(payload.decode())
                if not self._missing_nodes:
                    self._start_workers()
            case relay.READY | relay.UNAVAILABLE:  # READY from a node that a host names by an alias
                self._start_deadline = 0


def build_relay_argv(node_variable: str, interpreters: list[str]) -> list[str]:
    """`node_variable` is the environment variable that holds a node's name on that node."""
    script = f'set -- "${node_variable}" "$@"; {_RELAY_SCRIPT}'
    source = Path(relay.__file__).read_text()
    failure = relay.encode_frame(relay.UNAVAILABLE).decode()
    return ["sh", "-c", script, "sh", source, failure, *interpreters]
