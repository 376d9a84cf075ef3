# How do RC, UC, UD and XRC compare in latency and bandwidth? All four support op: send.
defaults:
  transport: [rc, uc, ud, xrc]
  op: send
scenarios:
  latency:
    pattern: pingpong
    size: 64
  bandwidth:
    pattern: stream
    size: [1KiB, 64KiB]
    exclude: [{transport: ud, size: 64KiB}]
