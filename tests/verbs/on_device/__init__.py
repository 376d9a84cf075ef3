"""Tests that open a device in-process. test_on_devices.py runs them on each device.

On a host with a NIC, set the device name and the IP address of its interface:

    VERBS_DEVICE=mlx5_0 VERBS_ADDRESS=192.0.2.1 pytest tests/verbs/on_device/check_*.py
"""
