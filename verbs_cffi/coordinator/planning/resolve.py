"""Resolves each `auto` of a case against its two ports, and skips what they do not support."""

from collections.abc import Iterator, Sequence
from typing import Final

from msgspec.structs import asdict, replace

from verbs_cffi import emulator
from verbs_cffi.coordinator.errors import SkipError
from verbs_cffi.coordinator.planning.validation import apply_defaults, replace_auto
from verbs_cffi.model import buffer_layout
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO
from verbs_cffi.model.port import Port
from verbs_cffi.model.units import format_size

DEFAULT_RX_DEPTH: Final = 500
DEFAULT_TX_DEPTH: Final = 128
DEFAULT_CQ_MOD: Final = 100
SIGNAL_ALL_ABOVE_BYTES: Final = 8192
MAX_VERIFY_BUFFER_BYTES: Final = 64 << 20
"""Limits the automatic queue depths under `verify: every`."""

_MAX_AUTO_INLINE_WRITE: Final = 220
_BROADCOM_VENDOR_ID: Final = 0x14E4
_KEYS_IGNORED_BY_IWARP: Final = (
    "mtu",
    "sl",
    "hop_limit",
    "flow_label",
    "pkey",
    "qp_timeout",
    "retry",
)
_DEFAULTS: Final = asdict(apply_defaults(Case(), emulated=False))


def resolve_case(case: Case, ports: Sequence[Port]) -> Case:
    """Takes a valid case with defaults. Only the run length and the placement remain `auto`."""
    for port in ports:
        _raise_first_reason(_find_missing_capabilities(case, port))
    case = _resolve_queue_depths(case, ports)
    is_iwarp = any(port.link_layer == "iWARP" for port in ports)
    credit_window = buffer_layout.get_credit_window(case, is_iwarp)
    rd_atomic = min([255, *(port.max_rd_atomic for port in ports)])
    case = replace(
        case,
        cq_mod=replace_auto(case.cq_mod, _get_default_cq_mod(case, ports, credit_window)),
        inline=replace_auto(case.inline, _get_default_inline(case, ports)),
        rd_atomic=replace_auto(case.rd_atomic, rd_atomic),
        mtu=replace_auto(case.mtu, min([4096, *(port.mtu for port in ports)])),
        connect=("rdma_cm" if is_iwarp else "direct") if case.connect == "auto" else case.connect,
    )
    if ports:
        _raise_first_reason(_find_conflicts(case, credit_window))
    for port in ports:
        _raise_first_reason(_find_exceeded_limits(case, port))
    return case


def _raise_first_reason(reasons: Iterator[str]) -> None:
    for reason in reasons:
        raise SkipError(reason)


def _resolve_queue_depths(case: Case, ports: Sequence[Port]) -> Case:
    rx_depth = min([DEFAULT_RX_DEPTH, *(_get_max_rx_depth(case, port) for port in ports)])
    preferred_tx_depth = max(DEFAULT_TX_DEPTH, case.post_list, case.cq_mod)
    tx_depth = min([preferred_tx_depth, *(_get_max_tx_depth(case, port) for port in ports)])
    if case.verify == "every":
        slot_count = MAX_VERIFY_BUFFER_BYTES // (buffer_layout.get_slot_stride(case) * case.qps)
        max_depth = max(1, slot_count, case.post_list, case.cq_mod)
        rx_depth, tx_depth = min(rx_depth, max_depth), min(tx_depth, max_depth)
    return replace(
        case,
        rx_depth=replace_auto(case.rx_depth, max(1, rx_depth)),
        tx_depth=replace_auto(case.tx_depth, max(1, tx_depth)),
    )


def _get_max_rx_depth(case: Case, port: Port) -> int:
    if case.uses_srq:
        return min(port.max_srq_depth, port.max_cq_depth)
    return _get_max_tx_depth(case, port)


