# The scenario of the records in this directory. Do not edit it: its keys determine the case ids.
hosts:
  node-a: {}
  node-b: {}
  node-c: {}

defaults:
  emulator: {rate: 200Mbit/s, delay: 1ms}
  iters: 20
  repeat: 3

scenarios:
  bandwidth: {pattern: stream, op: write, size: [32KiB, 64KiB]}
  latency: {pattern: pingpong, op: send, size: 8KiB}
  fabric: {topology: all_pairs, pattern: stream, op: write, size: 64KiB}
