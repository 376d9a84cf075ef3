"""Faults that are injected into a single case, each with the expected result of that case."""

from dataclasses import dataclass, field

TIMEOUT = 0.5
HOSTS = ("server", "client")
PHASE_BY_POINT = {
    "OpenRequest": "open",
    "PrepareRequest": "prepare",
    "ConnectRequest": "connect",
    "BuildRequest": "connect",
    "Warmup": "warm up",
    "FillRequest": "measure",
    "RunRequest": "measure",
    "VerifyRequest": "verify",
    "CloseRequest": "close",
}
INJECTION_POINTS = (*PHASE_BY_POINT, "MidRepeat")
"""Before each request type (Warmup is a RunRequest with `is_warmup`), and during a repeat."""
LOSS_PERCENTAGES = (0.1, 1, 3, 10, 30, 60, 90, 100)
TRAFFIC_KEYS = [
    {"transport": transport, "pattern": pattern, "op": op}
    for transport, ops in {
        "rc": ("send", "write", "read", "fetch_add"),
        "xrc": ("send", "write"),
        "uc": ("send", "write", "write_imm"),
        "ud": ("send", "send_imm"),
    }.items()
    for op in ops
    for pattern in ("pingpong", "stream")
]
_RDMA_CM_KEYS = {"connect": "rdma_cm"}
KEYS_BY_VERB = {
    "ibv_get_device_list": {},
    "ibv_open_device": {},
    "ibv_query_device": {},
    "ibv_query_port": {},
    "ibv_alloc_pd": {},
    "ibv_reg_mr": {},
    "ibv_advise_mr": {"memory": "odp", "prefetch": True},
    "ibv_alloc_dm": {"memory": "nic"},
    "ibv_create_comp_channel": {"events": True},
    "ibv_create_cq": {},
    "ibv_open_xrcd": {"transport": "xrc"},
    "ibv_create_srq": {"srq": True},
    "ibv_create_qp": {},
    "ibv_modify_qp": {},
    "ibv_create_ah": {"transport": "ud"},
    "rdma_create_id": _RDMA_CM_KEYS,
    "rdma_bind_addr": _RDMA_CM_KEYS,
    "rdma_listen": _RDMA_CM_KEYS,
    "rdma_resolve_addr": _RDMA_CM_KEYS,
    "rdma_resolve_route": _RDMA_CM_KEYS,
    "rdma_connect": _RDMA_CM_KEYS,
    "rdma_accept": _RDMA_CM_KEYS,
}
"""Each setup verb, and the scenario keys that make the worker call it."""
HOST_BY_VERB = {
    **dict.fromkeys(["rdma_bind_addr", "rdma_listen", "rdma_accept"], "server"),
    **dict.fromkeys(["rdma_resolve_addr", "rdma_resolve_route", "rdma_connect"], "client"),
}
REPORTED_NAME_BY_VERB = dict.fromkeys(["rdma_create_id", "rdma_bind_addr"], "rdma_create_ep")
CALL_COUNT_BY_VERB = {"ibv_reg_mr": 2, "ibv_create_cq": 3, "ibv_create_qp": 2, "ibv_modify_qp": 6}


@dataclass
class Step:
    """One case, the fault to inject into it, and the expected result."""

    case: dict
    fault_type: str = ""
    """Empty for a healthy case."""
    expected_statuses: tuple = ("ok",)
    reason_pattern: str = ""
    """A regular expression that the reason of a failed row must match."""
    injection: dict = field(default_factory=dict)
    """Parameters for the fault proxy."""
    env: dict = field(default_factory=dict)
    """Environment variables by host."""


def make_healthy_step(**keys):
    return Step({"size": 64, "iters": 20, "warmup": 1, "repeat": 1, **keys})


