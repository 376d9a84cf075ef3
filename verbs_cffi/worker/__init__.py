"""The process that runs a case on one host: device, buffers, queues and threads."""