def _get_max_tx_depth(case: Case, port: Port) -> int:
    """A thread's QPs share one CQ, which needs an entry for each of their requests."""
    return min(port.max_depth, port.max_cq_depth // buffer_layout.split_qps(case)[0])


def _get_max_qps(case: Case, port: Port) -> int:
    """The device's limit also covers control QPs, and both endpoints of a loopback."""
    roles = buffer_layout.get_endpoint_roles(case, is_server=True)
    available_count = port.max_qps // (1 + case.loopback) - roles.has_control_qp * case.threads
    has_two_qps = roles.is_initiator and case.transport_traits.has_separate_receive_qp
    return available_count // (1 + has_two_qps)


def _get_default_cq_mod(case: Case, ports: Sequence[Port], credit_window: int) -> int:
    if any(port.restrictions.signals_all for port in ports):
        return 1
    if case.is_stream and case.post_list > 1:
        return case.post_list
    if case.size > SIGNAL_ALL_ABOVE_BYTES or case.rate or (case.is_fetch and not case.is_stream):
        return 1
    return min(DEFAULT_CQ_MOD, case.tx_depth, credit_window or DEFAULT_CQ_MOD)


def _get_default_inline(case: Case, ports: Sequence[Port]) -> int:
    if not (case.is_echoed and case.memory_traits.is_cpu_accessible):
        return 0
    traits = case.transport_traits
    max_bytes = min([traits.max_auto_inline, *(port.restrictions.max_inline for port in ports)])
    if not case.is_send:
        max_bytes = min(max_bytes, _MAX_AUTO_INLINE_WRITE * traits.supports_inline_writes)
    return case.size if case.size <= max_bytes else 0


def _find_missing_capabilities(case: Case, port: Port) -> Iterator[str]:
    device = port.device
    yield from _find_missing_transport_features(case, port)
    if port.link_layer == "iWARP":
        yield from _find_iwarp_restrictions(case)
    if case.srq and not port.max_srq_depth:
        yield f"{device} has no SRQ"
    if case.is_atomic and "atomics" not in port.capabilities:
        yield f"{device} has no atomics"
    if case.is_fetch and not (port.max_rd_atomic or port.restrictions.max_rdma_message):
        yield f"{device} has no RDMA read"
    if case.timestamps and not port.clock_khz:
        yield f"{device} has no completion timestamps"
    for capability in case.memory_traits.required_capabilities:
        if capability not in port.capabilities:
            yield f"{device} has no {capability}"
    posts_lists = case.is_stream and case.post_list > 1
    if case.new_send and posts_lists and port.vendor_id == _BROADCOM_VENDOR_ID:
        yield f"{device}'s provider corrupts the queue when ibv_wr_* posts a list; unset new_send"
    if case.memory_traits.is_on_demand:
        yield from _find_missing_odp_operations(case, port)


def _find_missing_transport_features(case: Case, port: Port) -> Iterator[str]:
    device, restrictions = port.device, port.restrictions
    name, traits = case.transport.upper(), case.transport_traits
    if restrictions.transports and case.transport not in restrictions.transports:
        yield f"{device} has no {name}; use transport: {restrictions.transports[0]}"
    if (capability := traits.required_capability) and capability not in port.capabilities:
        profile = f"the {traits.emulator_profile} profile has it"
        remedy = profile if device == emulator.DEVICE else "--device emu0 runs it on the emulator"
        if device != emulator.DEVICE and traits.emulator_profile != "default":
            remedy += f", where {profile}"
        yield f"{device} has no {capability}; {remedy}"
    if case.op in restrictions.missing_operations:
        yield f"{device} has no RDMA {case.op.removesuffix('_imm')}"
    if case.connect == "rdma_cm" and not restrictions.supports_rdma_cm:
        yield f"{device} has no rdma_cm; use connect: direct"
    if restrictions.signals_all and case.cq_mod > 1:
        yield f"{device} signals every request, so cq_mod must be 1, not {case.cq_mod}"
    for key in _list_changed_keys(case, traits.ignored_keys):
        yield f"{key} has no effect on {name}"


def _list_changed_keys(case: Case, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if getattr(case, key) not in (AUTO, _DEFAULTS[key])]


def _find_iwarp_restrictions(case: Case) -> Iterator[str]:
    if not case.transport_traits.supports_iwarp:
        yield f"iWARP has only RC, no {case.transport.upper()}"
    if case.op in ("send_imm", "write_imm"):
        yield "iWARP has immediate data only as an extension, which verbs cannot query"
    if case.connect == "direct":
        yield "iWARP connects only through rdma_cm"
    if case.is_stream and case.is_send and not case.credits:
        yield "iWARP needs credits, since a send without a posted receive terminates the connection"
    for key in _list_changed_keys(case, _KEYS_IGNORED_BY_IWARP):
        yield f"iWARP runs over TCP, where {key} has no effect"


def _find_missing_odp_operations(case: Case, port: Port) -> Iterator[str]:
    operations = ["ATOMIC" if case.is_atomic else case.op.removesuffix("_imm").upper()]
    if case.is_send:
        operations.append("SRQ_RECV" if case.uses_srq else "RECV")
    for operation in operations:
        if operation not in port.odp.get(case.transport, ()):
            yield f"{port.device} has no on-demand paging for {case.transport.upper()} {operation}"


def _find_conflicts(case: Case, credit_window: int) -> Iterator[str]:
    """Finds resolved values that are incompatible with each other."""
    post_list = case.post_list if case.is_stream else 1
    for key, value in ("post_list", post_list), ("cq_mod", case.cq_mod):
        if value > case.tx_depth:
            yield f"{key}={value} exceeds tx_depth={case.tx_depth}"
        if credit_window and value > credit_window:
            yield f"{key}={value} exceeds the credit window of {credit_window} receives per QP"
    if credit_window and case.srq and case.rx_depth < buffer_layout.split_qps(case)[0]:
        yield f"rx_depth={case.rx_depth} gives some QPs of the SRQ no credit"
    if case.transport_traits.is_single_packet and case.size > case.mtu:
        yield (
            f"a {case.transport.upper()} message is one packet, and {case.size} bytes is above the"
            f" MTU of {case.mtu}"
        )


def _find_exceeded_limits(case: Case, port: Port) -> Iterator[str]:
    server_roles = buffer_layout.get_endpoint_roles(case, is_server=True)
    max_rdma_message = None if case.is_send else port.restrictions.max_rdma_message
    limits = [
        ("size", case.size, max_rdma_message or port.max_message),
        ("inline", case.inline, port.restrictions.max_inline),
        ("mtu", case.mtu, port.mtu),
        ("qps", case.qps, _get_max_qps(case, port)),
        ("tx_depth", case.tx_depth, _get_max_tx_depth(case, port)),
        ("rx_depth", case.rx_depth * server_roles.has_receive_queue, _get_max_rx_depth(case, port)),
        ("rd_atomic", case.rd_atomic, port.max_rd_atomic),
    ]
    for key, value, maximum in limits:
        if value > maximum:
            yield f"{key}={value} exceeds {port.device}'s limit of {maximum} for this case"
    sizes = [buffer_layout.count_buffer_bytes(case, is_server) for is_server in (True, False)]
    required_bytes = sum(sizes) if case.loopback else max(sizes)
    if case.memory_traits.is_on_nic and required_bytes > port.device_memory_bytes:
        yield (
            f"the buffers need {format_size(required_bytes)}, and {port.device} has"
            f" {format_size(port.device_memory_bytes)} of on-card memory"
        )
