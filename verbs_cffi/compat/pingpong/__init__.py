"""The `ibv_*_pingpong` programs: their flags, TCP exchange and output, on the runner's loops."""
