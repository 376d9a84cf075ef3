"""perftest's flags and the scenario keys that they match, and the command line for a case."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from verbs_cffi.compat.perftest.gpu_flags import build_gpu_arguments
from verbs_cffi.model.case import Case
from verbs_cffi.model.keys import AUTO, get_declared_keys
from verbs_cffi.model.units import format_key


class Flag(NamedTuple):
    short: str
    long: str
    key: str = ""
    """The scenario key that it sets, if it maps to exactly one."""
    switch_value: Any = None
    """The value that a switch sets the key to; None if the flag's argument is the value."""
    condition: str = ""
    """The property of Case that must be true for perftest to accept and use the flag."""
    maximum: int | None = None

    @property
    def name(self) -> str:
        """The long name without the `=` that marks a flag with an argument."""
        return self.long.removesuffix("=")

    @property
    def takes_argument(self) -> bool:
        return self.long.endswith("=")

    def __str__(self) -> str:
        return f"-{self.short}" if self.short else f"--{self.name}"


KEYED_FLAGS: Final = (
    Flag("c", "connection=", "transport"),
    Flag("", "write_with_imm", "op", "write_imm"),
    Flag("", "send_with_imm", "op", "send_imm"),
    Flag("s", "size=", "size", maximum=2**31 - 1),
    Flag("n", "iters=", "iters", maximum=10**8),
    Flag("D", "duration=", "duration"),
    Flag("t", "tx-depth=", "tx_depth", condition="is_stream", maximum=15_000),
    Flag("r", "rx-depth=", "rx_depth", condition="uses_receives", maximum=16_384),
    Flag("l", "post_list=", "post_list", condition="is_stream"),
    Flag("Q", "cq-mod=", "cq_mod", condition="is_stream", maximum=1024),
    Flag("I", "inline_size=", "inline", maximum=1024),
    Flag("o", "outs=", "rd_atomic", condition="is_fetch"),
    Flag("q", "qp=", "qps", condition="is_stream", maximum=16_384),
    Flag("b", "bidirectional", "bidirectional", True),
    Flag("e", "events", "events", True),
    Flag("", "use-srq", "srq", True, condition="is_send"),
    Flag("", "use_old_post_send", "new_send", False),
    Flag("", "odp", "memory", "odp"),
    Flag("", "use_hugepages", "memory", "hugepages"),
    Flag("", "disable_pcie_relaxed", "relaxed_ordering", False),
    Flag("R", "rdma_cm", "connect", "rdma_cm"),
    Flag("d", "ib-dev=", "device"),
    Flag("i", "ib-port=", "ib_port"),
    Flag("x", "gid-index=", "gid"),
    Flag("", "pin_cores=", "cpu"),
    Flag("m", "mtu=", "mtu"),
    Flag("S", "sl=", "sl"),
    Flag("", "tclass=", "traffic_class"),
    Flag("T", "tos=", "traffic_class"),
    Flag("", "flow_label=", "flow_label"),
    Flag("u", "qp-timeout=", "qp_timeout"),
    Flag("", "retry_count=", "retry"),
)


def _build_flags(names: str) -> tuple[Flag, ...]:
    """Reads `s/size= odp`: an optional letter, the long name, and `=` if it takes an argument."""
    parts = (name.rpartition("/") for name in names.split())
    return tuple(Flag(short, long) for short, _, long in parts)


COMBINED_FLAGS: Final = _build_flags(
    "a/all A/atomic_type= w/limit_bw= y/limit_msgrate= report_gbits rate_limit= rate_units="
    " perform_warm_up data_validation run_infinitely no_enhanced_reorder no_ddp use_cuda="
    " use_cuda_bus_id= use_cuda_dmabuf use_data_direct use_rocm= use_rocm_dmabuf"
)
"""Flags that are translated, but not as one key with the same value."""

