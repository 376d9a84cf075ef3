"""Finds the PCIe settings that slow a NIC's transfers, above all those to and from GPU memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from verbs_cffi.model.pcie import PEER_TO_PEER_DISTANCES, NicAffinity, PcieReport
from verbs_cffi.worker.host import pcie
from verbs_cffi.worker.host.pcie import Link, PciFunction

_CONFIG_BYTES: Final = 4096
_FIRST_EXTENDED_CAPABILITY: Final = 0x100
_CONTROL_REGISTER_OFFSET: Final = 6
_ACS_CAPABILITY: Final = 0x0D
_ACS_REDIRECT_BITS: Final = 0x1D
"""Source validation, request and completion redirect, and upstream forwarding."""
_ATS_CAPABILITY: Final = 0x0F
_ATS_ENABLE_BIT: Final = 0x8000
_TRANSLATING_DOMAIN_TYPES: Final = ("DMA", "DMA-FQ")
_DATA_DIRECT_FUNCTION_IDS: Final = ("0x15b3", "0x2100")
_DATA_DIRECT_NIC_IDS: Final = {("0x15b3", "0x1023"), ("0x15b3", "0x1025")}
"""ConnectX-8 and ConnectX-9."""
_VPD_READ_ONLY_TAG: Final = b"\x90"
_FAR_PATHS: Final = {"PHB": "through the CPU", "SYS": "across NUMA nodes"}


class _Nic(NamedTuple):
    device: str
    function: PciFunction
    data_direct_function: PciFunction | None
    """The separate function through which the NIC accesses GPU memory, if it has one."""
    is_data_direct_unknown: bool

    @property
    def gpu_side_function(self) -> PciFunction:
        return self.data_direct_function or self.function


def inspect_pcie(functions: Mapping[str, PciFunction], root: str = "") -> PcieReport:
    """`functions` is by RDMA device name. `root` is the directory that contains /proc and /sys."""
    nics = list(_pair_data_direct_functions(functions, root))
    inspection = _Inspection(nics, root)
    return PcieReport(
        gpus=tuple(
            f"{gpu.bus_id} {pcie.GPU_VENDOR_NAMES[gpu.read_attribute('vendor')]}"
            for gpu in inspection.gpus
        ),
        nics=tuple(
            NicAffinity(
                device=nic.device,
                distances=tuple(
                    pcie.get_distance(nic.gpu_side_function, gpu) for gpu in inspection.gpus
                ),
            )
            for nic in nics
        ),
        warnings=tuple(inspection.iter_warnings()),
        notes=tuple(inspection.iter_notes()),
    )


def _pair_data_direct_functions(functions: Mapping[str, PciFunction], root: str) -> Iterator[_Nic]:
    """A NIC and its Data Direct function have the same UUID, which only root can read."""
    functions_by_uuid = {
        _read_vpd_uuid(function): function
        for function in pcie.list_functions(root)
        if function.read_ids() == _DATA_DIRECT_FUNCTION_IDS
    }
    for device, function in functions.items():
        is_candidate = bool(functions_by_uuid) and function.read_ids() in _DATA_DIRECT_NIC_IDS
        uuid = _read_vpd_uuid(function) if is_candidate else None
        data_direct_function = functions_by_uuid.get(uuid) if uuid else None
        yield _Nic(device, function, data_direct_function, is_candidate and not uuid)


class _Inspection:
    def __init__(self, nics: Sequence[_Nic], root: str) -> None:
        self._nics, self._root = nics, root
        self._is_vm = pcie.is_virtual_machine(root)
        self.gpus = pcie.list_gpus(root)
        self._known_nics = [nic for nic in nics if not nic.is_data_direct_unknown]
        # Data Direct needs ACS partly on, and an IOMMU group that it shares with the GPU.
        self._plain_nics = [nic for nic in self._known_nics if not nic.data_direct_function]
        paths = {
            nic: {
                bridge
                for gpu in self.gpus
                for bridge in pcie.list_bridges_between(nic.function, gpu) or ()
            }
            for nic in self._plain_nics
        }
        self._peer_to_peer_nics = [nic for nic, bridges in paths.items() if bridges]
        # A VM needs ACS on, and then ATS on the NIC lets the switch route directly.
        functions = (
            [nic.function for nic in self._peer_to_peer_nics]
            if self._is_vm
            else sorted(set[PciFunction]().union(*paths.values()))
        )
        self._configs = {function: _read_config(function) for function in functions}

    def iter_warnings(self) -> Iterator[str]:
        yield from self._check_distances()
        yield from self._check_ats() if self._is_vm else self._check_acs()
        yield from self._check_iommu()
        yield from self._check_links()

    def iter_notes(self) -> Iterator[str]:
        if self._is_vm and self.gpus:
            yield "in a virtual machine, these distances may differ from the physical ones"
        if None in self._configs.values():
            yield (
                f"{'ATS' if self._is_vm else 'ACS'} is unknown: the extended PCI configuration"
                " space is unreadable; reading it needs root (CAP_SYS_ADMIN)"
            )
        if names := [nic.device for nic in self._nics if nic.data_direct_function]:
            yield (
                f"Data Direct on {', '.join(names)}: the distances are those of its function;"
                " check ACS and the IOMMU with `rdma_topo check`"
            )
        if names := [nic.device for nic in self._nics if nic.is_data_direct_unknown]:
            yield (
                f"Data Direct is unknown on {', '.join(names)}, so distance, ACS and the IOMMU are"
                " not checked there: the vital product data is unreadable; reading it needs root"
            )

    def _check_distances(self) -> Iterator[str]:
        """A VM may hide the switches, so there only another NUMA node is evidence."""
        for nic in self._known_nics if self.gpus else ():
            gpu = pcie.sort_by_distance(self.gpus, nic.gpu_side_function)[0]
            distance = pcie.get_distance(nic.gpu_side_function, gpu)
            if distance not in PEER_TO_PEER_DISTANCES and (distance == "SYS" or not self._is_vm):
                yield (
                    f"the nearest GPU to {nic.device}, {gpu.bus_id}, is far: the path goes"
                    f" {_FAR_PATHS[distance]} ({distance}), which can limit GPUDirect bandwidth;"
                    " for GPU memory, use a NIC on the GPU's PCIe switch"
                )

    def _check_acs(self) -> Iterator[str]:
        if bus_ids := [
            bridge.bus_id
            for bridge, config in self._configs.items()
            if (_find_control_register(config, _ACS_CAPABILITY) or 0) & _ACS_REDIRECT_BITS
        ]:
            yield (
                f"ACS is enabled between a GPU and a NIC, on {', '.join(bus_ids)}, which routes"
                " GPUDirect traffic through the CPU; disable it in the firmware settings, or with"
                " `setpci -s BUS_ID ECAP_ACS+6.w=0`, unless the host isolates devices for guests"
            )

    def _check_ats(self) -> Iterator[str]:
        """A hypervisor may hide the capability, so its absence is no evidence."""
        if names := [nic.device for nic in self._peer_to_peer_nics if _read_ats(nic) is False]:
            yield (
                f"ATS is disabled on {', '.join(names)}, so in a virtual machine GPUDirect traffic"
                " goes through the CPU; enable it in the NIC's firmware and on the hypervisor"
            )

    def _check_iommu(self) -> Iterator[str]:
        if names := [
            nic.device
            for nic in self._plain_nics
            if nic.function.read_attribute("iommu_group/type") in _TRANSLATING_DOMAIN_TYPES
            and not (self._is_vm and _read_ats(nic))
        ]:
            yield (
                f"the IOMMU translates the DMA addresses of {', '.join(names)}, which can lower"
                " bandwidth and break GPUDirect; boot with iommu=pt, or on Arm iommu.passthrough=1"
            )

    def _check_links(self) -> Iterator[str]:
        """Reports each link once. The NICs come first, since their links' speed is reliable."""
        endpoints = [
            *((nic.device, nic.function, False) for nic in self._nics),
            *((f"GPU {gpu.bus_id}", gpu, True) for gpu in self.gpus),
        ]
        checked_devices = set()
        for name, endpoint, is_gpu in endpoints:
            for link in pcie.list_links(endpoint, is_gpu=is_gpu, root=self._root):
                device = link.function.bus_id.rpartition(".")[0]  # its functions share the link
                if device not in checked_devices and link.mode.rate < link.max_mode.rate:
                    yield _describe_downgraded_link(name, link)
                checked_devices.add(device)


