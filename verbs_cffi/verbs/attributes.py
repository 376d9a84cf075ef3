"""Queries of device and port attributes."""

import sys
from typing import NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.sysfs import read_sysfs
from verbs_cffi.verbs.enums import LinkLayer, NodeType, OdpSupport, PortState, TransportType
from verbs_cffi.verbs.errors import CData, call_verb

# Maps `active_width` to the width multiplier, and `active_speed` to the Gbit/s of a 1x link.
_LINK_WIDTHS = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_NDR_SPEED_CODE = 128
_GBIT_PER_WIDTH = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, _NDR_SPEED_CODE: 100}
# Up to FDR, InfiniBand's nominal speeds include the line coding overhead.
_INFINIBAND_GBIT_PER_WIDTH = _GBIT_PER_WIDTH | {1: 2, 2: 4, 4: 8, 16: 14.0625 * 64 / 66}


class OdpCaps(NamedTuple):
    """On-demand paging capabilities, with the supported operations of each transport."""

    supported: bool
    implicit: bool
    rc: OdpSupport
    uc: OdpSupport
    ud: OdpSupport
    xrc: OdpSupport


class DeviceAttributes(NamedTuple):
    """Device capabilities and limits. Fields from `vendor_id` on mirror `ibv_device_attr`."""

    firmware: str
    node_guid: int
    node_type: NodeType
    transport_type: TransportType
    port_count: int
    xrc: bool
    atomics: bool
    odp: OdpCaps
    max_dm_size: int
    timestamp_mask: int  # 0 if completions have no timestamps
    clock_khz: int  # frequency of the timestamp clock
    vendor_id: int
    vendor_part_id: int
    hw_ver: int
    max_mr_size: int
    max_qp: int
    max_qp_wr: int
    max_sge: int
    max_sge_rd: int
    max_cq: int
    max_cqe: int
    max_mr: int
    max_pd: int
    max_ah: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    max_srq: int
    max_srq_wr: int
    max_srq_sge: int


class PortAttributes(NamedTuple):
    number: int
    state: PortState
    link_layer: LinkLayer
    lid: int
    active_mtu: int  # bytes
    max_mtu: int  # bytes
    max_msg_sz: int
    grh_required: bool  # every path from this port requires a GID; always true on RoCE
    link_rate: int  # bit/s after line coding; 0 if unknown
    gid_table_length: int
    pkey_table_length: int


def query_device(context: CData) -> DeviceAttributes:
    extended = ffi.new("struct ibv_device_attr_ex *")
    call_verb("ibv_query_device_ex", context, ffi.NULL, extended)
    basic, odp = extended.orig_attr, extended.odp_caps
    transport_caps = odp.per_transport_caps
    copied_fields = DeviceAttributes._fields[DeviceAttributes._fields.index("vendor_id") :]
    return DeviceAttributes(
        firmware=ffi.string(basic.fw_ver).decode(errors="replace"),
        node_guid=convert_from_network_order(basic.node_guid, 8),
        node_type=NodeType(context.device.node_type),
        transport_type=TransportType(context.device.transport_type),
        port_count=basic.phys_port_cnt,
        xrc=bool(basic.device_cap_flags & lib.IBV_DEVICE_XRC),
        atomics=bool(basic.atomic_cap),
        odp=OdpCaps(
            supported=bool(odp.general_caps & lib.IBV_ODP_SUPPORT),
            implicit=bool(odp.general_caps & lib.IBV_ODP_SUPPORT_IMPLICIT),
            rc=OdpSupport(transport_caps.rc_odp_caps),
            uc=OdpSupport(transport_caps.uc_odp_caps),
            ud=OdpSupport(transport_caps.ud_odp_caps),
            xrc=OdpSupport(extended.xrc_odp_caps),
        ),
        max_dm_size=extended.max_dm_size,
        timestamp_mask=extended.completion_timestamp_mask,
        clock_khz=extended.hca_core_clock,
        **{name: getattr(basic, name) for name in copied_fields},
    )


def query_port(context: CData, number: int) -> PortAttributes:
    port = ffi.new("struct ibv_port_attr *")
    call_verb("ibv_query_port", context, number, port, detail=f"port {number}")
    is_ethernet = port.link_layer == LinkLayer.ETHERNET
    return PortAttributes(
        number=number,
        state=PortState(port.state),
        link_layer=LinkLayer(port.link_layer),
        lid=port.lid,
        active_mtu=128 << port.active_mtu,
        max_mtu=128 << port.max_mtu,
        max_msg_sz=port.max_msg_sz,
        grh_required=is_ethernet or bool(port.flags & lib.IBV_QPF_GRH_REQUIRED),
        link_rate=round(_get_link_rate_gbit(context, number, port) * 1e9),
        gid_table_length=port.gid_tbl_len,
        pkey_table_length=port.pkey_tbl_len,
    )


def _get_link_rate_gbit(context: CData, number: int, port: CData) -> float:
    # The 8-bit `active_speed` saturates at NDR, so read the rate of faster links from sysfs.
    if port.active_speed == _NDR_SPEED_CODE and (
        rate := read_device_attribute(context, f"ports/{number}/rate")
    ):
        return float(rate.split()[0])
    speeds = (
        _INFINIBAND_GBIT_PER_WIDTH if port.link_layer == LinkLayer.INFINIBAND else _GBIT_PER_WIDTH
    )
    return _LINK_WIDTHS.get(port.active_width, 0) * speeds.get(port.active_speed, 0)


def convert_from_network_order(value: int, size: int) -> int:
    return int.from_bytes(value.to_bytes(size, sys.byteorder), "big")


def get_sysfs_path(context: CData) -> str:
    return str(ffi.string(context.device.ibdev_path).decode())


def read_device_attribute(context: CData, name: str) -> str:
    """Returns the device's sysfs file `name`, or "" if the file or directory is missing."""
    directory = get_sysfs_path(context)
    return read_sysfs(f"{directory}/{name}") if directory else ""