IGNORED_FLAGS: Final = {
    "it only affects perftest's own output": _build_flags(
        "F/CPU-freq N/noPeak C/report-cycles H/report-histogram U/report-unsorted h/help V/version"
        " W/report-counters= report-both report-per-port output= cpu_util out_json out_json_file="
        " data_validation_debug report-histogrm"
    ),
    "the runner starts and connects both endpoints itself": _build_flags(
        "p/port= z/comm_rdma_cm com_rdma_cm dont_xchg_versions ipv6 ipv6-addr bind_source_ip="
        " wait_destroy="
    ),
    "the whole duration is measured, after a warm-up": _build_flags("f/margin="),
    "the client always sends; swap the hosts": _build_flags("reversed"),
    "set pkey to the partition key itself, not its index": _build_flags("pkey_index="),
    "set cpu to the node's cores; the default is the NIC's node": _build_flags(
        "numa_node= disable_numa"
    ),
    "list each port as a host of its own": _build_flags("O/dualport"),
    "rate is paced in software, message by message": _build_flags(
        "rate_limit_type= burst_size= typical_pkt_size= latency_gap="
    ),
    "multicast is not supported": _build_flags("g/mcg M/MGID= connectionless"),
    "gpu_registration=data_direct implies it, and no other value uses it": _build_flags(
        "use_cuda_pcie_mapping"
    ),
    "the only accelerator memory is cuda and rocm device memory, which no kernel accesses": (
        _build_flags(
            "cuda_mem_type= use_musa= use_musa_bus_id= use_musa_dmabuf use_musa_pcie_mapping"
            " use_neuron= use_neuron_dmabuf use_hl= use_mlu= use_mlu_dmabuf use_opencl="
            " opencl_platform_id= use_ib_dm_dmabuf= gpu_touch="
        )
    ),
    "it is for raw Ethernet, which is not supported": _build_flags(
        "L/hop_limit= B/source_mac= E/dest_mac= J/dest_ip= j/source_ip= K/dest_port= k/source_port="
        " Y/ethertype= Z/server P/client v/mac_fwd G/use_rss remote_mac= local_mac= remote_ip="
        " local_ip= remote_port= local_port= tcp raw_ipv6 promiscuous sniffer raw_mcast flows="
        " flows_burst= reply_every= vlan_en vlan_pcp="
    ),
    "no key matches it": _build_flags(
        "X/vector= force-link= dlid= no_lock use-null-mr mr_per_qp mmap= mmap-offset= inline_recv="
        " payload_file_path= recv_post_list= cqe_poll= disable_dynamic_polling use_ooo"
        " unsolicited_write congest_type= tph_mem= cpu_id= ph= sig_offload"
        " aes_xts encrypt_on_tx sig_before aes_block_size= kek_path= credentials_path="
        " data_enc_keys_number= data_enc_key_app_path= log_dci_streams= log_active_dci_streams="
    ),
}
"""The other flags, grouped by the reason why they are not translated."""

ATOMICS: Final = {"FETCH_AND_ADD": "fetch_add", "CMP_AND_SWAP": "cmp_swap"}
_MEMORY_TYPES: Final = {"auto", "host", "shared"} | {
    flag.switch_value for flag in KEYED_FLAGS if flag.key == "memory"
}


class NoEquivalentError(Exception):
    """perftest cannot measure the case; the message gives the reason."""


def build_perftest_argv(case: Case, pkey_index: int = 0) -> list[str]:
    """Returns the command for one endpoint of a resolved case, without the server's address.

    `case` must have that endpoint's device, ib_port, gid and cpu. A key that is `auto` gets
    perftest's default, so use `cpu: auto` for releases without --pin_cores. `pkey_index` is the
    index of `case.pkey` in that endpoint's table.
    """
    if reason := next(_iter_unsupported_reasons(case), None):
        raise NoEquivalentError(f"perftest {reason}")
    verb = "atomic" if case.is_atomic else case.op.removesuffix("_imm")
    argv = [f"ib_{verb}_{'bw' if case.is_stream else 'lat'}"]
    argv += [
        argument
        for atomic_type, op in ATOMICS.items()
        if op == case.op
        for argument in ("-A", atomic_type)
    ]
    for flag in KEYED_FLAGS:
        if _is_applicable(flag, case):
            argv += _format_flag(flag, getattr(case, flag.key))
    argv += build_gpu_arguments(case)
    if pkey_index and case.connect != "rdma_cm":  # rdma_cm takes the partition from the address
        argv.append(f"--pkey_index={pkey_index}")
    return argv


