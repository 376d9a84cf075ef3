# Has the link's performance regressed from previous runs?
#
#   python runner.py scenarios/nightly.yaml --history history -o report.html
#
# Without `hosts` both endpoints run locally. docs/nightly.md sets up the job.

# hosts:
#   server: {ssh: node-a, cpu: 2}
#   client: {ssh: node-b, cpu: 2}

scenarios:
  bandwidth:
    pattern: stream
    op: [write, read, send]
    size: 1KiB..1MiB x4
    # Verdicts are relative to the history. Add a limit for an absolute requirement:
    # expect:
    #   - {where: {size: {min: 64KiB}}, line_rate: {min: 85%}}

  latency:
    pattern: pingpong
    op: [write, read, send]
    size: [8, 4KiB]

  many queue pairs:
    pattern: stream
    op: write
    size: 64KiB
    qps: [4, 16]
    bidirectional: [false, true]
