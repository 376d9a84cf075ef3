# What does it cost, in time and in CPU, to move megabytes by a loopback RDMA write instead of
# memcpy? The write sleeps on a completion event while the device copies.
size: [4MiB, 16MiB, 64MiB]
pattern: stream
iters: 20
repeat: 3
include:
  - {op: write, loopback: true, events: true, tx_depth: 1}
  - {op: memcpy}
