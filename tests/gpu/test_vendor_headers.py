"""Compares gpu/api.h with NVIDIA's and AMD's own headers, from conda-forge and Debian."""

import io
import re
import subprocess
import tarfile
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import pytest

from tests.support.guest_packages import PackageIndex

ROOT = Path(__file__).parents[2]
API_TEXT = (ROOT / "verbs_cffi/gpu/api.h").read_text()
PACKAGES = (
    "noarch/cuda-cudart-dev_linux-64-13.2.75-h376f20c_0",
    "linux-64/rocr-runtime-6.3.3-h8077cac_2",
)
VENDOR_HEADERS = ("cuda.h", "hip/hip_runtime_api.h", "hsa/hsa_ext_amd.h")

pytestmark = pytest.mark.slow


def fetch_headers(package):
    """Returns the package's include directory, which is cached in build/."""
    directory = ROOT / "build/vendor-headers" / package.partition("/")[2]
    if not directory.exists():
        url = f"https://conda.anaconda.org/conda-forge/{package}.conda"
        with urllib.request.urlopen(url, timeout=60) as response:
            archive = zipfile.ZipFile(io.BytesIO(response.read()))
        directory.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.mkdtemp(dir=directory.parent)
        payload = archive.open(f"pkg-{directory.name}.tar.zst")
        with tarfile.open(fileobj=payload, mode="r|zst") as files:
            files.extractall(staging, (file for file in files if file.name.endswith(".h")))
        Path(staging).rename(directory)
    return min(directory.rglob("include"), key=lambda path: len(path.parts))


def compile_assertions(api_text, include_options):
    """Returns the compiler's errors. In C, an enum type is compatible with `unsigned`."""
    lines = [f"#include <{header}>" for header in VENDOR_HEADERS] + [api_text]
    for name in re.findall(r"\bVC_(\w+) =", api_text):
        lines.append(f'_Static_assert((long)VC_{name} == (long){name}, "{name} differs");')
    for name in re.findall(r"\bvc_(\w+)\(", api_text):
        is_compatible = f"__builtin_types_compatible_p(vc_{name}, __typeof__({name}))"
        lines.append(f'_Static_assert({is_compatible}, "{name} differs");')
        lines.append(f'#ifdef {name}\n_Static_assert(0, "{name} is an old ABI");\n#endif')
    argv = ["cc", "-fsyntax-only", "-w", "-D__HIP_PLATFORM_AMD__", *include_options, "-xc", "-"]
    stderr = subprocess.run(argv, input="\n".join(lines), capture_output=True, text=True).stderr
    return re.findall(r'error: (?:static assertion failed: )?"?([^"\n]*)', stderr)


def test_constants_and_signatures_match_the_vendors(tmp_path):
    PackageIndex().extract_packages(["libamdhip64-dev"], tmp_path)
    directories = [*map(fetch_headers, PACKAGES), tmp_path / "usr/include"]
    include_options = [f"-I{directory}" for directory in directories]
    assert compile_assertions(API_TEXT, include_options) == []
    # Control: a wrong value, a wrong parameter width and a superseded symbol are detected.
    wrong_text = (
        API_TEXT.replace("SUPPORTED = 124", "SUPPORTED = 123")
        .replace("uint64_t *offset", "uint32_t *offset")
        .replace("cuMemFree_v2", "cuMemFree")
    )
    assert compile_assertions(wrong_text, include_options) == [
        "CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED differs",
        "cuMemFree is an old ABI",
        "hsa_amd_portable_export_dmabuf differs",
    ]
