"""Generates valid combinations of all keys, with non-aligned sizes and counts; checks the rows."""

import json
import random
from collections import defaultdict

from tests.faults.oracle import FETCH_OPS, RELIABLE_TRANSPORTS, find_row_violations
from tests.support.runs import run_scenario

SEND_OPS = ("send", "send_imm")
OPS_BY_TRANSPORT = {"ud": SEND_OPS, "uc": (*SEND_OPS, "write", "write_imm")}
ALL_OPS = (*OPS_BY_TRANSPORT["uc"], *FETCH_OPS)
SIZES = (1, 2, 3, 4, 5, 7, 9, 63, 64, 65, 187, 189, 237, 255, 257, 1023, 1025, 4095, 4096)
LARGE_SIZES = (4097, 8193, 65537, 300_007)
ITERATION_COUNTS = (1, 2, 3, 5, 7, 13, 63, 64, 65, 101, 127, 129, 257, 499, 501, 1009)
DEPTHS = (1, 2, 3, 5, 7, 17, 63, 65, 129, 511)
HOSTS = ("a", "b", "c")
PAIR_COUNT_BY_TOPOLOGY = {"pair": 1, "all_pairs": 1, "incast": 2, "fan_out": 2, "ring": 3}
"""The number of concurrent pairs with three hosts."""
INDEPENDENT_KEYS = {
    "new_send": [True],
    "events": [True],
    "timestamps": [True],
    "relaxed_ordering": [True, False],
    "rd_atomic": [1, 3, 16],
    "sl": [1, 15],
    "traffic_class": [1, 255],
    "hop_limit": [1, 255],
    "flow_label": [1, 0xFFFFF],
    "pkey": [0xFFFF],
    "ib_port": [1],
    "gid": [0],
    "qp_timeout": [8, 13],
    "retry": [6, 7],
}


