"""A cooperative scheduler, so that one thread can connect endpoints that wait for each other."""

import select
from collections.abc import Generator, Iterator, Sequence
from typing import Final

from verbs_cffi.worker.coordinator_channel import CoordinatorChannel
from verbs_cffi.worker.errors import StepError

type Task[Result = None] = Generator[int | None, None, Result]
"""A coroutine that yields the descriptor on which it blocks, or None if it can continue."""

_POLL_INTERVAL_MS: Final = 20


def run_tasks(tasks: Sequence[Task], channel: CoordinatorChannel) -> Iterator[int | None]:
    """Runs the tasks round-robin until all finish.

    Yields a task's index before resuming it, and None after each round.
    """
    pending_tasks = dict(enumerate(tasks))
    while pending_tasks:
        descriptors = []
        for index, task in list(pending_tasks.items()):
            yield index
            try:
                descriptors.append(next(task))
            except StopIteration:
                del pending_tasks[index]
            channel.send_heartbeat()
        yield None
        if descriptors and None not in descriptors:
            _poll_descriptors(list(filter(None, descriptors)), channel)


def _poll_descriptors(descriptors: Sequence[int], channel: CoordinatorChannel) -> None:
    poller = select.poll()
    for descriptor in (channel.input_fd, *descriptors):
        poller.register(descriptor, select.POLLIN)
    poller.poll(_POLL_INTERVAL_MS)
    if channel.has_pending_input():
        raise StepError("the coordinator aborted the connection setup")
