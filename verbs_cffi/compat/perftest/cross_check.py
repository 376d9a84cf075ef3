"""`--cross-check`: measures each case again with the installed perftest."""

import math
import shlex
from statistics import median
from typing import Final

from msgspec.structs import replace

from verbs_cffi.compat.perftest.flags import NoEquivalentError, build_perftest_argv
from verbs_cffi.compat.perftest.output import (
    find_differences,
    find_reorder_flag,
    parse_usec_per_iter,
)
from verbs_cffi.compat.perftest.process_pair import Command, ProcessPair
from verbs_cffi.coordinator.errors import CaseError
from verbs_cffi.coordinator.execution.case_execution import CaseExecution, ExecutionError
from verbs_cffi.coordinator.execution.connection import Connection, EndpointState
from verbs_cffi.coordinator.planning import topology
from verbs_cffi.coordinator.planning.addressing import HostPort, select_addresses
from verbs_cffi.coordinator.planning.placement import get_job_hosts
from verbs_cffi.coordinator.planning.validation import apply_defaults, replace_auto
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.job import Job
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.result import Metadata, PerftestResult, Result

RUN_COUNT: Final = 3
RUN_SECONDS: Final = 0.1
"""Target duration for `iters: auto`. perftest has no warm-up, so this amortizes its start."""
_MIN_ITERS, _MAX_ITERS = 5, 1_000_000
_MAX_RECEIVES: Final = 16_000
"""perftest has no credits on UC and UD, and relies on a receive posted for every message."""
_START_SECONDS: Final = 3.0
_MAX_SLOWDOWN: Final = 5
"""How many times slower than the runner perftest may be before it counts as hung."""


class CrossCheck:
    """Stores perftest's results by case id, so a retested case gets an updated ratio."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._perftest_results: dict[str, PerftestResult] = {}

    def measure_job(self, job: Job, result: Result) -> None:
        if result.status != "ok":
            return
        try:
            self._perftest_results[result.id] = self._run_perftest(job, result)
        except (NoEquivalentError, CaseError) as error:
            self._perftest_results[result.id] = PerftestResult(reason=str(error))

    def annotate_result(self, result: Result) -> Result:
        if not (perftest_result := self._perftest_results.get(result.id)):
            return result
        if perftest_result.usec_per_iter and result.usec_per_iter:
            perftest_result = replace(
                perftest_result, ratio=perftest_result.usec_per_iter / result.usec_per_iter
            )
        return replace(result, perftest=perftest_result)

    def _run_perftest(self, job: Job, result: Result) -> PerftestResult:
        requested = apply_defaults(job.case, self._pool.emulated, get_job_hosts(job))
        # Raises NoEquivalentError for an unsupported case, before any port is opened.
        build_perftest_argv(replace(requested, gid=AUTO, iters=AUTO, post_list=1))
        connection = self._resolve_connection(job, requested)
        server, client = (
            _apply_gpu_metadata(_build_effective_case(endpoint.case, requested, result), info.facts)
            for endpoint, info in zip(connection.endpoints, result.ends, strict=True)
        )
        server_argv = _build_argv(server, connection.server)
        client_argv = [*_build_argv(client, connection.client), _get_server_address(connection)]
        pair = ProcessPair(
            self._pool,
            Command(connection.server.worker, server_argv),
            Command(connection.client.worker, client_argv),
            requested.timeout,
        )
        run_timeout = (
            requested.timeout + _START_SECONDS + _MAX_SLOWDOWN * _estimate_seconds(client, result)
        )
        # As in the runner, a stream that can lose messages is timed where they arrive.
        is_timed_at_server = client.is_stream and client.uses_receives and not client.is_reliable
        runs = [pair.run(run_timeout)]
        # The runner's QPs place data in order. Only the output shows whether perftest has the flag.
        if reorder_flag := find_reorder_flag("".join(runs[0])):
            server_argv.insert(1, reorder_flag)
            client_argv.insert(1, reorder_flag)
            runs = [pair.run(run_timeout)]
        runs += (pair.run(run_timeout) for _ in range(_count_runs(requested) - 1))
        outputs = [
            server_output if is_timed_at_server else client_output
            for server_output, client_output in runs
        ]
        usec = median(parse_usec_per_iter(client, output) for output in outputs)
        return PerftestResult(
            command=shlex.join(client_argv),
            mbit_s=8 * client.size * (1 + client.is_echoed) / usec,
            usec_per_iter=usec,
            differences=tuple(find_differences(client, outputs[0])),
        )

    def _resolve_connection(self, job: Job, case: Case) -> Connection:
        (pair,) = next(topology.iter_rounds(job))
        connection = Connection(pair, case, *self._pool.launch_workers(pair))
        try:
            CaseExecution(self._pool, [connection]).open()
        except ExecutionError as error:
            raise error.failures[connection].error from None
        return connection


def _build_effective_case(resolved: Case, requested: Case, result: Result) -> Case:
    """Returns one endpoint's case as it was run. perftest inherits the worker's CPU affinity."""
    is_lossy = resolved.is_stream and resolved.uses_receives and not resolved.is_reliable
    is_auto_iters = requested.iters == AUTO
    uses_gid_index = isinstance(resolved.gid, int) and resolved.connect == "direct"
    return replace(
        resolved,
        iters=_compute_iters(resolved, result, is_lossy) if is_auto_iters else requested.iters,
        rx_depth=AUTO if is_lossy and requested.rx_depth == AUTO else resolved.rx_depth,
        gid=resolved.gid if uses_gid_index else AUTO,
        cpu="auto",
        **{key: result.case[key] for key in ("inline", "mtu", "sl", "traffic_class")},
    )


def _apply_gpu_metadata(case: Case, metadata: Metadata) -> Case:
    """Selects the GPU and the registration that the runner used at this endpoint."""
    if not case.memory_traits.is_on_gpu:
        return case
    gpu, registration = metadata["gpu_index"], metadata["gpu_registration"]
    return replace(case, gpu=gpu, gpu_registration=registration, inline=0)


def _count_runs(case: Case) -> int:
    """perftest's shortest duration is 1 s, for which `repeat: auto` is one repeat."""
    return min(RUN_COUNT, replace_auto(case.repeat, 1 if case.duration else RUN_COUNT))


