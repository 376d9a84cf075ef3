"""Injects the fault that the CORRUPTION variable names into a worker."""

import ctypes
import os

from msgspec.structs import replace
lazy import tracing

from verbs_cffi.verbs import cm
from verbs_cffi.worker.host import discovery, interfaces
from verbs_cffi.worker.memory.message_buffers import MessageBuffers

CORRUPTION = os.environ["CORRUPTION"]


def fill_and_flip_bit(buffers, run_number, original=MessageBuffers.fill_slots):
    """Flips one bit in the middle of the first source slot."""
    original(buffers, run_number)
    if buffers.source.slot_count:
        buffers.source.memory[buffers._case.size // 2] ^= 0x10
        buffers._source.copy_from_host()


def corrupt_first_message():
    """The second post restores the bit, so a later message overwrites it at the receiver."""

    def toggle_bit_on_post(qp, first_request):
        sge = ctypes.cast(first_request, ctypes.POINTER(tracing.SendRequest))[0].sg_list[0]
        addresses = tracing.trace["addresses"]
        if sge.length == 200 and len(addresses) < 2:
            addresses.append(sge.addr)
            ctypes.c_uint8.from_address(addresses[0] + 100).value ^= 0x10

    tracing.record_post = toggle_bit_on_post


def get_corrupt_remote_buffer(buffers, srq_number, original=MessageBuffers.get_remote_buffer):
    remote_buffer = original(buffers, srq_number)
    return replace(remote_buffer, **{CORRUPTION: getattr(remote_buffer, CORRUPTION) ^ 0x40})


def list_no_interfaces(device_name, link_layer, gids):
    return interfaces.list_interfaces("mlx5_0", link_layer, gids, net_directory="/nonexistent")


def transition_with_path_defaults(link, *states, original=cm.Link._transition_qp):
    """Simulates a subnet manager or default_roce_tos that supplies the unset path settings."""
    settings = link._settings
    defaults = {"sl": 3, "traffic_class": 106, "mtu": 2048}
    link._settings = settings._replace(
        **{name: value for name, value in defaults.items() if getattr(settings, name) is None}
    )
    original(link, *states)


if CORRUPTION == "byte":
    MessageBuffers.fill_slots = fill_and_flip_bit
elif CORRUPTION == "first_message":
    corrupt_first_message()
elif CORRUPTION in ("rkey", "srq_number"):
    MessageBuffers.get_remote_buffer = get_corrupt_remote_buffer
elif CORRUPTION == "no_address":
    discovery.list_interfaces = list_no_interfaces
elif CORRUPTION == "path_defaults":
    cm.Link._transition_qp = transition_with_path_defaults
elif CORRUPTION == "no_connect_request":
    cm.OutgoingLink.start = lambda *_: None