def _describe_downgraded_link(name: str, link: Link) -> str:
    port_mode, max_mode = link.port_max_mode, link.max_mode
    is_port_limited = port_mode and link.mode == tuple(map(min, port_mode, max_mode, strict=True))
    cause = (
        f"the port above it supports only {port_mode}"
        if is_port_limited
        else "check the slot, the riser and the firmware's bifurcation settings"
    )
    return (
        f"a PCIe link of {name} is downgraded: {link.function.bus_id} runs at {link.mode}"
        f" and supports {max_mode}; {cause}"
    )


def _read_ats(nic: _Nic) -> bool | None:
    """Returns whether ATS is enabled, or None if that is unknown."""
    control = _find_control_register(_read_config(nic.function), _ATS_CAPABILITY)
    return None if control is None else bool(control & _ATS_ENABLE_BIT)


def _read_config(function: PciFunction) -> bytes | None:
    """Returns None without the extended space. An unprivileged read ends after 64 bytes."""
    config = _read_binary_attribute(function, "config")
    return config if len(config) == _CONFIG_BYTES else None


def _read_vpd_uuid(function: PciFunction) -> bytes | None:
    """Returns the V3 field. VPD is a name and then the read-only fields, each with its length."""
    vpd = _read_binary_attribute(function, "vpd")
    section = vpd[3 + int.from_bytes(vpd[1:3], "little") :]
    fields = section[3 : 3 + int.from_bytes(section[1:3], "little")]
    while section.startswith(_VPD_READ_ONLY_TAG) and len(fields) > 3:
        end = 3 + fields[2]
        if fields.startswith(b"V3"):
            return fields[3:end]
        fields = fields[end:]
    return None


def _read_binary_attribute(function: PciFunction, name: str) -> bytes:
    with suppress(OSError):
        return Path(function.path, name).read_bytes()
    return b""


def _find_control_register(config: bytes | None, capability_id: int) -> int | None:
    """A capability's header has its id in bits 0-15, and the next one's offset in bits 20-31."""
    offset, visited_offsets = _FIRST_EXTENDED_CAPABILITY, set()
    while config and offset >= _FIRST_EXTENDED_CAPABILITY and offset not in visited_offsets:
        visited_offsets.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == capability_id:
            start = offset + _CONTROL_REGISTER_OFFSET
            return int.from_bytes(config[start : start + 2], "little")
        offset = header >> 20 & ~3
    return None
