"""Scaling to many processes, and to many cases in one process."""

import os
from pathlib import Path

from tests.conformance.qp_helpers import Endpoint
from tests.emulator.in_process.peers import (
    allocate_memory,
    create_pd,
    exchange_addresses,
    run_passive_target,
)
from verbs_cffi import verbs


def test_128_processes(pd, spawn):
    targets = [
        spawn(run_passive_target, ("shared", "private")[index % 2], 8) for index in range(128)
    ]
    for index, target in enumerate(targets):
        endpoint = Endpoint(pd)
        endpoint.mr.write(b"%8d" % index)
        assert (
            endpoint.execute_request(
                verbs.Write(endpoint.mr[:8], exchange_addresses(target, endpoint))
            )
            == "SUCCESS"
        )
        target.send("report")
    assert [int(target.recv()[0]) for target in targets] == list(range(128))


def run_case(pipe, pd):
    cq = verbs.CompletionQueue(pd.device, 512, verbs.CompletionChannel(pd.device))
    endpoint = Endpoint(pd, cq=cq, memory=allocate_memory("shared", 4096))
    with cq.channel, endpoint.mr:
        exchange_addresses(pipe, endpoint)
        endpoint.post_receive()
        endpoint.post_send()
        cq.wait(2, 60)
        pipe.send("done")
        pipe.recv()


def run_cases_forever(pipe):
    pd = create_pd()
    while True:
        run_case(pipe, pd)


def measure_resource_usage():
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    )
    mapping_count = len(Path("/proc/self/maps").read_text().splitlines())
    return resident_bytes, mapping_count, len(list(Path("/proc/self/fd").iterdir()))


def test_thousands_of_cases_leak_no_resources(pd, spawn):
    peer = spawn(run_cases_forever)
    for case_index in range(2500):
        if case_index == 500:
            baseline = measure_resource_usage()
        run_case(peer, pd)
    resident_bytes, mapping_count, descriptor_count = (
        current - initial
        for current, initial in zip(measure_resource_usage(), baseline, strict=True)
    )
    assert resident_bytes < 256 << 10
    assert mapping_count < 4
    assert descriptor_count <= 0
