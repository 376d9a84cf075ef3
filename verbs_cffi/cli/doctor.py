"""`verbs-runner doctor [FILE]`: lists each host's devices, and checks that a file can run."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

lazy from tabulate import tabulate

from verbs_cffi import emulator
from verbs_cffi.api.plan import plan_run
from verbs_cffi.cli import console, job_options
from verbs_cffi.coordinator import diagnostics
from verbs_cffi.coordinator.case_id import describe_case
from verbs_cffi.coordinator.diagnostics import Finding, HostInventory
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.coordinator.planning.placement import get_all_hosts
from verbs_cffi.coordinator.workers.pool import WorkerPool
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job
from verbs_cffi.model.memory_types import MEMORY_TYPES
from verbs_cffi.model.pcie import PcieReport
from verbs_cffi.model.port import Port
from verbs_cffi.model.transports import TRANSPORTS
from verbs_cffi.model.units import format_rate
from verbs_cffi.report.formatting import EMULATED_NOTICE, escape_unprintable
from verbs_cffi.scenario import ScenarioError
from verbs_cffi.verbs.errors import format_byte_count

_RECOMMENDED_MEMLOCK_BYTES: Final = 64 << 20
_KNOWN_CAPABILITIES: Final = (
    *filter(None, (traits.required_capability for traits in TRANSPORTS.values())),
    "atomics",
    *(name for traits in MEMORY_TYPES.values() for name in traits.required_capabilities),
)
_SEVERITIES: Final = ("warning", "skipped", "problem")
"""In printing order: the most severe findings end the output."""
_DISTANCE_LEGEND: Final = (
    "PIX: through one PCIe switch; PXB: several; PHB: through the CPU; SYS: across NUMA nodes"
)


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_intermixed_args(argv)
    if not options.files:
        if options.set or options.only:
            parser.error("--set and --only need a FILE")
        return _diagnose_local_host(options.device)
    try:
        jobs = job_options.load_selected_jobs(options)
        emulated = plan_run(jobs).emulated
    except (ScenarioError, SetupError) as error:
        console.print_error(str(error))
        return 2
    with WorkerPool(emulated, on_stderr=console.forward_stderr) as pool:
        for inventory in diagnostics.discover_hosts(pool, get_all_hosts(jobs), jobs[0].case):
            _print_lines([*_format_host(inventory), ""])
        return _diagnose_jobs(pool, jobs)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verbs-runner doctor",
        description="Lists this machine's RDMA devices, ports, GIDs and limits. With a scenario"
        " file it does so for each of its hosts, and sets every case up without running it.",
        epilog="exit status: 0 no problem; 1 a problem, or nothing could run; 2 bad input",
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="a scenario file, in YAML")
    job_options.add_job_options(parser)
    return parser


def _diagnose_local_host(device: str | None) -> int:
    case = Case(device=device or "auto")
    with WorkerPool(emulated=device == emulator.DEVICE, on_stderr=console.forward_stderr) as pool:
        (inventory,) = diagnostics.discover_hosts(pool, [Host(name="this machine")], case)
    lines = list(_format_host(inventory))
    limit = inventory.metadata.get("memlock_bytes")
    if isinstance(limit, int) and limit < _RECOMMENDED_MEMLOCK_BYTES:
        lines.append(
            f"warning: only {format_byte_count(limit)} of memory may be locked, too little for"
            " large cases; raise that with `ulimit -l unlimited`, or memlock in"
            " /etc/security/limits.conf"
        )
    if not inventory.discovery.ports:
        lines.append("problem: no port is ready, for the reasons above")
    is_printed = _print_lines([*lines, *[f"{EMULATED_NOTICE}."] * pool.emulated])
    return 0 if is_printed and inventory.discovery.ports else 1


def _diagnose_jobs(pool: WorkerPool, jobs: Sequence[Job]) -> int:
    jobs_by_finding: dict[Finding, list[Job]] = defaultdict(list)
    ready_count = 0
    for job in jobs:
        can_run, findings = diagnostics.diagnose_job(pool, job)
        ready_count += can_run and not any(finding.severity == "problem" for finding in findings)
        for finding in findings:
            jobs_by_finding[finding].append(job)
    lines = []
    for finding in sorted(jobs_by_finding, key=lambda finding: _SEVERITIES.index(finding.severity)):
        first, *others = jobs_by_finding[finding]
        suffix = f" (and {len(others)} more)" if others else ""
        lines += [f"{finding.severity}: {finding.message}", f"  in {describe_case(first)}{suffix}"]
    lines.append(
        f"Cases ready to run{' on the emulator' * pool.emulated}: {ready_count} of {len(jobs)}."
    )
    is_healthy = ready_count and not any(
        finding.severity == "problem" for finding in jobs_by_finding
    )
    return 0 if _print_lines(lines) and is_healthy else 1


def _format_host(inventory: HostInventory) -> Iterator[str]:
    yield f"{inventory.name}:"
    if metadata := inventory.metadata:
        limit = metadata["memlock_bytes"]
        yield "  " + _join_nonempty(
            metadata["hostname"],
            f"Linux {metadata['kernel']}",
            f"{metadata['cores']} cores",
            metadata["governor"] and f"governor {metadata['governor']}",
            f"locked memory {format_byte_count(limit) if isinstance(limit, int) else 'unlimited'}",
        )
    for port in inventory.discovery.ports:
        yield from _format_port(port)
    yield from (f"  {text}" for text in inventory.discovery.unavailable_reasons)
    if inventory.discovery.pcie:
        yield from _format_pcie(inventory.name, inventory.discovery.pcie)


def _format_pcie(host_name: str, report: PcieReport) -> Iterator[str]:
    if report.gpus:
        columns = {"GPU": report.gpus} | {nic.device: nic.distances for nic in report.nics}
        table = tabulate(columns, headers="keys", tablefmt="plain", disable_numparse=True)
        yield from (f"  {line}" for line in [*table.splitlines(), _DISTANCE_LEGEND])
    yield from (f"  {note}" for note in report.notes)
    yield from (f"warning: {host_name}: {warning}" for warning in report.warnings)


def _format_port(port: Port) -> Iterator[str]:
    metadata = port.metadata
    yield f"  {port.device} port {port.number}: " + _join_nonempty(
        "active",
        port.link_layer,
        port.line_rate and format_rate(port.line_rate, 4),
        f"MTU {port.mtu}",
        metadata["driver"] and f"driver {metadata['driver']}",
        metadata["firmware"] and f"firmware {metadata['firmware']}",
        metadata["numa_node"] is not None and f"NUMA node {metadata['numa_node']}",
        metadata["pcie_link"] and f"PCIe {metadata['pcie_link']}",
    )
    yield from (f"    GID {gid}" for gid in sorted(port.gids, key=lambda gid: gid.index))
    if not port.gids:
        yield "    no GID; bring its interface up and give it an address"
    features = dict.fromkeys(_KNOWN_CAPABILITIES, False) | dict.fromkeys(port.capabilities, True)
    features |= {
        "SRQ": bool(port.max_srq_depth),
        "reads": bool(port.max_rd_atomic),
        "timestamps": bool(port.clock_khz),
    }
    for label, is_supported in ("has", True), ("lacks", False):
        if names := [name for name, value in features.items() if value == is_supported]:
            yield f"    {label} {_join_nonempty(*names)}"
    yield (
        f"    at most: size {format_byte_count(port.max_message)}, qps {port.max_qps},"
        f" depth {port.max_depth}, rd_atomic {port.max_rd_atomic}"
    )


def _join_nonempty(*parts: object) -> str:
    return ", ".join(map(str, filter(None, parts)))


def _print_lines(lines: Iterable[str]) -> bool:
    return console.print_output("\n".join(map(escape_unprintable, lines)))
