"""The choice of a GPU, and the diagnosis of a failed registration, on built sysfs trees."""

import errno
import gzip
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.pci_tree import PciTree, write_attributes
from verbs_cffi.gpu import GpuError
from verbs_cffi.gpu.cuda import CudaGpu, describe_missing_dmabuf
from verbs_cffi.gpu.rocm import check_kernel_options
from verbs_cffi.verbs import VerbsError
from verbs_cffi.worker.host.gpu_affinity import select_nearest_gpu
from verbs_cffi.worker.memory.gpu_registration import describe_failure


@pytest.fixture
def tree(tmp_path):
    return PciTree(tmp_path)


def write_file(root, path, content):
    file = Path(f"{root}{path}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def test_nearest_visible_gpu_is_selected(tree):
    nic_port, gpu_port = tree.add_switch(tree.add_root_port())
    nic = tree.add_nic(nic_port)
    ports = tree.add_root_port(numa_node=1), tree.add_root_port(), gpu_port
    bus_ids = ["eeee:01:00.0", *(tree.add_gpu(port).bus_id for port in ports)]
    for count in range(1, 5):  # unknown, SYS, PHB, PIX
        assert select_nearest_gpu(bus_ids[:count], nic, tree.root) == bus_ids[count - 1]
    assert select_nearest_gpu(bus_ids, None, tree.root) == bus_ids[0]


def test_equally_near_nics_use_different_gpus(tree):
    nics, bus_ids = [], []
    for _ in range(2):
        ports = tree.add_switch(tree.add_root_port(), port_count=4)
        bus_ids += [tree.add_gpu(port).bus_id for port in ports[:2]]
        for port in ports[2:]:
            nics.append(tree.add_nic(port, f"mlx5_{len(nics)}"))
    assert [select_nearest_gpu(bus_ids, nic, tree.root) for nic in nics] == bus_ids


@pytest.mark.parametrize(
    ("length", "has_module", "expected_remedy"),
    [
        (1 << 20, False, "no peer-memory module is loaded; run `modprobe nvidia-peermem`"),
        (1 << 20, True, "BAR1 of 256 MiB may be exhausted"),
        (1 << 30, True, "BAR1 has only 256 MiB"),
    ],
)
def test_peer_memory_failure_is_diagnosed(tree, length, has_module, expected_remedy):
    function = tree.add_gpu(tree.add_root_port())
    write_attributes(function, resource="0x1000 0x1fff 0x0\n0x30000000 0x3fffffff 0x14220c")
    if has_module:
        write_file(tree.root, "/sys/module/nvidia_peermem/version", b"580")
    gpu = CudaGpu.__new__(CudaGpu)
    gpu.bus_id = function.bus_id
    buffer, error = SimpleNamespace(gpu=gpu, length=length), VerbsError("ibv_reg_mr", errno.EFAULT)
    assert expected_remedy in describe_failure(buffer, "peermem", error, tree.root)


@pytest.mark.parametrize(("module", "is_closed"), [("Kernel", True), ("Open Kernel", False)])
def test_closed_kernel_modules_are_named(module, is_closed):
    version = f"NVRM version: NVIDIA UNIX {module} Module for x86_64  550.90.07"
    assert ("closed kernel modules" in describe_missing_dmabuf(version)) == is_closed


@pytest.mark.parametrize(
    ("path", "content", "missing_option"),
    [
        ("/proc/config.gz", gzip.compress(b"CONFIG_PCI_P2PDMA=y", mtime=0), None),
        ("/boot/config-{}", b"# CONFIG_PCI_P2PDMA is not set", "P2PDMA"),
        ("/boot/config-{}", b"CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set", "MOVE"),
        ("/proc/kallsyms", b"0 T pci_p2pdma_distance_many", None),
        ("/proc/kallsyms", b"0 T pci_enable_device", "P2PDMA"),
    ],
    ids=range(5),
)
def test_rocm_dmabuf_is_refused_if_it_would_use_host_memory(
    tmp_path, path, content, missing_option
):
    write_file(tmp_path, path.format(os.uname().release), content)
    if missing_option:
        with pytest.raises(GpuError, match=missing_option):
            check_kernel_options(str(tmp_path))
    else:
        check_kernel_options(str(tmp_path))
