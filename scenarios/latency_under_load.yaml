# How much load can the link carry before its latency increases?
#
#   python runner.py scenarios/latency_under_load.yaml -o load.html
#
# As written, this uses an emulated link of 10 Gbit/s, which the last rate overloads. For a real
# link, add `hosts`, delete `emulator`, and sweep up to its line rate.

# hosts:
#   server: {ssh: node-a, cpu: 2}
#   client: {ssh: node-b, cpu: 2}

scenarios:
  latency under load:
    pattern: stream
    op: write
    size: 16KiB
    rate: [1Gbit/s, 2.5Gbit/s, 5Gbit/s, 7.5Gbit/s, 9Gbit/s, 9.8Gbit/s, 10.5Gbit/s]
    emulator: {rate: 10Gbit/s, delay: 5us}
