"""Transfers two operands to sum_server.py, by RDMA write and by send, and prints their sum.

python examples/sum_client.py HOST 20 22 [--port N] [--source IP]
"""

import argparse
import struct

from verbs_cffi import verbs
from verbs_cffi.verbs import cm


def request_sum(link: cm.OutgoingLink, first: int, second: int) -> int:
    pd, cq = verbs.ProtectionDomain(link.device), verbs.CompletionQueue(link.device, depth=3)
    qp = verbs.QueuePair(pd, verbs.QPType.RC, cq, send_depth=2, recv_depth=1)
    operands = verbs.MemoryRegion(pd, struct.pack("!qq", first, second))
    response = verbs.MemoryRegion(pd, bytearray(8))

    link.attach(qp)
    qp.post_recv(verbs.Receive(response))
    link.connect()
    target = verbs.RemoteMemory(*struct.unpack_from("!QII", link.private_data))

    write = verbs.Write(operands[:8], target, signalled=False)
    qp.post_send(verbs.Batch([write, verbs.Send(operands[8:])]))
    cq.wait(2)  # the send and the response
    link.wait_disconnected()  # disconnecting first could drop the last ACK to the server
    return int.from_bytes(response.read(), "big", signed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Requests the sum of two numbers from a server.")
    parser.add_argument("host")
    parser.add_argument("first", type=int)
    parser.add_argument("second", type=int)
    parser.add_argument("--port", type=int, default=20079)
    parser.add_argument("--source", help="the local address, which selects the device")
    options = parser.parse_args()

    with cm.resolve(options.host, options.port, source=options.source) as link:
        total = request_sum(link, options.first, options.second)
    print(f"{options.first} + {options.second} = {total}")


if __name__ == "__main__":
    main()
