"""An open device, and the resources that its cases reuse."""

import os
from functools import cached_property
from typing import Final

from verbs_cffi.model.host import parse_cpu_list
from verbs_cffi.model.protocol import PortSelector
from verbs_cffi.sysfs import read_sysfs
from verbs_cffi.verbs import Access, CompletionChannel, ProtectionDomain, XrcDomain
from verbs_cffi.worker.host import discovery
from verbs_cffi.worker.host.port_counters import PortCounters
from verbs_cffi.worker.memory.allocation import AllocationSpec
from verbs_cffi.worker.memory.arena import Arena
from verbs_cffi.worker.transport.thread_domains import ThreadDomains
lazy from verbs_cffi.emulator import build_link_environment

_INHERITED_EMULATOR_VARIABLES: Final = {
    name: value for name, value in os.environ.items() if name.startswith("EMU0_")
}


class DeviceContext:
    def __init__(self, selector: PortSelector) -> None:
        configure_emulator(selector)
        self.device, port_attributes = discovery.open_active_port(selector.device, selector.ib_port)
        try:
            self.port = discovery.describe_port(self.device, port_attributes)
            self.pd = ProtectionDomain(self.device)
        except BaseException:
            self.device.close()
            raise
        self.thread_domains = ThreadDomains(self.pd)
        self.lid = port_attributes.lid
        sysfs_path = self.device.sysfs_path
        self.counters = PortCounters(f"{sysfs_path}/ports/{port_attributes.number}")
        has_numa_node = discovery.read_numa_node(self.device) is not None
        cpu_list = read_sysfs(f"{sysfs_path}/device/local_cpulist") if has_numa_node else ""
        self.nic_local_cpus = frozenset(parse_cpu_list(cpu_list) if cpu_list else ())
        self._arenas: dict[str, Arena] = {}
        self._arena_cpus: tuple[int, ...] = ()
        self.has_cached_arenas = False
        """Whether arenas of an earlier case existed when the current case began."""
        self._completion_channels: dict[int, CompletionChannel] = {}

    @cached_property
    def xrc_domain(self) -> XrcDomain:
        """One for all connections, so the senders of an incast share it."""
        return XrcDomain(self.device)

    def get_completion_channel(self, thread_index: int) -> CompletionChannel:
        if thread_index not in self._completion_channels:
            self._completion_channels[thread_index] = CompletionChannel(self.device)
        return self._completion_channels[thread_index]

    def begin_case(self, cpus: tuple[int, ...]) -> None:
        """Discards earlier events and counter increments, and arenas allocated on other CPUs."""
        if cpus != self._arena_cpus:
            self.release_arenas()
        self._arena_cpus = cpus
        self.has_cached_arenas = bool(self._arenas)
        self.device.async_events()
        self.counters.take_snapshot()

    def get_arena(self, name: str, spec: AllocationSpec, access: Access) -> Arena:
        """Returns the cached arena of this name if it is reusable, and otherwise replaces it."""
        for op in self.port.restrictions.missing_operations:  # registration would refuse the flag
            access &= ~(Access.REMOTE_READ if op == "read" else Access.REMOTE_WRITE)
        if name in self._arenas and not self._arenas[name].can_reuse(spec, access):
            self._arenas.pop(name).close()
        if name not in self._arenas:
            self._arenas[name] = Arena(self.pd, spec, access)
        self._arenas[name].reset_offset()
        return self._arenas[name]

    def release_arenas(self) -> None:
        while self._arenas:
            self._arenas.popitem()[1].close()

    def read_async_errors(self) -> list[str]:
        """Consumes the pending async events, and formats the errors that affect this port."""
        return [
            f"{self.device.name} reports {event}"
            for event in self.device.async_events()
            if event.port in (None, self.port.number) and event.type.is_error
        ]

    def close(self) -> None:
        try:
            self.device.close()
        finally:
            self.release_arenas()  # an allocation may own memory that the device does not free


def configure_emulator(selector: PortSelector) -> None:
    """Sets the EMU0_* variables, which the emulator reads whenever its device is opened."""
    for name in [name for name in os.environ if name.startswith("EMU0_")]:
        del os.environ[name]
    os.environ.update(_INHERITED_EMULATOR_VARIABLES)
    if link := selector.emulator:
        os.environ.update(
            build_link_environment(
                link.rate, link.delay, link.loss, link.profile, selector.loss_seed, link.gpus
            )
        )
