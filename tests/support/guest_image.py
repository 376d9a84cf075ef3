"""Builds and caches each guest's kernel and initramfs from kernel packages.

As a program, builds the named images. GUEST_KERNEL overrides the distribution's kernel package.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.guest_packages import PackageIndex, fetch_debian_index, run_tool
from tests.support.guest_siw import build_siw_module

GUEST_FILES_DIRECTORY = Path(__file__).with_name("guest_files")
BOOT_MODULES = (
    *("virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "overlay"),
    *("veth", "rdma_ucm"),
)
ON_DEMAND_MODULES = ("dummy", "sch_netem", "nf_tables", "nft_numgen")
CRC_MODULES = ("crc32_generic", "crc32c_generic")  # recent kernels need and have neither
DECOMPRESSORS = {".xz": ["unxz"], ".zst": ["unzstd", "--rm", "-q"]}
KERNEL_DEPENDENCY_PATTERN = r"linux-(?:image|base|binary|modules|modules-extra)-\d\S+"


class ImageSpec(NamedTuple):
    driver: str
    """The type in `rdma link add`, and the prefix of the device names."""
    driver_module: str
    debian_suite: str | None = None
    """The suite that provides the kernel. None selects the distribution's own kernel."""


IMAGES = {
    "rxe": ImageSpec("rxe", "rdma_rxe"),
    "odp": ImageSpec("rxe", "rdma_rxe", "trixie-backports"),
    "siw": ImageSpec("siw", "siw"),
}


def get_kernel_package(spec):
    if spec.debian_suite:
        return "linux-image-amd64"
    ubuntu_codename = platform.freedesktop_os_release().get("UBUNTU_CODENAME")
    return os.environ.get(
        "GUEST_KERNEL", "linux-image-generic" if ubuntu_codename else "linux-image-amd64"
    )


def unpack_kernel(spec, package_root):
    """Extracts the kernel and BusyBox under `package_root`, and returns the kernel release."""
    index = PackageIndex()
    index.extract_packages(["busybox-static"], package_root)
    if spec.debian_suite:
        index = fetch_debian_index(spec.debian_suite, package_root / "apt")
    packages = index.find_dependencies(get_kernel_package(spec), KERNEL_DEPENDENCY_PATTERN)
    index.extract_packages(packages, package_root)
    for directory in ("bin", "lib"):
        if not (package_root / directory).exists():
            (package_root / directory).symlink_to(f"usr/{directory}")
    (modules,) = (package_root / "lib/modules").iterdir()
    if spec.driver == "siw" and not has_module(modules, "siw"):
        build_siw_module(index, modules.name, package_root / "build", modules / "kernel")
    run_tool("depmod", "-b", package_root, modules.name)
    return modules.name


def has_module(modules_directory, name):
    return any(modules_directory.rglob(f"{name}.ko*"))


def copy_modules(spec, package_root, release, initramfs_root):
    """Copies the modules and their dependencies, and lists in /modules those that init loads."""
    source, directory = (root / "lib/modules" / release for root in (package_root, initramfs_root))
    directory.mkdir(parents=True)
    for index_file in ("modules.order", "modules.builtin", "modules.builtin.modinfo"):
        shutil.copy(source / index_file, directory)
    crc_modules = [name for name in CRC_MODULES if has_module(source, name)]
    boot_modules = [*BOOT_MODULES, *crc_modules, spec.driver_module]
    modprobe = ["modprobe", "-C", os.devnull, "-d", package_root, "-S", release]
    listing = run_tool(*modprobe, "-a", "--show-depends", *boot_modules, *ON_DEMAND_MODULES)
    for module in set(re.findall(r"insmod (.+\.ko\S*)", listing)):
        module_path = Path(shutil.copy(module, directory))
        if module_path.suffix in DECOMPRESSORS:
            run_tool(*DECOMPRESSORS[module_path.suffix], module_path)
    run_tool("depmod", "-b", initramfs_root, release)
    (initramfs_root / "modules").write_text(" ".join(boot_modules))


def find_kernel_file(package_root, release):
    candidates = (f"boot/vmlinuz-{release}", f"lib/modules/{release}/vmlinuz")
    return next(path for name in candidates if (path := package_root / name).is_file())


def create_initramfs(initramfs_root):
    """Returns `initramfs_root` as a cpio archive. The kernel accepts concatenated archives."""
    names = b"\0".join(
        bytes(path.relative_to(initramfs_root)) for path in sorted(initramfs_root.rglob("*"))
    )
    cpio = ["cpio", "--quiet", "--create", "--null", "--format=newc", "--owner=0:0"]
    return subprocess.check_output(cpio, input=names, cwd=initramfs_root)


def build_image(spec, image_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        package_root = Path(temporary_directory)
        initramfs_root = package_root / "initramfs"
        release = unpack_kernel(spec, package_root)
        copy_modules(spec, package_root, release, initramfs_root)
        for directory in ("bin", "sbin", "dev", "proc", "sys", "host", "scratch", "guest"):
            (initramfs_root / directory).mkdir()
        shutil.copy(package_root / "bin/busybox", initramfs_root / "bin")
        (initramfs_root / "sbin/modprobe").symlink_to("../bin/busybox")
        partial_image = image_directory.with_suffix(".partial")
        partial_image.mkdir(exist_ok=True)
        shutil.copy(find_kernel_file(package_root, release), partial_image / "vmlinuz")
        (partial_image / "initramfs").write_bytes(create_initramfs(initramfs_root))
        partial_image.rename(image_directory)


def get_cached_image(name):
    """Returns the directory that contains `vmlinuz` and `initramfs` for `IMAGES[name]`."""
    cache_directory = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verbs-cffi-guest"
    )
    cache_directory.mkdir(parents=True, exist_ok=True)
    spec = IMAGES[name]
    inputs = spec, get_kernel_package(spec), BOOT_MODULES, ON_DEMAND_MODULES, CRC_MODULES
    inputs_digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    image_directory = cache_directory / f"{name}-{inputs_digest[:8]}"
    with (cache_directory / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image_directory.exists():
            build_image(spec, image_directory)
    return image_directory


if __name__ == "__main__":
    for image_name in sys.argv[1:] or IMAGES:
        get_cached_image(image_name)
