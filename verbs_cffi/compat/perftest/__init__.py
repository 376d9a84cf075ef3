"""perftest's flags and output, and the cross-check that runs it."""
