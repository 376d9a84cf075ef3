"""Where an endpoint runs: its host, launcher and device."""

from typing import Annotated, Any, Final

from verbs_cffi.model.keys import AUTO, FrozenStruct, declare_key
from verbs_cffi.model.memory_types import GpuRegistration, MemoryType

LAUNCHER_KEYS: Final = ("ssh", "slurm", "command")
"""The keys of `Host` that select a launcher. A host sets at most one."""


class EmulatedLink(FrozenStruct, frozen=True, kw_only=True):
    """The emulator's link."""

    rate: Annotated[
        float | None,
        declare_key("Payload rate in each direction; unpaced if none.", unit="bit/s", minimum=1e3),
    ] = None
    delay: Annotated[
        float, declare_key("One-way delay.", unit="seconds", minimum=0, maximum=10)
    ] = 0.0
    loss: Annotated[
        float, declare_key("Fraction of packets lost.", unit="fraction", minimum=0, maximum=1)
    ] = 0.0
    profile: Annotated[str | None, declare_key("The device profile to emulate.")] = None
    gpus: Annotated[int, declare_key("Emulated GPUs of the host.", minimum=0, maximum=16)] = 0


class Placement(FrozenStruct, frozen=True, kw_only=True):
    """Keys for a scenario or for one host. A host's value overrides the scenario's."""

    device: Annotated[str, declare_key("RDMA device. auto: the first with an active port.")] = (
        "auto"
    )
    ib_port: Annotated[
        int, declare_key("Port. auto: the first active one.", minimum=1, maximum=255)
    ] = AUTO
    gid: Annotated[
        int | str,
        declare_key(
            "GID index or address. auto: on RoCE the best type that both endpoints have (v2"
            " before v1, global before link-local); on InfiniBand none unless the port needs one.",
            unit="gid",
            minimum=0,
            maximum=255,
        ),
    ] = AUTO
    cpu: Annotated[
        str, declare_key("A core, or a set such as 0-3. auto: the NIC's NUMA node.", unit="cpus")
    ] = "auto"
    memory: Annotated[
        MemoryType,
        declare_key(
            "Buffer memory type; nic is on-card memory, and cuda and rocm are GPU memory. auto:"
            " host; shared on the emulator."
        ),
    ] = "auto"
    gpu: Annotated[
        int | str,
        declare_key(
            "GPU of cuda or rocm memory. auto: the nearest to the NIC on PCIe.",
            unit="gpu",
            minimum=0,
            maximum=255,
        ),
    ] = AUTO
    gpu_registration: Annotated[
        GpuRegistration,
        declare_key(
            "How GPU memory is registered. auto: the first that works of data_direct, dmabuf and"
            " peermem."
        ),
    ] = "auto"
    emulator: Annotated[
        EmulatedLink | None, declare_key("Run on the emulator, over a link with these settings.")
    ] = None


class Host(Placement, frozen=True, kw_only=True):
    """One worker. Without one of LAUNCHER_KEYS it runs on this machine."""

    name: str
    ssh: Annotated[str | None, declare_key("OpenSSH destination; {name} is the host's name.")] = (
        None
    )
    slurm: Annotated[str | None, declare_key("A node of the current Slurm allocation.")] = None
    command: Annotated[
        tuple[str, ...], declare_key("Arguments put before the worker's command line to launch it.")
    ] = ()
    python: Annotated[
        str | None, declare_key("Path of the Python on that host that has this package.")
    ] = None
    env: Annotated[dict[str, str], declare_key("Environment variables for the worker.")] = {}
    explicit_default_keys: tuple[str, ...] = ()
    """Keys that the host sets explicitly to their default values."""

    @property
    def overrides(self) -> dict[str, Any]:
        """The keys that override a scenario's. Link keys are dotted, as in `emulator.rate`."""
        overrides = _get_explicit_keys(self, _DEFAULT_PLACEMENT, "", self.explicit_default_keys)
        if self.emulator:
            del overrides["emulator"]
            overrides |= _get_explicit_keys(
                self.emulator, EmulatedLink(), "emulator.", self.explicit_default_keys
            )
        return overrides

    @property
    def sets_memory(self) -> bool:
        return self.memory != "auto" or "memory" in self.explicit_default_keys

    @property
    def launcher_key(self) -> str | None:
        """The entry of LAUNCHER_KEYS that this host sets, or None if the host is local."""
        return next((key for key in LAUNCHER_KEYS if getattr(self, key)), None)

    @property
    def is_local(self) -> bool:
        return self.launcher_key is None


LOCAL_PAIR = (Host(name="server"), Host(name="client"))
_DEFAULT_PLACEMENT = Placement()


def _get_explicit_keys(
    struct: FrozenStruct, default: FrozenStruct, prefix: str, explicit_defaults: tuple[str, ...]
) -> dict[str, Any]:
    values = ((name, getattr(struct, name)) for name in default.__struct_fields__)
    return {
        prefix + name: value
        for name, value in values
        if value != getattr(default, name) or prefix + name in explicit_defaults
    }


def parse_cpu_list(cpu_list: str) -> list[int]:
    """Expands a CPU list in the kernel's notation, such as `0-3,8`."""
    ranges = (item.partition("-") for item in cpu_list.split(","))
    return [cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)]
