"""`python -m verbs_cffi.gpu cuda`: checks this package's calls on each GPU. It needs no NIC."""

import argparse
import os
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from verbs_cffi.gpu import PLATFORMS, Gpu, GpuBuffer, GpuError, list_gpus

_LENGTHS: Final = (1, 4097, (8 << 20) + 3)


def check_copies(gpu: Gpu) -> str:
    for length in _LENGTHS:
        expected, actual = bytearray(random.randbytes(length)), bytearray(length)
        with GpuBuffer(gpu, length) as buffer:
            buffer.write(expected)
            expected[-1] ^= 0xFF
            buffer.write(expected[-1:], length - 1)
            buffer.read_into(actual)
        if actual != expected:
            raise GpuError(f"{length} bytes differ after a copy to the GPU and back")
    return f"{', '.join(map(str, _LENGTHS))} bytes, with the flush"


def check_other_thread(gpu: Gpu) -> str:
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(check_copies, gpu).result()


def check_export(gpu: Gpu) -> str:
    for length in _LENGTHS:
        with GpuBuffer(gpu, length) as buffer, buffer.export_dmabuf() as dmabuf:
            size = os.lseek(dmabuf.fd, 0, os.SEEK_END)
            if size < dmabuf.offset + length:
                raise GpuError(f"the dma-buf has {size} bytes, fewer than offset + {length}")
    return f"the largest has {size} bytes"


def check_rdma_support(gpu: Gpu) -> str:
    if not gpu.supports_rdma:
        raise GpuError("the driver reports that this GPU does not support GPUDirect RDMA")
    return "the driver reports no restriction"


_CHECKS: Final[dict[str, Callable[[Gpu], str]]] = {
    "allocation and copies": check_copies,
    "calls from another thread": check_other_thread,
    "GPUDirect RDMA": check_rdma_support,
    "dma-buf export": check_export,
}


def run_checks(gpu: Gpu) -> bool:
    print(gpu)
    has_passed = True
    for name, check in _CHECKS.items():
        try:
            print(f"  ok      {name}: {check(gpu)}")
        except OSError as error:
            print(f"  FAILED  {name}: {error}")
            has_passed = False
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m verbs_cffi.gpu", description=__doc__)
    parser.add_argument("platform", choices=PLATFORMS)
    try:
        gpus = list_gpus(parser.parse_args().platform)
    except GpuError as error:
        print(error, file=sys.stderr)
        return 1
    return int(False in [run_checks(gpu) for gpu in gpus])


if __name__ == "__main__":
    sys.exit(main())