def _is_applicable(flag: Flag, case: Case) -> bool:
    if flag.condition and not getattr(case, flag.condition):
        return False
    if flag.key in case.transport_traits.ignored_keys:
        return False
    if flag.key == "traffic_class":
        return (flag.name == "tos") == (case.connect == "rdma_cm")
    superseded = {"iters": case.duration, "inline": case.is_fetch, "size": case.is_atomic}
    return not superseded.get(flag.key)


def _format_flag(flag: Flag, value: Any) -> list[str]:
    if not flag.takes_argument:
        return [str(flag)] if value == flag.switch_value else []
    # Older releases lack some flags, so none is passed only to repeat a default that both share.
    if value in (AUTO, get_declared_keys(Case)[flag.key].default) or (flag.key, value) == (
        "flow_label",
        0,
    ):
        return []
    if flag.maximum is not None and value > flag.maximum:
        raise NoEquivalentError(f"perftest takes {flag.key} up to {flag.maximum}")
    if flag.key == "transport":
        return [str(flag), value.upper()]
    return [str(flag), str(int(value) if flag.key == "duration" else value)]


def _iter_unsupported_reasons(case: Case) -> Iterator[str]:
    unsupported = {
        "op": not case.uses_device,
        "duration": case.runs_forever,
        "threads": case.threads > 1,
        "topology": case.topology != "pair",
        "loopback": case.loopback,
        "timestamps": case.timestamps,
        "memory": case.memory not in _MEMORY_TYPES and not case.memory_traits.is_on_gpu,
        "prefetch": case.prefetch,
        "verify": case.verify == "every",
        "hop_limit": case.hop_limit not in (64, 255),
    }
    for name in (name for name, is_unsupported in unsupported.items() if is_unsupported):
        yield f"has no equivalent of {name}: {format_key(name, getattr(case, name))}"
    has_fixed_iters = case.duration is None and case.iters != AUTO
    is_batched = case.is_stream and case.post_list > 1
    rules = {
        "limits a rate in bursts, not as a uniform offered load": case.rate is not None,
        "takes a GID by its index": isinstance(case.gid, str),
        "runs at least 5 iterations": has_fixed_iters and case.iters < 5,
        "runs for whole seconds": (case.duration_seconds or 0) % 1 > 0,
        "measures latency on one QP, one way": not case.is_stream
        and (case.qps > 1 or case.bidirectional),
        "cannot poll GPU memory; use op=write_imm": case.memory_traits.is_on_gpu
        and case.op == "write"
        and case.is_echoed,
        "cannot wait on events in a timed run": case.events and case.duration is not None,
        "cannot wait on events for plain writes": case.events and case.op == "write",
        "has an SRQ only for sends": case.srq
        and case.op == "write_imm"
        and case.transport_traits.srq != "always",
        "needs a receive in the SRQ for each QP": case.uses_srq
        and case.is_send
        and AUTO < case.rx_depth < case.qps,
        "uses rdma_cm only for RC and UD": case.connect == "rdma_cm"
        and case.transport not in ("rc", "ud"),
        "needs iters to be a multiple of post_list": is_batched
        and has_fixed_iters
        and case.iters % case.post_list > 0,
        "needs post_list to be a multiple of cq_mod": is_batched
        and case.post_list % case.cq_mod > 0,
    }
    yield from (reason for reason, is_violated in rules.items() if is_violated)
