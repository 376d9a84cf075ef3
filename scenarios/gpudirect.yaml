# Does GPU memory reach the bandwidth of host memory? Each endpoint uses the GPU that is nearest to
# its NIC. For AMD GPUs, add --set 'memory=[host, rocm]'; for emulated ones, --set emulator.gpus=1.
pattern: stream
op: [write, read]
size: [64KiB, 1MiB, 8MiB]
qps: 2
memory: [host, cuda]
