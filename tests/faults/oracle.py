"""Test oracle: derives a row's expected values from its settings, without the product's code."""

import math

RELIABLE_TRANSPORTS = ("rc", "xrc")
FETCH_OPS = ("read", "fetch_add", "cmp_swap")
METRIC_FIELDS = ("mbit_s", "usec_per_iter", "messages", "bytes", "seconds", "offered_mbit_s")


def find_row_violations(row, requested, pair_count=1):
    """Yields a message for each incorrect value in `row`. `requested` has the scenario's keys."""
    if row["status"] == "failed" and row["partial"]:
        return
    if row["status"] != "ok":
        yield from (
            f"a {row['status']} row has {key}" for key in METRIC_FIELDS if row[key] is not None
        )
        return
    flow_count = _count_flows(row, pair_count)
    yield from _check_counts(row["case"], requested, row, flow_count * len(row["repeats"]))
    for repeat in row["repeats"]:
        yield from _check_counts(row["case"], requested, repeat, flow_count)
    for key in ("messages", "seconds"):
        if not math.isclose(row[key], sum(repeat[key] for repeat in row["repeats"])):
            yield f"{key}={row[key]} is not the sum over the repeats"
    if "repeat" in requested and len(row["repeats"]) != requested["repeat"]:
        yield f"{len(row['repeats'])} repeats"
    if row["case"]["op"] != "memcpy":
        yield from _check_link_bounds(row, requested.get("emulator", {}), flow_count)


def _count_flows(row, pair_count):
    direction_count = 1 + row["case"]["bidirectional"]
    return {None: direction_count, "total": pair_count * direction_count}.get(row["flow"], 1)


def _check_counts(case, requested, repeat, run_count):
    is_stream = case["pattern"] == "stream" or case["op"] == "memcpy"
    messages_per_iter = 1 if is_stream or case["op"] in FETCH_OPS else 2
    if (
        "iters" in requested
        and repeat["messages"] != requested["iters"] * case["qps"] * messages_per_iter * run_count
    ):
        yield f"{repeat['messages']} messages"
    if not (repeat["seconds"] > 0 and repeat["usec_per_iter"] > 0):
        yield f"{repeat['seconds']} seconds"
    if is_stream and (case["transport"], case["op"]) == ("uc", "write"):
        if repeat["mbit_s"] is not None or not repeat["offered_mbit_s"]:
            yield "a UC write stream must have offered_mbit_s and no mbit_s"
        return
    if repeat["bytes"] != case["size"] * (repeat["messages"] - messages_per_iter * repeat["lost"]):
        yield f"{repeat['bytes']} bytes in {repeat['messages']} messages, {repeat['lost']} lost"
    if not math.isclose(repeat["mbit_s"], repeat["bytes"] * 8 / repeat["seconds"] / 1e6):
        yield f"{repeat['mbit_s']} Mbit/s from {repeat['bytes']} bytes in {repeat['seconds']} s"
    if repeat["lost"] < 0 or (repeat["lost"] and not _is_loss_possible(case, requested)):
        yield f"{repeat['lost']} lost"


def _is_loss_possible(case, requested):
    can_overrun_receiver = case["pattern"] == "stream" and not case["credits"]
    return case["transport"] not in RELIABLE_TRANSPORTS and (
        can_overrun_receiver or "loss" in requested.get("emulator", {})
    )


def _check_link_bounds(row, link, flow_count):
    """CPU load can make a metric worse than the link's rate or delay, but never better."""
    case, is_stream = row["case"], row["case"]["pattern"] == "stream"
    if "rate" in link and row["mbit_s"] and is_stream:
        max_mbit_s = flow_count * float(link["rate"].removesuffix("Mbit/s"))
        if row["mbit_s"] > 1.01 * max_mbit_s:
            yield f"{row['mbit_s']} Mbit/s on a link of {max_mbit_s}"
    if "delay" in link and not is_stream and case["op"] != "memcpy":
        min_usec = 2 * float(link["delay"].removesuffix("us"))
        # A stall after a post shifts time to the previous round, so p50 needs over 20 samples.
        latency = row["latency_usec"]
        typical_usec = latency["p50" if latency["count"] > 20 else "mean"]
        if (reported_usec := min(row["usec_per_iter"], typical_usec)) < 0.95 * min_usec:
            yield f"{reported_usec} usec over a round trip of {min_usec}"
