"""Environment variables that run a process on `emu0`, the software verbs device."""

import re
from collections.abc import Mapping
from pathlib import Path

DEVICE = "emu0"
PROFILES = ("default", "null", "nvidia-ib", "nvidia-roce", "broadcom", "intel", "iwarp", "efa")
LIBRARY = Path(__file__).with_name("libemu0.so")
GPU_LIBRARY = LIBRARY.with_name("libemu0gpu.so")


def build_preload_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of `env` in which `emu0` is the only RDMA device."""
    if not LIBRARY.exists():
        raise FileNotFoundError(f"{LIBRARY} is not built; run scripts/setup")
    result = dict(env)
    library = str(LIBRARY)
    if " " in library:  # the loader splits LD_PRELOAD at spaces, but not its search path
        library = LIBRARY.name
        directories = [str(LIBRARY.parent), env.get("LD_LIBRARY_PATH", "")]
        result["LD_LIBRARY_PATH"] = ":".join(filter(None, directories))
    entries = _list_preloaded_libraries(env)
    other_entries = [entry for entry in entries if Path(entry).name != LIBRARY.name]
    ordered_entries = sorted([library, *other_entries], key=lambda entry: not _is_asan(entry))
    result["LD_PRELOAD"] = ":".join(ordered_entries)
    return result


def is_preloaded(env: Mapping[str, str]) -> bool:
    return any(Path(entry).name == LIBRARY.name for entry in _list_preloaded_libraries(env))


def build_link_environment(
    rate: float | None,
    delay: float,
    loss: float,
    profile: str | None,
    seed: int = 1,
    gpu_count: int = 0,
) -> dict[str, str]:
    """Returns the variables that configure the next context opened on `emu0`.

    `rate` is in bit/s (None: unpaced), `delay` is one way in seconds, and `loss` is the fraction of
    packets dropped. Every variable is always present, so the result replaces earlier settings.
    """
    if profile is not None and profile not in PROFILES:
        raise ValueError(f"unknown emulator profile {profile!r}; choose from {', '.join(PROFILES)}")
    if rate is not None and not 1 <= rate <= 1e15:
        raise ValueError(f"the emulator's rate must be from 1 bit/s to 1000 Tbit/s, not {rate}")
    if not 0 <= delay <= 3600:
        raise ValueError(f"the emulator's delay must be from 0 to 3600 s, not {delay}")
    if not 0 <= loss <= 1:
        raise ValueError(f"the emulator's loss must be from 0 to 1, not {loss}")
    return {
        "EMU0_RATE_BPS": str(round(rate or 0)),
        "EMU0_DELAY_NS": str(round(delay * 1e9)),
        "EMU0_LOSS_PPB": str(round(loss * 1e9)),
        "EMU0_PROFILE": profile or "default",
        "EMU0_SEED": str(seed % 2**64),
        "EMU0_GPUS": str(gpu_count),
    }


def _list_preloaded_libraries(env: Mapping[str, str]) -> list[str]:
    return re.findall(r"[^\s:]+", env.get("LD_PRELOAD", ""))


def _is_asan(entry: str) -> bool:
    """AddressSanitizer's runtime refuses to start unless it is loaded first."""
    return Path(entry).name.startswith(("libasan", "libclang_rt.asan"))
