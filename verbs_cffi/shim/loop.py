"""Runs the endpoints of one thread, without the GIL."""

import os
from collections.abc import Sequence
from typing import Any

from verbs_cffi._native import ffi, lib
from verbs_cffi.shim.endpoint import Endpoint
from verbs_cffi.shim.errors import LoopError, describe_error
from verbs_cffi.verbs import CompletionChannel


class Loop:
    """Blocks on the completion events of `channels` (at most two); without any, busy-polls."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        channels: Sequence[CompletionChannel] = (),
        watched_fds: Sequence[int] = (),
    ) -> None:
        self._endpoints = endpoints
        self._handles = ffi.new("struct endpoint *[]", [endpoint.handle for endpoint in endpoints])
        self._send_groups = _link_send_groups(endpoints)
        self._run = run = ffi.new("struct run *")
        run.endpoints, run.endpoint_count = self._handles, len(endpoints)
        run.channels = [channel.handle for channel in channels]
        run.watched_fds = [*watched_fds, *[-1] * (len(run.watched_fds) - len(watched_fds))]

    def run(self, heartbeat_fd: int = -1, heartbeat_seconds: float = 1.0) -> bool:
        """Returns True when all endpoints have finished, False when a watched fd is readable.

        After False, another call resumes the run. Writes a newline to `heartbeat_fd` every
        `heartbeat_seconds`. Raises LoopError if an endpoint fails.
        """
        self._run.heartbeat_fd = heartbeat_fd
        self._run.heartbeat_ns = round(heartbeat_seconds * 1e9)
        status = lib.run_endpoints(self._run)
        if status == lib.RUN_ERROR:
            failed = next(endpoint for endpoint in self._endpoints if endpoint.result.error)
            raise LoopError(describe_error(failed), failed)
        return bool(status == lib.RUN_DONE)


def _link_send_groups(endpoints: Sequence[Endpoint]) -> list[Any]:
    """Links the endpoints that have the same send CQ. The caller must keep the returned arrays."""
    handles_by_cq: dict[object, list[Any]] = {}
    for endpoint in endpoints:
        handles_by_cq.setdefault(endpoint.spec.send_cq or endpoint, []).append(endpoint.handle)
    groups = [
        ffi.new("struct endpoint *[]", handles)
        for handles in handles_by_cq.values()
        if len(handles) > 1
    ]
    for group in groups:
        if len(group) > lib.MAX_SEND_GROUP_MEMBERS:
            raise MemoryError(f"at most {lib.MAX_SEND_GROUP_MEMBERS} flows can share a send QP")
        lib.endpoint_share_send_queues(group, len(group))
    return groups


def write_output(fd: int, data: bytes) -> None:
    """Writes all of `data`, never interleaved with the reports of a loop on another thread."""
    if error_number := lib.write_output(fd, data, len(data)):
        raise OSError(error_number, os.strerror(error_number))


def get_current_cpu() -> int:
    return int(lib.get_current_cpu())
