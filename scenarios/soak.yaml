# Does the link hold its rate, without stalls, for as long as a job runs?
#
#   python runner.py scenarios/soak.yaml -o soak.jsonl -o soak.html -o soak.prom
#
# As written, this runs for 3 s on an emulated link of 5 Gbit/s. For a real link, add `hosts`,
# delete `emulator`, and add `--set duration=12h --set interval=10s`. With `duration: forever`, it
# runs until Ctrl-C.

# hosts:
#   server: {ssh: node-a}
#   client: {ssh: node-b}

scenarios:
  soak:
    pattern: stream
    op: write
    size: 64KiB
    duration: 3s
    interval: 500ms
    emulator: {rate: 5Gbit/s}
    expect:
      - {stall: {max: 500ms}}
      - {retransmits: {max: 0}}
