"""Makes the emulated GPUs available to a process that runs on a mock NIC instead of `emu0`."""

from verbs_cffi import emulator


def install_emulated_gpus(directory, gpu_count=1):
    """Returns the variables with which the vendors' library names load the emulated GPUs."""
    library_directory = directory / "gpu-libraries"
    library_directory.mkdir()
    for name in "libcuda.so.1", "libamdhip64.so":
        (library_directory / name).symlink_to(emulator.GPU_LIBRARY)
    return {"LD_LIBRARY_PATH": str(library_directory), "EMU0_GPUS": str(gpu_count)}
