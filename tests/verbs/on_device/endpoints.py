from verbs_cffi import verbs

REMOTE_ACCESS = verbs.Access.REMOTE_WRITE | verbs.Access.REMOTE_READ | verbs.Access.REMOTE_ATOMIC


class Endpoint:
    """A QP with a completion queue and a 4 KiB memory region."""

    def __init__(self, pd, qp_type=verbs.QPType.RC, cq=None, **options):
        self.pd = pd
        self.cq = cq or verbs.CompletionQueue(pd.device, 512)
        self.qp = verbs.QueuePair(pd, qp_type, self.cq, **options)
        self.buffer = bytearray(4096)
        self.mr = verbs.MemoryRegion(pd, self.buffer, REMOTE_ACCESS)

    def connect_to(self, peer):
        self.qp.connect(peer.qp.address(), REMOTE_ACCESS)
        peer.qp.connect(self.qp.address(), REMOTE_ACCESS)
        return self, peer

    def post_and_wait(self, request):
        self.qp.post_send(request)
        return self.cq.wait()[0]

    def create_destination(self, peer):
        handle = verbs.AddressHandle(self.pd, self.qp.path_to(peer.qp.address()))
        return verbs.Destination(handle, peer.qp.number)


class XrcTarget:
    """The receiving endpoint of an XRC connection."""

    def __init__(self, pd, file=None):
        self.cq = verbs.CompletionQueue(pd.device, 16)
        self.domain = verbs.XrcDomain(pd.device, file)
        self.srq = verbs.XrcReceiveQueue(pd, self.domain, self.cq, 8)
        self.qp = verbs.XrcReceiveQP(self.domain)
        self.mr = verbs.MemoryRegion(pd, bytearray(64), REMOTE_ACCESS)
