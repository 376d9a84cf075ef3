"""Finds the RDMA ports of this host, and describes their limits and capabilities."""

import os
import socket
from contextlib import ExitStack
from typing import Final, Literal

from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Gid, Port, Restrictions
from verbs_cffi.model.protocol import DiscoverResponse
from verbs_cffi.model.result import Metadata
from verbs_cffi.model.transports import VerbsOp
from verbs_cffi.sysfs import read_sysfs
from verbs_cffi.verbs import (
    Device,
    GidEntry,
    GidType,
    LinkLayer,
    OdpSupport,
    PortAttributes,
    PortState,
    TransportType,
    VerbsError,
    device_names,
    is_mlx5_device,
    query_efa_attributes,
)
from verbs_cffi.verbs.gids import get_gid_sort_key
from verbs_cffi.worker.errors import StepError
from verbs_cffi.worker.host.interfaces import list_interfaces, read_ethernet_rate
from verbs_cffi.worker.host.pcie import find_function, read_path_metadata
lazy from verbs_cffi.worker.host.pcie_checks import inspect_pcie

# Soft-RoCE and software iWARP report a link rate that does not limit their throughput.
_SOFTWARE_VENDOR_IDS: Final = {0xFFFFFF, 0x626D74}
_MAX_MESSAGE_BYTES: Final = 1 << 31
"""InfiniBand's maximum, assumed if a driver such as mana reports max_msg_sz=0."""
_GID_TYPE_NAMES: Final[dict[GidType, Literal["IB", "RoCE v1", "RoCE v2"]]] = {
    GidType.IB: "IB",
    GidType.ROCE_V1: "RoCE v1",
    GidType.ROCE_V2: "RoCE v2",
}
_NO_DEVICE_MESSAGE: Final = (
    "there is no RDMA device; load the NIC's driver and ib_uverbs and install its rdma-core"
    " provider, or use --device emu0 for the emulator"
)


def open_active_port(device_name: str, ib_port: int) -> tuple[Device, PortAttributes]:
    """Opens the named device, or for `auto` the first one on which `ib_port` is active."""
    unavailable_reasons = []
    for candidate in _list_candidate_devices(device_name):
        with ExitStack() as cleanup:
            try:
                device = cleanup.enter_context(Device.open(candidate))
            except VerbsError as error:  # a container may list devices that it cannot open
                unavailable_reasons.append(str(error))
                continue
            ports = [port for port in device.ports() if ib_port in (AUTO, port.number)]
            for port in ports:
                if port.state == PortState.ACTIVE:
                    cleanup.pop_all()
                    return device, port
            unavailable_reasons += [_describe_inactive_port(candidate, port) for port in ports]
            if not ports:
                port_count = device.attributes.port_count
                unavailable_reasons.append(
                    f"{candidate} has no port {ib_port} (port count: {port_count}); check ib_port"
                )
    raise StepError("; ".join(unavailable_reasons))


def list_ports(device_name: str) -> DiscoverResponse:
    ports, unavailable_reasons, pci_functions = [], [], {}
    for candidate in _list_candidate_devices(device_name):
        try:
            with Device.open(candidate) as device:
                for port in device.ports():
                    if port.state == PortState.ACTIVE:
                        ports.append(describe_port(device, port))
                        if function := find_function(f"{device.sysfs_path}/device"):
                            pci_functions[device.name] = function
                    else:
                        unavailable_reasons.append(_describe_inactive_port(candidate, port))
        except VerbsError as error:
            unavailable_reasons.append(str(error))
    return DiscoverResponse(
        ports=tuple(ports),
        unavailable_reasons=tuple(unavailable_reasons),
        pcie=inspect_pcie(pci_functions) if pci_functions else None,
    )


def describe_port(device: Device, port: PortAttributes) -> Port:
    attributes = device.attributes
    link_layer = _get_link_layer(device, port)
    gids = tuple(map(_convert_gid, sorted(device.gids(port.number), key=get_gid_sort_key)))
    return Port(
        device=device.name,
        number=port.number,
        link_layer=link_layer,
        node_guid=attributes.node_guid,
        vendor_id=attributes.vendor_id,
        needs_gid=port.grh_required or link_layer != "InfiniBand",
        mtu=port.active_mtu,
        line_rate=_get_line_rate(device, port),
        gids=gids,
        interfaces=list_interfaces(device.name, link_layer, gids),
        pkeys=() if link_layer == "iWARP" else tuple(device.pkeys(port.number)),
        page_bytes=os.sysconf("SC_PAGE_SIZE"),
        max_message=port.max_msg_sz or _MAX_MESSAGE_BYTES,
        max_qps=attributes.max_qp,
        max_depth=attributes.max_qp_wr,
        max_srq_depth=attributes.max_srq_wr if attributes.max_srq else 0,
        max_cq_depth=attributes.max_cqe,
        max_rd_atomic=min(attributes.max_qp_rd_atom, attributes.max_qp_init_rd_atom),
        device_memory_bytes=attributes.max_dm_size,
        clock_khz=attributes.clock_khz if attributes.timestamp_mask else 0,
        capabilities=_list_capabilities(device),
        odp=_list_odp_operations(device),
        restrictions=_query_restrictions(device),
        metadata=_read_port_metadata(device, port),
    )


