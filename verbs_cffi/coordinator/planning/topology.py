"""Expands a topology into rounds of concurrent host pairs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Job


class Pair(NamedTuple):
    """The hosts of one connection. The client is the initiator."""

    client: Host
    server: Host


def iter_rounds(job: Job) -> Iterator[list[Pair]]:
    """The pairs of one round run concurrently."""
    case, hosts = job.case, job.hosts
    hub, *others = hosts
    if case.loopback or not case.uses_device:
        yield [Pair(others[0], others[0])]
    elif case.topology == "pair":
        yield [Pair(others[0], hub)]
    elif case.topology == "incast":
        yield [Pair(host, hub) for host in others]
    elif case.topology == "fan_out":
        yield [Pair(hub, host) for host in others]
    elif case.topology == "ring":
        yield list(map(Pair, hosts, [*others, hub], strict=True))[: _count_ring_pairs(job)]
    else:
        for pairs in _schedule_round_robin(hosts):
            yield pairs
            if not case.bidirectional:
                yield [Pair(server, client) for client, server in pairs]


def count_rows(job: Job) -> int:
    case, host_count = job.case, len(job.hosts)
    if case.topology == "pair":
        return 1
    if case.topology == "all_pairs":
        return host_count * (host_count - 1) + 1
    pair_count = _count_ring_pairs(job) if case.topology == "ring" else host_count - 1
    return pair_count * (1 + case.bidirectional) + 1


def _count_ring_pairs(job: Job) -> int:
    """A bidirectional ring of two hosts needs only one connection."""
    return 1 if job.case.bidirectional and len(job.hosts) == 2 else len(job.hosts)


def _schedule_round_robin(hosts: Sequence[Host]) -> Iterator[list[Pair]]:
    """The circle method: n-1 rounds of disjoint pairs; for odd n, n rounds with one idle host."""
    rotation: list[Host | None] = [*hosts, *[None] * (len(hosts) % 2)]
    half = len(rotation) // 2
    for _ in range(len(rotation) - 1):
        pairs = zip(rotation[:half], reversed(rotation[half:]), strict=True)
        yield [Pair(client, server) for client, server in pairs if client and server]
        rotation.insert(1, rotation.pop())
