"""The libibverbs calls that each scenario key must cause. The constants are from verbs.h."""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

INSTRUMENTATION_PATH = os.pathsep.join(
    [str(Path(__file__).with_name("instrumentation")), str(Path(__file__).parents[2])]
)
ITERS, SIZE = 24, 200
DEFAULTS = {"pattern": "stream", "op": "write", "iters": ITERS, "repeat": 1, "warmup": 0}
SIGNALED, INLINE = 2, 8
ZERO_BASED, ON_DEMAND, RELAXED_ORDERING = 1 << 5, 1 << 6, 1 << 20
OPCODES = ("write", "write_imm", "send", "send_imm", "read", "cmp_swap", "fetch_add")
FIRST_TAG = 60
"""Each scenario has a unique timeout, which identifies its entries in the trace files."""


class CaseTrace(NamedTuple):
    """A result row, and the traces of its two workers."""

    row: dict
    client: dict
    server: dict

    def get_posts(self, worker_trace=None):
        """Returns the request list of each post of payload; by default, the client's."""
        chains = (self.client if worker_trace is None else worker_trace)["posts"]
        return [chain for chain in chains if chain[0]["length"] == self.row["case"]["size"]]

    def get_request_values(self, field, worker_trace=None):
        return [request[field] for chain in self.get_posts(worker_trace) for request in chain]

    def find_flagged_requests(self, bit, field="flags"):
        return [
            position
            for position, flags in enumerate(self.get_request_values(field), 1)
            if flags & bit
        ]

    def get_common_values(self, name):
        assert set(self.client[name]) == set(self.server[name])
        return set(self.client[name])

    def count_calls(self, verb):
        return self.client["calls"].count(verb), self.server["calls"].count(verb)


class Expectation(NamedTuple):
    keys: dict
    get_actual: object
    expected: object


ALL_POSITIONS = list(range(1, ITERS + 1))
PINGPONG = {"pattern": "pingpong", "op": "send"}
PATH_KEYS = {"sl": 5, "traffic_class": 96, "hop_limit": 9, "flow_label": 0xBEEF}


def get_path_values(trace):
    return {key: trace.get_common_values(key) for key in PATH_KEYS}


def get_timer_values(trace):
    return [trace.get_common_values(name) for name in ("timeout", "retry_cnt", "path_mtu")]


def get_memory_properties(trace):
    return set(trace.get_request_values("file")), trace.find_flagged_requests(
        ON_DEMAND, "access"
    ) == ALL_POSITIONS


def build_connector_expectations(connect):
    """Returns the expectations for the keys that each connector applies separately."""
    keys, expected_path = {"connect": connect}, {key: {value} for key, value in PATH_KEYS.items()}
    connect_counts = (2, 0) if connect == "rdma_cm" else (0, 0)
    expectations = {
        "calls": Expectation(
            {"qps": 2}, lambda trace: trace.count_calls("rdma_connect"), connect_counts
        ),
        "path": Expectation(PATH_KEYS, get_path_values, expected_path),
        "ud_path": Expectation(
            PATH_KEYS | PINGPONG | {"transport": "ud"}, get_path_values, expected_path
        ),
        "timers": Expectation(
            {"qp_timeout": 17, "retry": 3, "mtu": 512}, get_timer_values, [{17}, {3}, {2}]
        ),
        "default_timers": Expectation({}, get_timer_values, [{14}, {7}, {5}]),
        "rd_atomic": Expectation(
            {"op": "read", "rd_atomic": 4},
            lambda trace: (trace.client["max_rd_atomic"], trace.server["max_dest_rd_atomic"]),
            ([4], [4]),
        ),
        "only_reads_allowed": Expectation(
            {"op": "read"}, lambda trace: set(trace.server["qp_access_flags"]), {4}
        ),
    }
    return {
        f"{connect}_{name}": expectation._replace(keys=expectation.keys | keys)
        for name, expectation in expectations.items()
    }


