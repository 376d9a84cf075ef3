# How much bandwidth does an XRC write stream reach at each message size?
transport: xrc
pattern: stream
op: write
size: 64..1MiB
