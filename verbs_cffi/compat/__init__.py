"""Compatibility with rdma-core's pingpongs (flags and TCP protocol) and perftest (flags)."""