def _generate_target_case(rng, **keys):
    """Sets `ib_port`, which a healthy case omits, so that the worker reopens the device."""
    case = rng.choice(TRAFFIC_KEYS) | {
        "memory": rng.choice(["shared", "host"]),
        "events": rng.random() < 0.25,
        "threads": rng.choice([1, 1, 1, 2]),
    }
    case["bidirectional"] = case["pattern"] == "stream" and rng.random() < 0.25
    if case["transport"] != "uc" and "emulator" not in keys:
        case["connect"] = rng.choice(["direct", "direct", "rdma_cm"])
    case |= {"size": 8, "iters": 50, "warmup": 3, "repeat": 1, "ib_port": 1, "timeout": TIMEOUT}
    case |= keys
    if "duration" in case:
        del case["iters"]
    return case


def _make_proxy_step(rng, action, host, point, **step_fields):
    is_mid_repeat = point == "MidRepeat"
    injection = {
        "action": action,
        "host": host or rng.choice(HOSTS),
        "point": "RunRequest" if is_mid_repeat else point,
        "delay": rng.uniform(0.005, 0.05) * is_mid_repeat,
        "seed": rng.getrandbits(32),
    }
    case = _generate_target_case(rng, **{"duration": 0.1} if is_mid_repeat else {})
    if (injection["host"], point) == ("server", "Warmup"):
        case["op"] = "send"  # the target of one-sided operations receives no warm-up request
    return Step(case, injection=injection, **step_fields)


def make_worker_signal_step(rng, signal_name, host=None, point=None):
    host, point = host or rng.choice(HOSTS), point or rng.choice(INJECTION_POINTS)
    phase = PHASE_BY_POINT.get(point, "(measure|verify)")
    is_stop = signal_name == "SIGSTOP"
    cause = "no heartbeat from the worker" if is_stop else f"the worker was killed by {signal_name}"
    return _make_proxy_step(
        rng,
        f"worker_{signal_name}",
        host,
        point,
        fault_type="worker stopped" if is_stop else "worker killed",
        expected_statuses=("failed",),
        reason_pattern=f"(?=.*in phase {phase}:).*{host}(, in phase [a-z ]+)?: {cause}",
    )


def make_worker_pause_step(rng):
    """A pause much shorter than the timeout must not lose a message or fail the case."""
    step = _make_proxy_step(rng, "worker_pause", None, "MidRepeat", fault_type="worker paused")
    step.case["timeout"] = 5
    return step


def make_corruption_step(rng, direction):
    """`direction` is "request" or "response"."""
    return _make_proxy_step(
        rng,
        f"corrupt_{direction}",
        None,
        rng.choice(list(PHASE_BY_POINT)),
        fault_type=f"{direction} corrupted",
        expected_statuses=("ok", "failed", "skipped"),
    )


def make_runner_signal_step(rng, signal_name):
    action, point = f"runner_{signal_name}", rng.choice(INJECTION_POINTS)
    return _make_proxy_step(rng, action, None, point, fault_type=f"runner {signal_name}")


def make_packet_loss_step(rng, percent=None):
    percent = percent or rng.choice(LOSS_PERCENTAGES)
    case = _generate_target_case(rng, qp_timeout=8, emulator={"loss": f"{percent}%"})
    if percent <= 3:
        return Step(case | {"timeout": 5}, "loss")
    expected_statuses = ("failed",) if percent == 100 else ("ok", "failed")
    return Step(case, "loss", expected_statuses, "(server|client), in phase")


def make_link_down_step(rng):
    """With duration=600, the case ends in time only if the link failure is detected."""
    env = {rng.choice(HOSTS): {"EMU0_LINK_LIFE_NS": str(rng.randrange(30_000_000, 90_000_000))}}
    case = _generate_target_case(rng, duration=600, qp_timeout=10)
    return Step(case, "link down", ("failed",), "(server|client), in phase", env=env)


def make_verb_failure_step(rng, verb):
    host = HOST_BY_VERB.get(verb) or rng.choice(HOSTS)
    env = {host: {"EMU0_FAIL": f"{verb}:{rng.randint(1, CALL_COUNT_BY_VERB.get(verb, 1))}"}}
    reported_name = REPORTED_NAME_BY_VERB.get(verb, verb)
    reason_pattern = f"{host}, in phase (open|prepare|connect): .*{reported_name}"
    case = make_healthy_step(**KEYS_BY_VERB[verb]).case
    return Step(case, "verb fails", ("failed",), reason_pattern, env=env)
