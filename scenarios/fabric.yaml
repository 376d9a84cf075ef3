# Which host or link of the cluster is faulty?
#
#   python runner.py scenarios/fabric.yaml -o fabric.html
#
# As written, this runs eight workers on the emulator, and node5 has a link at half rate.
# For a real cluster, replace `hosts` with one of these, and delete `emulator`:
#
#   hosts: slurm
#   hosts: {"node[01-64]": {ssh: "{name}"}}

hosts:
  "node[1-4,6-8]": {}
  node5: {emulator: {rate: 5Gbit/s}}

scenarios:
  fabric:
    topology: all_pairs
    pattern: stream
    op: write
    size: 64KiB
    emulator: {rate: 10Gbit/s}
    # A host that is slower than the others fails the run. A limit, which applies to each flow,
    # also detects a fabric that is uniformly slow:
    # expect:
    #   - {line_rate: {min: 85%}}