def read_numa_node(device: Device) -> int | None:
    node = read_sysfs(f"{device.sysfs_path}/device/numa_node")
    return int(node) if node.isdigit() else None


def _list_candidate_devices(device_name: str) -> list[str]:
    names = device_names()
    if device_name != "auto" and device_name not in names:
        hint = f"this host has {', '.join(names)}" if names else _NO_DEVICE_MESSAGE
        raise StepError(f"no device is named {device_name}; {hint}")
    if not names:
        raise StepError(_NO_DEVICE_MESSAGE)
    return names if device_name == "auto" else [device_name]


def _describe_inactive_port(device_name: str, port: PortAttributes) -> str:
    if port.state in (PortState.INIT, PortState.ARMED):
        remedy = "start a subnet manager"
    else:
        remedy = "check the cable, the switch and the interface"
    return f"port {port.number} of {device_name} is {port.state.name.lower()}, not active; {remedy}"


def _get_link_layer(
    device: Device, port: PortAttributes
) -> Literal["InfiniBand", "Ethernet", "iWARP", "unspecified"]:
    if device.attributes.transport_type == TransportType.IWARP:
        return "iWARP"
    if port.link_layer == LinkLayer.ETHERNET:
        return "Ethernet"
    return "InfiniBand" if port.link_layer == LinkLayer.INFINIBAND or port.lid else "unspecified"


def _get_line_rate(device: Device, port: PortAttributes) -> float | None:
    if device.attributes.vendor_id in _SOFTWARE_VENDOR_IDS:
        return None
    is_ethernet = port.link_layer == LinkLayer.ETHERNET
    return (is_ethernet and read_ethernet_rate(device.sysfs_path)) or port.link_rate or None


def _convert_gid(entry: GidEntry) -> Gid:
    family, packed_address = (
        (socket.AF_INET, entry.gid[12:]) if entry.is_ipv4 else (socket.AF_INET6, entry.gid)
    )
    return Gid(
        index=entry.gid_index,
        raw=entry.gid,
        address=socket.inet_ntop(family, packed_address),
        kind=_GID_TYPE_NAMES[entry.type],
        is_link_local=entry.is_link_local,
    )


def _list_capabilities(device: Device) -> tuple[str, ...]:
    """Returns the names that the transport and memory traits can require."""
    attributes = device.attributes
    support_by_name = {
        "XRC": attributes.xrc,
        "SRD": query_efa_attributes(device) is not None,
        "DC": is_mlx5_device(device),
        "atomics": attributes.atomics,
        "on-demand paging": attributes.odp.supported,
        "implicit on-demand paging": attributes.odp.supported and attributes.odp.implicit,
        "on-card memory": attributes.max_dm_size > 0,
    }
    return tuple(name for name, is_supported in support_by_name.items() if is_supported)


def _query_restrictions(device: Device) -> Restrictions:
    if not (efa := query_efa_attributes(device)):
        return Restrictions()
    support_by_op: dict[VerbsOp, bool] = {
        "read": efa.supports_read,
        "write": efa.supports_write,
        "write_imm": efa.supports_write,
    }
    return Restrictions(
        transports=("srd", "ud"),
        missing_operations=tuple(op for op, is_present in support_by_op.items() if not is_present),
        supports_rdma_cm=False,
        signals_all=True,
        max_rdma_message=efa.max_rdma_size,
        max_inline=efa.max_inline,
    )


def _list_odp_operations(device: Device) -> dict[str, tuple[str, ...]]:
    odp = device.attributes.odp
    masks = {"rc": odp.rc, "uc": odp.uc, "ud": odp.ud, "xrc": odp.xrc} if odp.supported else {}
    return {
        transport: tuple(name for name, bit in OdpSupport.__members__.items() if bit & mask)
        for transport, mask in masks.items()
    }


def _read_port_metadata(device: Device, port: PortAttributes) -> Metadata:
    symlink = f"{device.sysfs_path}/device/driver"
    driver = os.path.realpath(symlink).rpartition("/")[2] if os.access(symlink, os.F_OK) else ""
    driver_version = read_sysfs(f"{symlink}/module/version")
    is_software = device.attributes.vendor_id in _SOFTWARE_VENDOR_IDS
    return {
        "device": device.name,
        "ib_port": port.number,
        "firmware": device.attributes.firmware or None,
        "driver": f"{driver} {driver_version}".strip() or ("software" if is_software else None),
        "link_layer": _get_link_layer(device, port),
        "link_mbit_s": rate / 1e6 if (rate := _get_line_rate(device, port)) else None,
        "active_mtu": port.active_mtu,
        "numa_node": read_numa_node(device),
        **read_path_metadata(find_function(f"{device.sysfs_path}/device")),
    }