def _compute_iters(case: Case, result: Result, is_lossy: bool) -> int:
    target_iters = RUN_SECONDS / _estimate_seconds(replace(case, iters=1, duration=None), result)
    count = min(max(target_iters, _MIN_ITERS), _MAX_RECEIVES if is_lossy else _MAX_ITERS)
    return math.ceil(count / case.post_list) * case.post_list


def _estimate_seconds(case: Case, result: Result) -> float:
    seconds_per_iter = (result.usec_per_iter or 1) / 1e6
    message_count = case.iters * case.qps * (1 + case.bidirectional)
    return case.duration_seconds or seconds_per_iter * message_count


def _build_argv(case: Case, endpoint: EndpointState) -> list[str]:
    """-F accepts a CPU whose frequency varies; -N skips the slow peak-bandwidth calculation."""
    return [*build_perftest_argv(case, endpoint.pkey_index), "-F", *["-N"] * case.is_stream]


def _get_server_address(connection: Connection) -> str:
    """perftest's endpoints connect over IPv4, which the runner's do not require."""
    server, client = connection.server, connection.client
    if server.address and ":" in server.address:
        raise NoEquivalentError("perftest is cross-checked through rdma_cm only over IPv4")
    if server.address:
        return server.address
    if server.worker.network_id == client.worker.network_id:
        return "127.0.0.1"
    try:
        address = select_addresses(_get_host_port(server), _get_host_port(client))[0].address
    except CaseError:
        return _get_hostname(server, client)
    return _get_hostname(server, client) if ":" in address else address


def _get_host_port(endpoint: EndpointState) -> HostPort:
    assert endpoint.port
    return HostPort(endpoint.host.name, endpoint.port, endpoint.case)


def _get_hostname(server: EndpointState, client: EndpointState) -> str:
    name = str(server.worker.hostname)
    if name == client.worker.hostname:
        raise NoEquivalentError(f"perftest needs an IPv4 address, as both hosts are named {name}")
    if name.startswith("-"):
        raise NoEquivalentError(f"perftest would parse the host name {name} as a flag")
    return name
