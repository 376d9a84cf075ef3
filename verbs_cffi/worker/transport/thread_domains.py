"""A thread domain for each worker thread, so that threads share no doorbell register or lock."""

import errno
from contextlib import ExitStack
from typing import Final, NamedTuple

from verbs_cffi.model.result import Metadata
from verbs_cffi.verbs import (
    CompletionQueue,
    ParentDomain,
    ProtectionDomain,
    ThreadDomain,
    VerbsError,
)

# mlx5 runs out of doorbell pages with any of these, depending on the kernel and the firmware.
_EXHAUSTED_ERRNOS: Final = (errno.ENOMEM, errno.ENOSPC, errno.EAGAIN, errno.EINVAL)


class QueueDomains(NamedTuple):
    """The domains in which one thread creates its queues."""

    pd: ProtectionDomain
    """For QPs and SRQs: a parent domain, or else the device context's PD."""
    cq_domain: ParentDomain | None = None
    fallback_reason: str = ""
    """Why `pd` is not a parent domain."""


class ThreadDomains:
    """Allocates on first use. The domains are closed with `pd`'s device."""

    def __init__(self, pd: ProtectionDomain) -> None:
        self._pd = pd
        self._domains: dict[int, QueueDomains] = {}

    def get_domains(self, thread_index: int) -> QueueDomains:
        if thread_index not in self._domains:
            self._domains[thread_index] = self._allocate_domains()
        return self._domains[thread_index]

    def get_metadata(self, thread_count: int) -> Metadata:
        """Returns which of the first `thread_count` threads have a thread domain."""
        reasons = [self.get_domains(index).fallback_reason for index in range(thread_count)]
        domain_count, reason = reasons.count(""), max(reasons)
        if reason and domain_count:
            return {"thread_domains": f"{domain_count} of {thread_count} threads"}
        return {"thread_domains": reason or "all"}

    def _allocate_domains(self) -> QueueDomains:
        with ExitStack() as cleanup:
            try:
                thread_domain = cleanup.enter_context(ThreadDomain(self._pd.device))
                parent_domain = ParentDomain(self._pd, thread_domain)
            except VerbsError as error:
                if not error.unsupported and error.errno not in _EXHAUSTED_ERRNOS:
                    raise
                reason = "unsupported" if error.unsupported else "exhausted"
                return QueueDomains(self._pd, fallback_reason=reason)
            cleanup.pop_all()
        return QueueDomains(parent_domain, parent_domain if _accepts_cqs(parent_domain) else None)


def _accepts_cqs(domain: ParentDomain) -> bool:
    """Older providers have parent domains for QPs and SRQs only."""
    try:
        CompletionQueue(domain.device, 1, parent_domain=domain).close()
    except VerbsError as error:
        return not (error.unsupported or error.errno == errno.EINVAL)
    return True
