"""The device-independent steps for a case: applies defaults and rejects invalid combinations."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from verbs_cffi.model.case import Case
from verbs_cffi.model.host import Host
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.memory_types import MEMORY_TYPES, MemoryType
from verbs_cffi.model.units import format_size


def apply_defaults(case: Case, emulated: bool, hosts: Sequence[Host] = ()) -> Case:
    """Replaces each `auto` that does not depend on a device. `hosts` may override `memory`."""
    transport = "xrc" if case.xrc and case.transport == "rc" else case.transport
    polls_memory = case.op == "write" and case.is_echoed
    is_relaxed_by_default = not polls_memory and all(
        MEMORY_TYPES[memory].is_relaxed_by_default for memory in _list_memory_types(case, hosts)
    )
    ordering = case.relaxed_ordering
    return replace(
        case,
        transport=transport,
        xrc=case.xrc or transport == "xrc",
        new_send=case.new_send or case.transport_traits.requires_new_send,
        size=replace_auto(case.size, case.default_size),
        qps=replace_auto(case.qps, case.threads),
        flow_label=replace_auto(case.flow_label, 0),
        memory=("shared" if emulated else "host") if case.memory == "auto" else case.memory,
        relaxed_ordering=is_relaxed_by_default if ordering == "auto" else ordering,
    )


def replace_auto(value: int, default: int) -> int:
    return default if value == AUTO else value


def find_invalid_reason(case: Case, hosts: Sequence[Host] = ()) -> str | None:
    """Returns why no device can run the case, or None. Requires `apply_defaults` first."""
    validate_operation = _validate_verbs if case.uses_device else _validate_memcpy
    for memory in _list_memory_types(case, hosts):
        host_case = replace(case, memory=memory)
        for validate_keys in _validate_common_keys, validate_operation:
            if reason := next(validate_keys(host_case), None):
                return reason
    return None


def _list_memory_types(case: Case, hosts: Sequence[Host]) -> list[MemoryType]:
    memory_types = {host.memory if host.sets_memory else case.memory for host in hosts}
    return sorted(memory_types) or [case.memory]


def _validate_common_keys(case: Case) -> Iterator[str]:
    if case.qps < case.threads:
        yield f"threads={case.threads} requires one QP per thread, but qps={case.qps}"
    if case.prefetch and not case.memory_traits.is_on_demand:
        names = (name for name, traits in MEMORY_TYPES.items() if traits.is_on_demand)
        yield f"prefetch requires memory={' or '.join(names)}"
    if case.topology != "pair" and (case.loopback or not case.uses_device):
        yield f"topology={case.topology} requires several hosts, but this case runs in one process"


def _validate_memcpy(case: Case) -> Iterator[str]:
    if not case.memory_traits.supports_memcpy:
        yield f"op=memcpy uses no device, so it does not support memory={case.memory}"
    if case.bidirectional or case.rate:
        yield f"op=memcpy does not support {'rate' if case.rate else 'bidirectional'}"


def _validate_verbs(case: Case) -> Iterator[str]:
    yield from _validate_transport(case)
    if case.is_atomic and case.size != 8:
        yield f"op={case.op} requires size=8, not {format_size(case.size)}"
    if not case.is_stream:
        yield from _validate_pingpong(case)
    if case.verify == "every":
        yield from _validate_verify_every(case)
    yield from _validate_memory(case)
    if case.data_path == "mlx5dv":
        yield from _validate_mlx5dv(case)


def _validate_mlx5dv(case: Case) -> Iterator[str]:
    is_used_by_setting = {
        f"transport={case.transport}": not case.transport_traits.supports_mlx5dv,
        f"op={case.op}": case.is_atomic,
        "new_send, which selects a verbs API": case.new_send,
        "events": case.events,
        "timestamps": case.timestamps,
        # libmlx5's poll reposts an SRQ's receive that a page fault has aborted.
        f"memory={case.memory} with an SRQ": case.memory_traits.is_on_demand and case.uses_srq,
    }
    for setting, is_used in is_used_by_setting.items():
        if is_used:
            yield f"data_path=mlx5dv does not support {setting}"


def _validate_transport(case: Case) -> Iterator[str]:
    name, traits = case.transport.upper(), case.transport_traits
    if case.xrc and case.transport != "xrc":
        yield f"xrc=true requires transport=rc, not {case.transport}"
    if case.op not in traits.operations:
        yield f"{name} does not support op={case.op}"
    if case.srq and traits.srq == "never":
        yield f"{name} cannot use an SRQ"
    if case.connect == "rdma_cm" and not traits.supports_rdma_cm:
        yield f"rdma_cm does not support {name}"
    is_inline_write = case.size <= case.inline and not (case.is_send or case.is_fetch)
    if is_inline_write and not traits.supports_inline_writes:
        yield f"{name} supports inline data only for sends, not for op={case.op}"
    if case.timestamps and case.shares_send_qps:
        yield f"timestamps requires a CQ for each flow, but {name} flows share one under fan_out"


def _validate_memory(case: Case) -> Iterator[str]:
    traits = case.memory_traits
    if traits.is_on_nic and case.relaxed_ordering:
        yield f"relaxed_ordering applies to PCIe, which memory={case.memory} does not use"
    if traits.is_cpu_accessible:
        return
    if case.inline > 0:
        yield f"inline={case.inline} requires CPU-accessible memory, not memory={case.memory}"
    if case.is_echoed and not case.is_reliable:
        yield (
            f"a {case.transport.upper()} pingpong writes sequence numbers, which requires"
            f" CPU-accessible memory, not memory={case.memory}"
        )


def _validate_pingpong(case: Case) -> Iterator[str]:
    if case.bidirectional:
        yield "bidirectional requires pattern=stream; a pingpong has one message in flight"
    if case.rate:
        yield "rate requires pattern=stream; a pingpong waits for each reply"
    if case.is_fetch and case.cq_mod > 1:
        yield f"a {case.op} pingpong waits for each completion, so cq_mod must be 1"


def _validate_verify_every(case: Case) -> Iterator[str]:
    if not case.memory_traits.is_cpu_accessible:
        yield f"verify=every requires CPU-accessible memory, not memory={case.memory}"
    if case.is_stream and case.op == "write":
        yield "verify=every requires receive completions; op=write has none. Use op=write_imm"
    if case.is_stream and case.op == "write_imm" and not (case.is_reliable or case.credits):
        yield (
            f"verify=every requires credits=true on {case.transport.upper()}; otherwise a write can"
            " overwrite a message during its verification"
        )
