"""Determines the host and port of each endpoint, and whether the run is emulated."""

import zlib
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from verbs_cffi import emulator
from verbs_cffi.coordinator.errors import SetupError
from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job
from verbs_cffi.model.protocol import PortSelector


def apply_host_overrides(case: Case, host: Host) -> Case:
    overrides = host.overrides
    if host.emulator:
        link_overrides = {
            name.partition(".")[2]: overrides.pop(name) for name in list(overrides) if "." in name
        }
        overrides["emulator"] = replace(case.emulator or host.emulator, **link_overrides)
    return replace(case, **overrides) if overrides else case


def get_port_selector(case: Case, host: Host) -> PortSelector:
    """Takes a case with the host's overrides. The loss seed differs by host, but not by run."""
    loss_seed = zlib.crc32(host.name.encode(errors="replace"))
    return PortSelector(
        device=case.device, ib_port=case.ib_port, emulator=case.emulator, loss_seed=loss_seed
    )


def get_job_hosts(job: Job) -> tuple[Host, ...]:
    """Returns the hosts that the job uses."""
    if job.case.loopback or not job.case.uses_device:
        return job.hosts[1:2]
    return job.hosts[:2] if job.case.topology == "pair" else job.hosts


def get_all_hosts(jobs: Sequence[Job]) -> list[Host]:
    distinct_jobs = {
        (id(job.hosts), job.case.topology, job.case.loopback, job.case.op): job for job in jobs
    }
    hosts = {id(host): host for job in distinct_jobs.values() for host in get_job_hosts(job)}
    return list(hosts.values())


def is_emulated(jobs: Sequence[Job], is_gated: bool, list_devices: Callable[[], list[str]]) -> bool:
    """A record is entirely emulated or entirely real. `list_devices` lists the local devices.

    `is_gated` means that a baseline or history decides the exit status. The run falls back to the
    emulator only if its results cannot be mistaken for those of a NIC.
    """
    emulated_scenarios, device_requests, unspecified_jobs = [], [], []
    for job in _deduplicate_placements(jobs):
        cases = _get_host_cases(job)
        devices = {case.device for case in cases} - {"auto", emulator.DEVICE}
        device_requests += [f"{job.scenario} names the device {name}" for name in sorted(devices)]
        if any(case.emulator or case.device == emulator.DEVICE for case in cases):
            emulated_scenarios.append(job.scenario)
        elif not devices:
            unspecified_jobs.append(job)
    if emulated_scenarios and device_requests:
        raise _build_mixed_run_error(emulated_scenarios[0], device_requests[0])
    if device_requests or not unspecified_jobs:
        return not device_requests
    is_local = all(host.is_local for job in unspecified_jobs for host in get_job_hosts(job))
    is_gated = is_gated or any(job.limits for job in jobs)
    local_devices = list_devices() if is_local else None
    uses_fallback = local_devices == [emulator.DEVICE] or (local_devices == [] and not is_gated)
    if emulated_scenarios and not uses_fallback:
        conflict = f"{unspecified_jobs[0].scenario} is for a NIC"
        raise _build_mixed_run_error(emulated_scenarios[0], conflict)
    return uses_fallback


def check_profiles(jobs: Sequence[Job]) -> None:
    cases = (case for job in _deduplicate_placements(jobs) for case in _get_host_cases(job))
    for profile in (case.emulator.profile for case in cases if case.emulator):
        if profile is not None and profile not in emulator.PROFILES:
            choices = ", ".join(emulator.PROFILES)
            raise SetupError(f"the emulator has no profile {profile!r}; choose from {choices}")


def _get_host_cases(job: Job) -> list[Case]:
    return [apply_host_overrides(job.case, host) for host in get_job_hosts(job)]


def _deduplicate_placements(jobs: Sequence[Job]) -> list[Job]:
    def build_key(job: Job) -> Hashable:
        case = job.case
        placement = case.device, case.emulator, case.topology, case.loopback, case.uses_device
        return id(job.hosts), placement

    return list({build_key(job): job for job in jobs}.values())


def _build_mixed_run_error(emulated_scenario: str, conflict: str) -> SetupError:
    return SetupError(
        f"{emulated_scenario} requests the emulator, but {conflict}; a run cannot mix emulated and"
        " real devices. Add --device emu0, or remove the link with --set emulator=none"
    )
