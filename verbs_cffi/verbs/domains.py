"""Thread domains and parent domains, with which a provider omits its locks."""

from verbs_cffi._native import ffi
from verbs_cffi.verbs.device import Device, ProtectionDomain
from verbs_cffi.verbs.errors import create_handle
from verbs_cffi.verbs.lifetime import Resource, defer_close
from verbs_cffi.verbs.memory import check_same_device


class ThreadDomain(Resource):
    """Declares that one thread at a time uses the queues in it (`ibv_td`)."""

    _destructor = "ibv_dealloc_td"

    @defer_close
    def __init__(self, device: Device) -> None:
        attr = ffi.new("struct ibv_td_init_attr *")
        super().__init__(create_handle("ibv_alloc_td", device.handle, attr), device)
        self.device = device


class ParentDomain(ProtectionDomain):
    """Stands for `pd`, and puts the queues that are created on it in `thread_domain`."""

    @defer_close
    def __init__(self, pd: ProtectionDomain, thread_domain: ThreadDomain) -> None:
        if isinstance(pd, ParentDomain):
            raise TypeError("pd must be a ProtectionDomain, not another ParentDomain")
        check_same_device(pd.device, thread_domain.device)
        fields = {"pd": pd.handle, "td": thread_domain.handle}
        attr = ffi.new("struct ibv_parent_domain_init_attr *", fields)
        handle = create_handle("ibv_alloc_parent_domain", pd.device.handle, attr)
        Resource.__init__(self, handle, pd, thread_domain)
        self.device = pd.device
        self.thread_domain = thread_domain
