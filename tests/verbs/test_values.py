"""Tests of the bindings that need no device."""

import errno
import pickle
import subprocess
import sys
from ipaddress import ip_address

import pytest

from verbs_cffi import verbs
from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import GidType, QPType, gids, paths, transitions

CONNECTION = verbs.Connection(verbs.Path(lid=1), remote_qp_num=2)
CONNECTED_RTR = "AV PATH_MTU DEST_QPN RQ_PSN"
RESPONDER_RTR = f"{CONNECTED_RTR} MAX_DEST_RD_ATOMIC MIN_RNR_TIMER"
REQUESTER_RTS = "SQ_PSN TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC"


@pytest.mark.parametrize(
    ("qp_type", "init", "rtr", "rts"),
    [
        (QPType.UD, "QKEY", "", "SQ_PSN"),
        (QPType.UC, "ACCESS_FLAGS", CONNECTED_RTR, "SQ_PSN"),
        (QPType.RC, "ACCESS_FLAGS", RESPONDER_RTR, REQUESTER_RTS),
        (QPType.XRC_SEND, "ACCESS_FLAGS", CONNECTED_RTR, REQUESTER_RTS),
        (QPType.XRC_RECV, "ACCESS_FLAGS", RESPONDER_RTR, "SQ_PSN TIMEOUT"),
    ],
)
def test_attribute_masks_match_kernel_requirements(qp_type, init, rtr, rts):
    for fields, names in (
        (transitions.build_init_fields(qp_type, 1, 0, 0, 0), f"PKEY_INDEX PORT {init}"),
        (transitions.build_rtr_fields(qp_type, CONNECTION), rtr),
        (transitions.build_rts_fields(qp_type, CONNECTION), rts),
    ):
        expected_mask = sum(getattr(lib, f"IBV_QP_{name}") for name in ["STATE", *names.split()])
        assert transitions.get_attribute_mask(fields) == expected_mask


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"mtu": 1500}, "mtu"),
        ({"remote_psn": 1 << 24}, "remote_psn"),
        ({"path": verbs.Path(sl=16)}, "sl"),
        ({"path": verbs.Path(gid=bytes(4))}, "16 bytes"),
        ({"path": verbs.Path(gid=bytes(16), flow_label=1 << 20)}, "flow_label"),
    ],
)
def test_out_of_range_fields_are_rejected(overrides, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        transitions.build_rtr_fields(QPType.RC, CONNECTION._replace(**overrides))


def test_path_round_trips_through_ibv_ah_attr():
    path = verbs.Path(9, bytes(range(16)), 3, 2, 5, 106, 32, 0xABCDE)
    assert (
        paths.parse_address_vector(
            ffi.new("struct ibv_ah_attr *", paths.build_address_vector(path))
        )
        == path
    )


def test_gids_sort_in_preference_order():
    expected_order = [
        verbs.GidEntry(index, ip_address(text).packed, gid_type, 0)
        for index, text, gid_type in [
            (7, "::ffff:192.0.2.1", GidType.ROCE_V2),
            (5, "2001:db8::1", GidType.ROCE_V2),
            (1, "fe80::1", GidType.ROCE_V2),
            (6, "::ffff:192.0.2.1", GidType.ROCE_V1),
        ]
    ]
    by_index = sorted(expected_order)
    assert sorted(by_index, key=gids.get_gid_sort_key) == expected_order
    assert str(expected_order[0].address) == "192.0.2.1"


def test_completion_errors_are_picklable():
    fields = {"wr_id": 2**64 - 1, "status": 12, "opcode": 128, "byte_len": 2**32 - 1, "imm": 5}
    fields |= {"has_imm": True, "qp_num": 6, "src_qp": 7, "vendor_err": 8, "timestamp": 2**63}
    completions = [verbs.Completion(**fields)]
    for error in verbs.CompletionError(completions), verbs.CompletionTimeout(completions, 2, 1):
        copy = pickle.loads(pickle.dumps(error))
        assert str(copy) == str(error)
        assert {name: getattr(copy.completions[0], name) for name in fields} == fields


def test_a_status_from_a_newer_library_still_has_a_name():
    assert verbs.Status(99).name == "UNKNOWN_99"
    assert "receive" in verbs.Status(13).cause


def test_verbs_error_is_picklable():
    error = pickle.loads(pickle.dumps(verbs.VerbsError("ibv_alloc_dm", errno.ENOSYS, "1 KiB")))
    assert error.unsupported
    assert str(error).startswith("ibv_alloc_dm(1 KiB) failed: ENOSYS; the device")


def test_importing_the_bindings_loads_no_slow_modules():
    program = (
        "import sys; before = set(sys.modules); from verbs_cffi.verbs import *; "
        "print(*set(sys.modules) - before)"
    )
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "verbs_cffi._native" in loaded_modules
    assert not {"cffi", "pycparser", "dataclasses", "socket", "ipaddress"} & set(loaded_modules)
