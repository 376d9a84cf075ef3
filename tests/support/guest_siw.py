"""Builds the software iWARP driver, which Debian's kernels omit, from the kernel source package."""

import os
import shutil

from tests.support.guest_packages import run_tool

SOURCE_DIRECTORY = "drivers/infiniband/sw/siw"
BUILD_DEPENDENCY_PATTERN = r"linux-(?:headers|kbuild)-\d\S+"


def build_siw_module(index, release, build_root, output_directory):
    """Writes siw.ko for kernel `release` to `output_directory`."""
    source_package = "linux-source-" + ".".join(release.split(".")[:2])
    packages = index.find_dependencies(f"linux-headers-{release}", BUILD_DEPENDENCY_PATTERN)
    build_root.mkdir()
    index.extract_packages([source_package, *packages], build_root)
    sources = build_root / "usr/src"
    # --occurrence stops the decompression at the end of the directory.
    member = f"{source_package}/{SOURCE_DIRECTORY}"
    run_tool("tar", "--occurrence", "-xf", f"{source_package}.tar.xz", member, cwd=sources)
    headers = sources / f"linux-headers-{release}"
    makefile = headers / "Makefile"  # includes the common headers' Makefile by its installed path
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{sources}/"))
    variables = [f"M={sources / member}", "CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES="]
    run_tool("make", f"-j{os.process_cpu_count()}", "-C", headers, *variables, "modules")
    shutil.copy(sources / member / "siw.ko", output_directory)