COMMON_EXPECTATIONS = {
    **{
        op: Expectation(
            {"op": op}, lambda trace: trace.get_request_values("opcode"), [code] * ITERS
        )
        for code, op in enumerate(OPCODES)
    },
    **{
        name: Expectation(
            PINGPONG | {"transport": name}, lambda trace: trace.get_common_values("qp_type"), {code}
        )
        for name, code in {"rc": 2, "uc": 3, "ud": 4}.items()
    },
    **build_connector_expectations("direct"),
    **build_connector_expectations("rdma_cm"),
    "size": Expectation(
        {"size": 3001}, lambda trace: trace.get_request_values("length"), [3001] * ITERS
    ),
    "repeat_and_warmup": Expectation(
        {"repeat": 3, "warmup": 7},
        lambda trace: (len(trace.get_posts()), len(trace.row["repeats"])),
        (3 * ITERS + 7, 3),
    ),
    "duration": Expectation(
        {"iters": "auto", "duration": "50ms"},
        lambda trace: (
            trace.row["seconds"] >= 0.045,
            0 < trace.row["messages"] <= len(trace.get_posts()),
        ),
        (True, True),
    ),
    "tx_depth": Expectation({"tx_depth": 5}, lambda trace: trace.client["max_send_wr"], [5]),
    "rx_depth": Expectation(
        PINGPONG | {"rx_depth": 11}, lambda trace: trace.server["max_recv_wr"][0], 11
    ),
    "post_list": Expectation(
        {"post_list": 10}, lambda trace: [*map(len, trace.get_posts())], [10, 10, 4]
    ),
    "cq_mod": Expectation(
        {"cq_mod": 7}, lambda trace: trace.find_flagged_requests(SIGNALED), [7, 14, 21, 24]
    ),
    "inline": Expectation(
        {"inline": SIZE}, lambda trace: trace.find_flagged_requests(INLINE), ALL_POSITIONS
    ),
    "above_inline": Expectation(
        {"inline": SIZE - 1}, lambda trace: trace.find_flagged_requests(INLINE), []
    ),
    "pingpong_inlines": Expectation(
        PINGPONG, lambda trace: trace.find_flagged_requests(INLINE), ALL_POSITIONS
    ),
    "qps": Expectation(
        {"qps": 3}, lambda trace: [*Counter(trace.get_request_values("qp")).values()], [ITERS] * 3
    ),
    "one_way": Expectation({}, lambda trace: trace.get_posts(trace.server), []),
    "bidirectional": Expectation(
        {"bidirectional": True}, lambda trace: len(trace.get_posts(trace.server)), ITERS
    ),
    "new_send": Expectation(
        {"new_send": True}, lambda trace: (trace.client["send_ops"], trace.get_posts()), ([1], [])
    ),
    "new_send_inline": Expectation(
        {"new_send": True, "inline": SIZE}, lambda trace: trace.client["max_inline_data"], [SIZE]
    ),
    "polling": Expectation(PINGPONG, lambda trace: trace.count_calls("ibv_req_notify_cq"), (0, 0)),
    "events": Expectation(
        PINGPONG | {"events": True}, lambda trace: all(trace.count_calls("ibv_req_notify_cq")), True
    ),
    "srq": Expectation(
        {"op": "send", "srq": True, "qps": 2, "rx_depth": 9},
        lambda trace: (trace.server["srq_depth"], trace.server["has_srq"][:2]),
        ([9], [True, True]),
    ),
    "credits": Expectation(
        {"transport": "ud", "op": "send", "rx_depth": 2},
        lambda trace: (trace.row["lost"], len(trace.server["posts"]) >= ITERS // 4),
        (0, True),
    ),
    "relaxed": Expectation(
        {}, lambda trace: trace.find_flagged_requests(RELAXED_ORDERING, "access"), ALL_POSITIONS
    ),
    "strict": Expectation(
        {"relaxed_ordering": False},
        lambda trace: trace.find_flagged_requests(RELAXED_ORDERING, "access"),
        [],
    ),
    "strict_in_a_write_pingpong": Expectation(
        {"pattern": "pingpong"},
        lambda trace: trace.find_flagged_requests(RELAXED_ORDERING, "access"),
        [],
    ),
    "host": Expectation({"memory": "host"}, get_memory_properties, ({""}, False)),
    "shared": Expectation(
        {"memory": "shared"}, get_memory_properties, ({"/memfd:verbs-buffers (deleted)"}, False)
    ),
    "loopback": Expectation(
        {"loopback": True}, lambda trace: (trace.client["qp_type"], trace.server), ([2, 2], {})
    ),
}

EMULATOR_EXPECTATIONS = {
    "xrc": Expectation(
        {"xrc": True}, lambda trace: (trace.client["qp_type"], trace.server["qp_type"]), ([9], [10])
    ),
    "odp": Expectation({"memory": "odp"}, get_memory_properties, ({""}, True)),
    "implicit_odp": Expectation({"memory": "implicit_odp"}, get_memory_properties, ({None}, True)),
    **{
        f"{memory_type}_prefetch_{prefetch}": Expectation(
            {"memory": memory_type, "prefetch": prefetch},
            lambda trace: trace.count_calls("ibv_advise_mr"),
            (prefetch, prefetch),
        )
        for memory_type in ("odp", "implicit_odp")
        for prefetch in (False, True)
    },
    # mlx5 rejects relaxed ordering on device memory, and scatter-to-CQE cannot write to it.
    "nic": Expectation(
        PINGPONG | {"memory": "nic"},
        lambda trace: (
            set(trace.get_request_values("file")),
            {
                access & (ZERO_BASED | RELAXED_ORDERING)
                for access in trace.get_request_values("access")
            },
            trace.server["scatter_to_cqe"],
        ),
        ({"device memory"}, {ZERO_BASED}, ["0", None]),
    ),
    "timestamps": Expectation(
        {"op": "send", "timestamps": True},
        lambda trace: trace.row["completion_gap_ns"]["count"],
        ITERS - 1,
    ),
    **{
        f"{connect}_pkey": Expectation(
            {"pkey": 0x8001, "connect": connect, "emulator": {"profile": "nvidia-ib"}},
            lambda trace: trace.get_common_values("pkey_index"),
            {1},
        )
        for connect in ("direct", "rdma_cm")
    },
    "gid": Expectation({"gid": 8}, lambda trace: trace.get_common_values("sgid_index"), {8}),
    "hop_limit_requires_gid": Expectation(
        {"hop_limit": 9, "emulator": {"profile": "nvidia-ib"}},
        lambda trace: trace.get_common_values("hop_limit"),
        {9},
    ),
}

GUEST_EXPECTATIONS = {
    "hugepages": Expectation(
        {"memory": "hugepages"}, lambda trace: set(trace.get_request_values("page_kib")), {2048}
    ),
    "gid": Expectation({"gid": 0}, lambda trace: trace.get_common_values("sgid_index"), {0}),
    "link_local_rdma_cm": Expectation(
        {"gid": 0, "connect": "rdma_cm"}, lambda trace: trace.get_common_values("sgid_index"), {0}
    ),
}


def build_scenario_text(expectations, **defaults):
    scenarios = {}
    for tag, (name, expectation) in enumerate(expectations.items(), FIRST_TAG):
        size = {} if expectation.keys.get("op") in ("fetch_add", "cmp_swap") else {"size": SIZE}
        scenarios[name] = DEFAULTS | defaults | size | expectation.keys | {"timeout": f"{tag}s"}
    return json.dumps({"scenarios": scenarios})


def load_traces(rows, trace_directory):
    """Returns the CaseTrace of each scenario by name."""
    worker_traces = defaultdict(lambda: defaultdict(list))
    for line in (
        line
        for trace_file in trace_directory.glob("*.trace")
        for line in trace_file.read_text().splitlines()
    ):
        entry = json.loads(line)
        worker_traces[entry["timeout"], entry["is_server"]].update(entry["trace"])
    tags = ((row, row["case"]["timeout"]) for row in rows)
    return {
        row["scenario"]: CaseTrace(row, worker_traces[tag, False], worker_traces[tag, True])
        for row, tag in tags
    }


def assert_expectation(expectation, trace):
    assert trace.row["status"] == "ok", trace.row["reason"]
    assert expectation.get_actual(trace) == expectation.expected
