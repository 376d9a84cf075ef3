"""Adds two numbers for sum_client.py: one arrives by RDMA write, the other by send.

python examples/sum_server.py [--address IP] [--port N]
"""

import argparse
import struct

from verbs_cffi import verbs
from verbs_cffi.verbs import cm


def serve_client(link: cm.IncomingLink) -> None:
    pd, cq = verbs.ProtectionDomain(link.device), verbs.CompletionQueue(link.device, depth=2)
    qp = verbs.QueuePair(pd, verbs.QPType.RC, cq, send_depth=1, recv_depth=1)
    write_target = verbs.MemoryRegion(pd, bytearray(8), verbs.Access.REMOTE_WRITE)
    message = verbs.MemoryRegion(pd, bytearray(8))

    link.attach(qp)
    qp.post_recv(verbs.Receive(message))
    link.accept(struct.pack("!QII", *write_target.remote))  # the client's write target

    cq.wait()  # RC is ordered, so the write is complete when the send is received
    first, second = struct.unpack("!qq", write_target.read() + message.read())
    message.write(struct.pack("!q", first + second))
    qp.post_send(verbs.Send(message))
    cq.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="Adds two numbers for one client.")
    parser.add_argument("--address", default="0.0.0.0", help="default: all")
    parser.add_argument("--port", type=int, default=20079, help="0 binds a free port")
    options = parser.parse_args()

    with cm.Listener(options.address, options.port) as listener:
        print(f"listening on port {listener.port}", flush=True)
        with listener.get_request(timeout=600) as link:
            serve_client(link)


if __name__ == "__main__":
    main()
