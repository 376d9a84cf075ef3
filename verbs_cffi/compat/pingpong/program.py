"""One run of a pingpong, in the order that an rdma-core peer expects."""

import select
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from verbs_cffi.compat.pingpong import gids, summary, tcp
from verbs_cffi.compat.pingpong.address_record import (
    AddressRecord,
    format_address_line,
    get_record_layout,
)
from verbs_cffi.compat.pingpong.endpoint import PingpongEndpoint
from verbs_cffi.compat.pingpong.flags import PingpongOptions
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Gid
from verbs_cffi.shim import LoopError
from verbs_cffi.worker.errors import StepError

type Printer = Callable[[str], None]


class PingpongProgram:
    """`print_line` receives the rdma-core-compatible lines, and `print_warning` all others."""

    def __init__(
        self,
        options: PingpongOptions,
        cleanup: ExitStack,
        print_line: Printer,
        print_warning: Printer,
    ) -> None:
        self._options, self._cleanup = options, cleanup
        self._print_line, self._print_warning = print_line, print_warning
        self._layout = get_record_layout(options.variant)
        self._is_xsrq = options.variant == "xsrq"
        self._endpoint = PingpongEndpoint(options, cleanup, print_warning)
        self._case, self._port = self._endpoint.case, self._endpoint.port
        self._gid = gids.select_initial_gid(self._port, self._case)
        self._peers: list[tcp.Peer] = []

    def run(self, signal_fd: int) -> None:
        """`signal_fd` becomes readable when a signal handler has to run."""
        if self._endpoint.is_emulated:
            self._print_warning(
                f"{self._port.device} is emulated: results do not measure a real network"
            )
        if self._options.allows_unprotected:
            self._print_warning("-U has no effect: the buffers are ordinary memory")
        if self._options.host:
            self._connect_to_server(self._options.host)
        elif self._is_xsrq:
            self._serve_each_client()
        else:
            self._serve_client()
        wall_ns = self._exchange_messages(signal_fd)
        if self._is_xsrq:
            self._exchange_end_tokens()
        self._check_data()
        for line in ["success"] if self._is_xsrq else self._format_summary(wall_ns):
            self._print_line(line)

    def _connect_to_server(self, host: str) -> None:
        server = tcp.connect_to_server(
            host, self._options.tcp_port, self._case.timeout, self._cleanup
        )
        self._peers.append(server)
        self._gid = gids.select_initial_gid(self._port, self._case, server.local_address)
        local_records = self._build_records(self._gid)
        self._print_addresses("local", local_records)
        self._send_records(server, local_records)
        self._connect_qps(self._receive_records(server, len(local_records)), may_change_gid=False)
        self._endpoint.build_requests()
        if not self._is_xsrq:
            server.send_token("done")  # sent last, as it starts an rdma-core server's timer

    def _serve_client(self) -> None:
        listener = self._create_listener(client_count=1)
        self._print_addresses("local", self._build_records(self._gid))
        client = listener.accept()
        gid = self._connect_qps(
            self._receive_records(client, self._case.qps), self._case.gid == AUTO
        )
        if gid != self._gid:
            self._print_warning(f"responding from GID {gid}, to match the client's")
        self._endpoint.build_requests()
        self._send_records(client, self._build_records(gid))
        client.expect_token("done")

    def _serve_each_client(self) -> None:
        listener = self._create_listener(self._case.qps)
        for index in range(self._case.qps):
            client = listener.accept()
            self._peers.append(client)
            gid = self._connect_qps(self._receive_records(client, 1), self._case.gid == AUTO)
            local_records = [self._endpoint.build_record(index, gid)]
            self._print_addresses("local", local_records)
            self._send_records(client, local_records)
        self._endpoint.build_requests()

    def _create_listener(self, client_count: int) -> tcp.Listener:
        return tcp.Listener(self._options.tcp_port, client_count, self._case.timeout, self._cleanup)

    def _build_records(self, gid: Gid | None) -> list[AddressRecord]:
        return [self._endpoint.build_record(index, gid) for index in range(self._case.qps)]

    def _print_addresses(self, side: str, records: Sequence[AddressRecord]) -> None:
        self._print_line(
            "\n".join(
                format_address_line(self._options.variant, side, record) for record in records
            )
        )

    def _send_records(self, peer: tcp.Peer, records: Sequence[AddressRecord]) -> None:
        peer.send_bytes(self._layout.encode_records(records), "the address record")

    def _receive_records(self, peer: tcp.Peer, count: int) -> list[AddressRecord]:
        hint = "see its output"
        if self._port.needs_gid and self._gid and not self._options.is_server:
            hint += (
                f"; an rdma-core server needs -g with a GID of the family of {self._gid.address}"
            )
        records = self._layout.decode_records(
            peer.receive_bytes(self._layout.length, "its address record", hint)
        )
        if len(records) != count:
            raise StepError(
                f"{peer.name} has {len(records)} QPs and this endpoint {count};"
                " give both the same -q"
            )
        self._print_addresses("remote", records)
        return records

    def _connect_qps(self, records: Sequence[AddressRecord], may_change_gid: bool) -> Gid | None:
        """Returns the local GID that it used."""
        gid = gids.select_gid_for_peer(self._port, self._gid, records[0].gid, may_change_gid)
        for record in records:
            self._endpoint.connect_next_qp(record, gid)
        return gid

    def _exchange_messages(self, signal_fd: int) -> int:
        """Returns the elapsed nanoseconds. Only xsrq keeps its TCP connections open meanwhile."""
        hangup_poller = self._cleanup.enter_context(select.epoll())
        names = {peer.connection.fileno(): peer.name for peer in self._peers if self._is_xsrq}
        for descriptor in names:
            hangup_poller.register(descriptor, select.EPOLLRDHUP)

        def check_abort() -> None:
            for descriptor, _ in hangup_poller.poll(0):
                raise StepError(f"{names[descriptor]} disconnected during the run; see its output")

        start_ns = time.perf_counter_ns()
        try:
            self._endpoint.run([signal_fd, hangup_poller.fileno()], check_abort)
        except LoopError as error:
            raise StepError(f"{error}; both endpoints need the same size, count and MTU") from None
        return time.perf_counter_ns() - start_ns

    def _exchange_end_tokens(self) -> None:
        """No xsrq client may exit early, since its QPs may still carry another's messages."""
        steps = [tcp.Peer.expect_token, tcp.Peer.send_token]
        for step in steps if self._options.is_server else reversed(steps):
            for peer in self._peers:
                step(peer, "END")

    def _check_data(self) -> None:
        if pages := self._endpoint.buffer.find_invalid_pages(self._options.checks_page_marks):
            self._print_line("\n".join(f"invalid data in page {page}" for page in pages))
            requires_marks = self._options.checks_page_marks and self._options.is_server
            hint = "; with -c here, an rdma-core client needs -c too" if requires_marks else ""
            raise StepError(f"wrong data was received, so no results are reported{hint}")

    def _format_summary(self, wall_ns: int) -> list[str]:
        endpoint, case = self._endpoint.loop_endpoint, self._case
        elapsed_ns = summary.compute_elapsed_ns(
            endpoint.get_sample(), self._options.is_initiator, wall_ns
        )
        gaps = endpoint.get_gap_histogram()
        lines = summary.format_rate_lines(case.size, case.iters, elapsed_ns)
        return lines + (summary.format_gap_lines(gaps) if gaps else [])
