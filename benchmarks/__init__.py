"""Speed and memory benchmarks, relative to a peer tool in the same run. See docs/performance.md."""
