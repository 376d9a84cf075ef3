"""Builds the sysfs tree of a host's PCI devices in a directory."""

import shlex
from itertools import count
from pathlib import Path

from verbs_cffi.worker.host.pcie import PciFunction

ACS, ATS = 0x0D, 0x0F
GEN3_X8, GEN3_X16, GEN4_X8, GEN4_X16 = (8, 8), (8, 16), (16, 8), (16, 16)


def build_config(capability_id=None, control=0):
    """Returns a configuration space whose second extended capability is `capability_id`."""
    config = bytearray(4096)
    if capability_id:
        config[0x100:0x104] = (0x01 | 1 << 16 | 0x148 << 20).to_bytes(4, "little")
        config[0x106:0x108] = b"\xff\xff"
        config[0x148:0x14C] = (capability_id | 1 << 16).to_bytes(4, "little")
        config[0x14C:0x150] = b"\x7f\x00" + control.to_bytes(2, "little")
    return bytes(config)


def build_vpd(uuid):
    """Returns vital product data in which the name and the serial number also contain `V3`."""
    name, fields = b"NIC V3 adapter", b"SN\x04V3\x01x" + b"V3%c%b" % (len(uuid), uuid.encode())
    return b"\x82%c\0%b\x90%c\0%b\x78" % (len(name), name, len(fields), fields)


def write_attributes(function, **attributes):
    for name, value in attributes.items():
        path = Path(function.path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())


def set_link_mode(function, mode, prefix="current"):
    speed, width = mode
    attributes = {f"{prefix}_link_speed": f"{speed:.1f} GT/s PCIe", f"{prefix}_link_width": width}
    write_attributes(function, **attributes)


class PciTree:
    """A new function has a link of 16 GT/s x16, and no extended capability."""

    def __init__(self, directory, is_vm=False):
        self.root, self._bus_numbers = str(directory), count(1)
        for name in "proc", "sys/bus/pci/devices", "sys/class/infiniband":
            Path(directory, name).mkdir(parents=True)
        Path(directory, "proc/cpuinfo").write_text(f"flags\t: fpu{' hypervisor' * is_vm} sse\n")

    def add_root_port(self, numa_node=0):
        host_bridge = Path(self.root, f"sys/devices/pci0000:{numa_node}0")
        return self._add_function(host_bridge, numa_node, "0x8086", "0x060400")

    def add_switch(self, parent, port_count=2):
        """Returns the downstream ports."""
        upstream_port = self.add_function(parent, "0x10b5", "0x060400")
        return [self.add_function(upstream_port, "0x10b5", "0x060400") for _ in range(port_count)]

    def add_gpu(self, parent):
        return self.add_function(parent, "0x10de", "0x030200")

    def add_nic(self, parent, name="mlx5_0"):
        function = self.add_function(parent, "0x15b3", "0x020700")
        device_directory = Path(self.root, "sys/class/infiniband", name)
        device_directory.mkdir()
        (device_directory / "device").symlink_to(function.path)
        return function

    def add_function(self, parent, vendor, pci_class):
        numa_node = parent.read_attribute("numa_node")
        return self._add_function(Path(parent.path), numa_node, vendor, pci_class)

    def build_mount_prefix(self):
        """Returns a command prefix that puts this tree in place of the host's."""
        paths = "/sys/class", "/sys/bus", "/proc/cpuinfo"
        mounts = [shlex.join(["mount", "--bind", self.root + path, path]) for path in paths]
        return ["unshare", "-rm", "sh", "-ec", "\n".join([*mounts, 'exec "$@"']), "sh"]

    def _add_function(self, directory, numa_node, vendor, pci_class):
        function = PciFunction(f"{directory}/0000:{next(self._bus_numbers):02x}:00.0")
        attributes = {"vendor": vendor, "device": "0x0001", "class": pci_class}
        write_attributes(function, numa_node=numa_node, config=build_config(), **attributes)
        set_link_mode(function, GEN4_X16)
        set_link_mode(function, GEN4_X16, "max")
        Path(self.root, "sys/bus/pci/devices", function.bus_id).symlink_to(function.path)
        return function
