"""The bindings on emulated GPUs. test_bindings.py runs this on `emu0` and on the mlx5 mock."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from verbs_cffi import verbs
from verbs_cffi._native import ffi
from verbs_cffi.gpu import GpuBuffer, GpuError, cuda, list_gpus
from verbs_cffi.gpu.__main__ import run_checks

ACCESS = verbs.Access.REMOTE_READ | verbs.Access.REMOTE_WRITE


@pytest.fixture
def pd():
    with verbs.Device.open() as device:
        yield verbs.ProtectionDomain(device)


@pytest.fixture(params=["cuda", "rocm"])
def buffer(request):
    with GpuBuffer(list_gpus(request.param)[1], 8192) as gpu_buffer:
        yield gpu_buffer


def execute_request(pd, request):
    cq = verbs.CompletionQueue(pd.device, 4)
    qp = verbs.QueuePair(pd, verbs.QPType.RC, cq)
    qp.connect(qp.address(), access=ACCESS)
    qp.post_send(request)
    cq.wait(timeout=60)


def read_bytes(buffer, length, offset):
    data = bytearray(length)
    buffer.read_into(data, offset)
    return data


@pytest.mark.parametrize("method", ["pointer", "dmabuf", "dmabuf_range"])
def test_nic_reads_and_writes_gpu_memory(pd, buffer, method):
    offset = 4100 if method == "dmabuf_range" else 0
    with buffer.export_dmabuf() as dmabuf:
        subrange = verbs.DmaBuf(dmabuf.fd, 100, dmabuf.offset + offset)
        memory = {"pointer": buffer.pointer, "dmabuf": dmabuf, "dmabuf_range": subrange}[method]
        region = verbs.MemoryRegion(pd, memory, ACCESS)
    host_region = verbs.MemoryRegion(pd, bytearray(b"to GPU"), ACCESS)
    execute_request(pd, verbs.Write(host_region, region.remote.at(3)))
    assert read_bytes(buffer, 6, offset + 3) == b"to GPU"
    buffer.write(b"to CPU", offset + 9)
    execute_request(pd, verbs.Write(region[9:15], host_region.remote))
    assert host_region.read() == b"to CPU"


def test_data_is_stale_without_the_flush(pd, buffer):
    region = verbs.MemoryRegion(pd, buffer.pointer, ACCESS)
    execute_request(pd, verbs.Write(verbs.MemoryRegion(pd, b"new"), region.remote))
    stale = bytearray(3)
    buffer.gpu.copy_to_host(ffi.from_buffer(stale), buffer.address)
    assert (stale, read_bytes(buffer, 3, 0)) == (bytes(3), b"new")


def test_region_refuses_cpu_access(pd, buffer):
    region = verbs.MemoryRegion(pd, buffer.pointer)
    for access_region in region.read, lambda: region.write(b"x"):
        with pytest.raises(TypeError, match="cannot access GPU memory"):
            access_region()
    with pytest.raises(ValueError, match="inline"):
        verbs.Send(region[:8], inline=True)


def test_buffer_checks_its_bounds_and_state(buffer):
    with pytest.raises(IndexError, match="8190:8193"):
        buffer.write(b"abc", 8190)
    buffer.close()
    with pytest.raises(verbs.ClosedError):
        buffer.write(b"a")


def test_self_check_passes(buffer):
    assert run_checks(buffer.gpu)


class TestEmulatedOnly:
    @pytest.mark.parametrize(
        ("fields", "expected_errno"),
        [
            ({"fd": -1}, errno.EBADF),
            ({"fd": 0}, errno.EINVAL),
            ({"iova": 1}, errno.EINVAL),
            ({"length": 1 << 20}, errno.EINVAL),
            ({"data_direct": True}, errno.EINVAL),
        ],
    )
    def test_invalid_dmabuf_is_refused(self, pd, buffer, fields, expected_errno):
        with buffer.export_dmabuf() as dmabuf, pytest.raises(verbs.VerbsError) as raised:
            verbs.MemoryRegion(pd, dmabuf._replace(**fields))
        assert raised.value.errno == expected_errno

    def test_cuda_calls_check_the_context_and_the_alignment(self):
        first, second = list_gpus("cuda")
        with GpuBuffer(first, 8192) as buffer:
            with pytest.raises(GpuError, match="CUDA_ERROR_INVALID_VALUE"):
                second.copy_to_host(ffi.new("char[1]"), buffer.address)
            with pytest.raises(GpuError, match="CUDA_ERROR_INVALID_VALUE"):
                first.export_dmabuf(buffer.address + 256, 4096, pcie_mapping=False)
        with ThreadPoolExecutor(1) as pool, pytest.raises(GpuError, match="INVALID_CONTEXT"):
            pool.submit(cuda._load_library().call_function, "cuCtxSynchronize").result()

    def test_cpu_access_faults(self):
        program = (
            "from verbs_cffi import gpu, _native\n"
            "address = gpu.GpuBuffer(gpu.list_gpus('cuda')[0], 1).address\n"
            "_native.ffi.cast('char *', address)[0]"
        )
        argv = ["prlimit", "--core=0", sys.executable, "-Xfaulthandler", "-c", program]
        # The fault is expected, so a sanitizer must not report it.
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:handle_segv=0"}
        stderr = subprocess.run(argv, env=env, capture_output=True, text=True).stderr
        assert "Segmentation fault" in stderr
        assert "line 3" in stderr

    def test_closing_releases_every_descriptor(self, pd):
        def register_and_close():
            with GpuBuffer(list_gpus("cuda")[0], 1) as buffer, buffer.export_dmabuf() as dmabuf:
                verbs.MemoryRegion(pd, dmabuf).close()
            return len(os.listdir("/proc/self/fd"))  # noqa: PTH208

        assert register_and_close() == register_and_close()
