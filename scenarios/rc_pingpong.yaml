# How long is a round trip over RC? At 4KiB this is what ibv_rc_pingpong measures.
transport: rc
pattern: pingpong
op: send
size: [8, 64, 1KiB, 4KiB, 64KiB]
iters: 1000
rx_depth: 500
gid: auto
