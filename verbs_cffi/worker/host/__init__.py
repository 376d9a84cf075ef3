"""Reads the state of the host: CPUs, devices, interfaces and port counters."""
