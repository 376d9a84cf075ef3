"""Classification of port counters, whose names depend on the driver."""

from collections.abc import Mapping
from typing import Final, Literal
lazy import re

type CounterCategory = Literal["RNR", "pause", "congestion", "retransmits", "FEC", "PCIe", "drops"]

# The first matching pattern determines the category.
_CATEGORY_PATTERNS: Final[dict[CounterCategory, str]] = {
    "RNR": r"rnr|out_of_buffer",
    "pause": r"pause|pfc|xoff",
    "congestion": r"cnp|ecn|xmit_wait|prio\d_marked",
    "retransmits": r"retrans|retry|retries|seq_err|out_of_seq|ack_timeout|dup(licate)?_req|nak|oos",
    # Corrected errors are normal on a healthy link, and delay no packet.
    "FEC": r"fec_uncorr|pcs_symbol_err",
    "PCIe": r"pci_stalled",
    "drops": r"drop|discard|rcv_errors|symbol_error|icrc|crc_errors|link_down|overrun",
}

# One lost packet increments several counters: the responder's, the requester's, and totals. Within
# each driver, these requester counters count disjoint events.
_DISJOINT_RETRANSMIT_COUNTERS: Final = frozenset(
    {
        *("local_ack_timeout_err", "packet_seq_err", "implied_nak_seq_err"),  # mlx5, bnxt_re
        "roce_adp_retrans",  # mlx5
        *("to_retransmits", "seq_err_naks_rcvd"),  # older bnxt_re
        "completer_retry_err",  # rxe
        "retrans_pkts",  # efa
        *("RetransSegs", "ip4RetransSegs", "ip6RetransSegs"),  # irdma, cxgb4
    }
)


def classify_counter(name: str) -> CounterCategory | None:
    """Returns None for a counter that indicates no problem, such as a packet count."""
    for category, pattern in _CATEGORY_PATTERNS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return category
    return None


def count_retransmits(deltas: Mapping[str, int]) -> int:
    """Returns the number of retransmit events in `deltas`, the sums over both endpoints' ports.

    If only other retransmit counters increased, as with an unknown driver, the largest counts.
    """
    counts = {
        name: delta for name, delta in deltas.items() if classify_counter(name) == "retransmits"
    }
    disjoint_count = sum(counts[name] for name in counts.keys() & _DISJOINT_RETRANSMIT_COUNTERS)
    return disjoint_count or max(counts.values(), default=0)


def has_retransmits_or_congestion(deltas: Mapping[str, int]) -> bool:
    return any(
        delta > 0 and classify_counter(name) in ("retransmits", "congestion", "pause")
        for name, delta in deltas.items()
    )