class RandomCase(dict):
    """A generated case. Each `_add_*` method adds keys that are valid with the earlier ones."""

    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._add_traffic_keys()
        self._add_parallelism_keys()
        self._add_length_keys()
        self._add_queue_keys()
        self._add_memory_keys()
        self._add_link_keys()
        for key, values in INDEPENDENT_KEYS.items():
            self._sample_key(0.25, key, values)
        if self.get("connect") == "rdma_cm":  # rdma_cm selects the route
            for key in ("gid", "traffic_class", "hop_limit", "flow_label"):
                self.pop(key, None)
        if self.get("memory") == "nic":
            self.pop("relaxed_ordering", None)
        if self.pop("xrc", False):
            self.update(transport="rc", xrc=True)

    def _sample_key(self, probability, key, values):
        """Sets `key` to one of `values` with `probability`, and returns its current value."""
        if self._rng.random() < probability and values:
            self[key] = self._rng.choice(values)
        return self.get(key)

    def _add_traffic_keys(self):
        transport = self._sample_key(1, "transport", ["rc", "uc", "ud", "xrc"])
        self._sample_key(0.3 * (transport == "xrc"), "xrc", [True])
        self._is_stream = (
            self._sample_key(1, "pattern", ["stream", "stream", "pingpong"]) == "stream"
        )
        self._sample_key(1, "op", OPS_BY_TRANSPORT.get(transport, ALL_OPS))
        op = self._sample_key(0.02, "op", ["memcpy"])
        self._is_memcpy, self._is_reliable = op == "memcpy", transport in RELIABLE_TRANSPORTS
        if op in ("fetch_add", "cmp_swap"):
            self["size"] = 8
        else:
            self._sample_key(1, "size", SIZES + LARGE_SIZES * (transport != "ud"))
        min_mtu = self["size"] if transport == "ud" else 0
        self._sample_key(0.2, "mtu", [mtu for mtu in (256, 1024, 4096) if mtu >= min_mtu])
        self._sample_key(0.3 * (transport != "uc"), "connect", ["direct", "rdma_cm", "rdma_cm"])

    def _add_parallelism_keys(self):
        threads = self._sample_key(0.12, "threads", [2, 3]) or 1
        self._sample_key(0.4, "qps", [qps for qps in (1, 2, 3, 5, 7) if qps >= threads])
        self._sample_key(0.3 * (self["transport"] != "uc"), "srq", [True])
        if not self._is_memcpy:
            self._sample_key(0.3 * self._is_stream, "bidirectional", [True])
            if not self._sample_key(0.12, "loopback", [True]):
                self._sample_key(0.1, "topology", list(PAIR_COUNT_BY_TOPOLOGY))

    def _add_length_keys(self):
        self._sample_key(1, "repeat", [1, 2, 3])
        self._sample_key(0.7, "warmup", [0, 1, 3, 67])
        if not self._sample_key(0.08, "duration", ["3ms"]):
            self._sample_key(
                0.95,
                "iters",
                [count for count in ITERATION_COUNTS if count * self["size"] < 4 << 20],
            )
        if self._is_stream and not self._is_memcpy:
            self._sample_key(0.12, "rate", ["170000/s", "3M/s", "7Gbit/s"])
            self._sample_key(0.25 * (not self._is_reliable), "credits", [False])

    def _add_queue_keys(self):
        qps = self.get("qps", self.get("threads", 1))
        depths = [depth for depth in DEPTHS if depth * self["size"] * qps < 8 << 20]
        uses_credits = self._is_stream and not self._is_reliable and self.get("credits", True)
        qps_per_srq = qps if uses_credits and self.get("srq") else 1
        rx_depth = (
            self._sample_key(0.6, "rx_depth", [depth for depth in depths if depth >= qps_per_srq])
            or 500
        )
        max_outstanding = self._sample_key(0.6, "tx_depth", depths) or 128
        max_outstanding = (
            min(max_outstanding, rx_depth // qps_per_srq) if uses_credits else max_outstanding
        )
        batch_sizes = [depth for depth in depths if depth <= max_outstanding]
        self._sample_key(0.4, "post_list", batch_sizes)
        self._sample_key(
            0.5 * (self._is_stream or self["op"] not in FETCH_OPS), "cq_mod", batch_sizes
        )

    def _add_memory_keys(self):
        has_sequence_numbers = not (self._is_stream or self._is_reliable)
        fits_device_memory = (
            self["size"] <= 1025 and not has_sequence_numbers and "topology" not in self
        )
        memory_types = ["host", "host", "shared"]
        memory_types += (
            [] if self._is_memcpy else ["odp", "implicit_odp", *["nic"] * fits_device_memory]
        )
        memory = self._sample_key(0.5, "memory", memory_types) or ""
        self._sample_key(0.5 * memory.endswith("odp"), "prefetch", [True])
        self._sample_key(0.3 * (memory != "nic"), "inline", [0, 1, 64, 257, 512])
        is_unacknowledged_write = self["op"] == "write" or (
            self["op"] == "write_imm" and "credits" in self
        )
        can_verify_every = memory != "nic" and not (self._is_stream and is_unacknowledged_write)
        self._sample_key(0.5 * can_verify_every, "verify", ["every"])
        self._sample_key(0.03, "verify", ["none"])

    def _add_link_keys(self):
        choices = {
            "rate": ["900Mbit/s", "7000Mbit/s"],
            "delay": ["1us", "37us"],
            "loss": ["0.1%", "1%", "3%"],
            "profile": ["nvidia-ib", "nvidia-roce"],
        }
        # With few messages, or many packets per message, all could be lost, which fails the case.
        if not self._is_reliable and (self.get("iters", 0) < 13 or self["size"] > 1025):
            del choices["loss"]
        if self["size"] > 1025:  # a profile counts memory against the locked-memory limit
            del choices["profile"]
        self["emulator"] = {
            key: self._rng.choice(values)
            for key, values in choices.items()
            if self._rng.random() < 0.25
        }


def format_scenario(cases):
    hosts = "".join(f"  {name}: {{}}\n" for name in HOSTS)
    lines = "".join(f"  {name}: {json.dumps(case)}\n" for name, case in cases.items())
    return f"hosts:\n{hosts}scenarios:\n{lines}"


def run_random_cases(directory, seeds):
    """Runs one case per seed in one runner. Returns the first violation of each case."""
    cases = {f"seed{seed}": RandomCase(seed) for seed in seeds}
    outcome = run_scenario(directory, format_scenario(cases))
    rows = defaultdict(list)
    for row in outcome.rows:
        rows[row["scenario"]].append(row)
    assert rows.keys() == cases.keys(), outcome.stderr
    return [
        f"{violation}\n  {name}: {json.dumps(case)}"
        for name, case in cases.items()
        if (violation := next(_check_rows(case, rows[name]), None))
    ]


def _check_rows(case, rows):
    for row in rows:
        if row["status"] != "ok":
            yield f"{row['status']}: {row['reason']}"
        yield from find_row_violations(
            row, case, PAIR_COUNT_BY_TOPOLOGY[case.get("topology", "pair")]
        )
