"""Uses on-demand paging through the bindings, and prints the named device's responses as JSON."""

import json
import mmap
import sys

from tests.conformance.qp_helpers import REMOTE_ACCESS, create_connected_pair, get_errno_name
from verbs_cffi import verbs

PAYLOAD = b"paged"
UNALIGNED_OFFSET = 5 * mmap.PAGESIZE + 904


def probe_odp(pd):
    local, _ = create_connected_pair(pd)
    memory = mmap.mmap(-1, 16 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    region = verbs.MemoryRegion(pd, memory, REMOTE_ACCESS | verbs.Access.ON_DEMAND)
    local.mr.write(PAYLOAD)

    def write_and_locate_payload(offset):
        # Discards the pages, which only an on-demand region follows: the write must fault.
        memory.madvise(mmap.MADV_DONTNEED)
        request = verbs.Write(local.mr[: len(PAYLOAD)], region.remote.at(offset))
        return local.execute_request(request), memory.find(PAYLOAD, 0)

    odp = pd.device.attributes.odp
    return {
        "has_rc_write": odp.supported and verbs.OdpSupport.WRITE in odp.rc,
        "aligned_writes": [write_and_locate_payload(mmap.PAGESIZE) for _ in range(2)],
        "unaligned_write": write_and_locate_payload(UNALIGNED_OFFSET),
        "prefetch": get_errno_name(region.prefetch),
        "has_implicit": odp.implicit,
        "implicit": get_errno_name(verbs.ImplicitRegion, pd, REMOTE_ACCESS),
    }


if __name__ == "__main__":
    with verbs.Device.open(sys.argv[1]) as device:
        print(json.dumps(probe_odp(verbs.ProtectionDomain(device))))
