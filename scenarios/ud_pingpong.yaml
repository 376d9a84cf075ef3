# How long is a round trip over UD, and does the link lose any? A UD message is one packet.
transport: ud
pattern: pingpong
op: send
size: [8, 64, 256, 1KiB]
iters: 1000
rx_depth: 500
gid: auto
