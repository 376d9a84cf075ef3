"""Measures the round-trip time of a message between two RC queue pairs on one device.

The code is the same between two hosts: exchange the `qp.address()` values out of band.

    python examples/pingpong.py [--device NAME] [--size BYTES] [--iters N]
"""

import argparse
import time

from verbs_cffi import verbs


class Endpoint:
    """A QP with a send buffer and a receive buffer."""

    def __init__(self, pd: verbs.ProtectionDomain, size: int) -> None:
        self.cq = verbs.CompletionQueue(pd.device, depth=2)
        self.qp = verbs.QueuePair(pd, verbs.QPType.RC, self.cq, send_depth=1, recv_depth=1)
        self.send_buffer, self.receive_buffer = bytearray(size), bytearray(size)
        # A request is built once and posted many times.
        self.send_request = verbs.Send(verbs.MemoryRegion(pd, self.send_buffer))
        self.receive_request = verbs.Receive(verbs.MemoryRegion(pd, self.receive_buffer))

    def send_to(self, peer: Endpoint) -> None:
        peer.qp.post_recv(peer.receive_request)
        self.qp.post_send(self.send_request)
        peer.cq.wait()
        self.cq.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description="An RC pingpong within one process.")
    parser.add_argument("--device", help="default: the first device")
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--iters", type=int, default=1000)
    options = parser.parse_args()

    with verbs.Device.open(options.device) as device:
        pd = verbs.ProtectionDomain(device)
        client, server = Endpoint(pd, options.size), Endpoint(pd, options.size)
        client.qp.connect(server.qp.address())
        server.qp.connect(client.qp.address())

        start_time = time.perf_counter()
        for iteration in range(options.iters):
            client.send_buffer[:] = bytes([iteration % 255 + 1]) * options.size
            client.send_to(server)
            server.send_buffer[:] = server.receive_buffer
            server.send_to(client)
            if client.receive_buffer != client.send_buffer:
                raise SystemExit(f"data mismatch in iteration {iteration}")
        usec_per_iteration = (time.perf_counter() - start_time) / options.iters * 1e6
        print(f"{options.iters} round trips on {device.name}: {usec_per_iteration:.2f} usec/iter")


if __name__ == "__main__":
    main()
