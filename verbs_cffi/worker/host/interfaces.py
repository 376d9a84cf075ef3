"""Reads the network interfaces of a port, with their IP addresses and link rate."""

import fcntl
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

from verbs_cffi.model.port import Gid, Interface
from verbs_cffi.sysfs import read_sysfs
lazy from verbs_cffi import emulator

_SIOCGIFADDR: Final = 0x8915
_IFF_UP: Final = 1
_IPV6_GLOBAL_SCOPE: Final = "00"


def list_interfaces(
    device_name: str, link_layer: str, gids: Sequence[Gid], net_directory: str = "/sys/class/net"
) -> tuple[Interface, ...]:
    """Returns the IP addresses of an InfiniBand or iWARP port. On RoCE, the GIDs hold them."""
    if link_layer not in ("InfiniBand", "iWARP"):
        return ()
    if device_name == emulator.DEVICE:  # it accepts connections on every local address
        return (Interface(address="127.0.0.1"),)
    interfaces: list[Interface] = []
    with suppress(OSError):  # a container may have no sysfs
        for name in sorted(os.listdir(net_directory)):  # noqa: PTH208 - pathlib is slow to import
            if _is_port_interface(f"{net_directory}/{name}", link_layer, gids):
                pkey = int(read_sysfs(f"{net_directory}/{name}/pkey") or "0", 16) or None
                interfaces += [
                    Interface(address=address, pkey=pkey) for address in _read_ip_addresses(name)
                ]
    return tuple(interfaces)


def read_ethernet_rate(sysfs_path: str) -> float | None:
    """Returns the rate in bit/s if the device has exactly one interface, or that of its bond.

    Through verbs, some drivers report every rate above 40 Gbit/s as 100 Gbit/s.
    """
    net_directory = f"{sysfs_path}/device/net"
    with suppress(OSError, ValueError):
        (name,) = os.listdir(net_directory)  # noqa: PTH208
        interface_path = f"{net_directory}/{name}"
        mbit_s = sum(map(_read_speed, _list_bond_members(interface_path)))
        return (mbit_s or _read_speed(interface_path)) * 1e6 or None
    return None


def list_ethernet_interfaces(port_directory: str) -> list[str]:
    """Returns the physical interfaces of an Ethernet NIC's port: its own, or its bond's members."""
    if read_sysfs(f"{port_directory}/link_layer") != "Ethernet":
        return []
    sysfs_path, _, port_number = port_directory.rpartition("/ports/")
    net_directory = f"{sysfs_path}/device/net"
    paths = []
    with suppress(OSError):  # a software device has no PCI function
        paths = [f"{net_directory}/{name}" for name in sorted(os.listdir(net_directory))]  # noqa: PTH208
    # In switchdev mode the function also has representors, named pf0vf1 or c1pf0sf2.
    paths = [path for path in paths if "pf" not in read_sysfs(f"{path}/phys_port_name")]
    if len(paths) > 1:
        dev_port = str(int(port_number) - 1)
        paths = [path for path in paths if read_sysfs(f"{path}/dev_port") == dev_port]
    members = (member for path in paths for member in [*_list_bond_members(path)] or [path])
    return [os.path.realpath(member).rpartition("/")[2] for member in members]


def _read_speed(interface_path: str) -> int:
    """Returns Mbit/s; 0 if the link is down or its speed is unknown."""
    speed = read_sysfs(f"{interface_path}/speed")
    return int(speed) if speed.isdigit() else 0


def _list_bond_members(interface_path: str) -> Iterator[str]:
    """Yields the active members of the interface's bond that its RDMA device transmits on.

    A NIC that offloads a bond of its own ports has one RDMA device for all of them. A member on
    another NIC, or with an RDMA device of its own, carries none of this device's traffic.
    """
    function_path = os.path.realpath(f"{interface_path}/device")
    for name in read_sysfs(f"{interface_path}/master/bonding/slaves").split():
        member_path = f"{interface_path}/master/lower_{name}"
        member_function_path = os.path.realpath(f"{member_path}/device")
        is_same_nic = member_function_path.rpartition(".")[0] == function_path.rpartition(".")[0]
        is_offloaded = member_function_path == function_path or (
            is_same_nic and not _has_rdma_device(member_function_path)
        )
        if is_offloaded and read_sysfs(f"{member_path}/bonding_slave/state") == "active":
            yield member_path


def _has_rdma_device(function_path: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(os.listdir(f"{function_path}/infiniband"))  # noqa: PTH208
    return False


def _is_port_interface(interface_path: str, link_layer: str, gids: Sequence[Gid]) -> bool:
    """An IPoIB hardware address ends in the port's GUID, and an iWARP GID starts with the MAC."""
    if not int(read_sysfs(f"{interface_path}/flags") or "0", 16) & _IFF_UP:
        return False
    hardware_address = bytes.fromhex(read_sysfs(f"{interface_path}/address").replace(":", ""))
    if link_layer == "iWARP":
        return any(hardware_address == gid.raw[:6] for gid in gids)
    return any(hardware_address[12:] == gid.raw[8:] for gid in gids)


def _read_ip_addresses(interface_name: str) -> Iterator[str]:
    # The ioctl fails if the interface has no IPv4 address.
    with socket.socket(type=socket.SOCK_DGRAM) as probe, suppress(OSError):
        ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(interface_name).ljust(40, b"\0"))
        yield socket.inet_ntoa(ifreq[20:24])
    for line in read_sysfs("/proc/net/if_inet6").splitlines():
        fields = line.split()
        if fields[3:4] == [_IPV6_GLOBAL_SCOPE] and fields[5:] == [interface_name]:
            yield socket.inet_ntop(socket.AF_INET6, bytes.fromhex(fields[0]))
