"""The pingpongs' input: command lines and address records."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verbs_cffi.compat.pingpong import flags
from verbs_cffi.compat.pingpong.address_record import AddressRecord, get_record_layout
from verbs_cffi.worker.errors import StepError

COMMON = "-p --port -d --ib-dev -i --ib-port -s --size -n -l --sl -e --events -g --gid-idx -c"
TIMED = "-r --rx-depth --iters --chk"
RDMA_CORE_FLAGS = {
    "rc": f"{TIMED} -m --mtu -o --odp -O --iodp -P --prefetch -t --ts -j --dm -N --new_send"
    " -U --allow-cc-unprotected",
    "uc": f"{TIMED} -m --mtu",
    "ud": TIMED,
    "srq": f"{TIMED} -m --mtu -q --num-qp -o --odp",
    "xsrq": "-m --mtu --clients --num_tests -o --odp",
}

variants = st.sampled_from(["rc", "srq", "xsrq"])
numbers = st.integers(1, (1 << 24) - 1)
gids, zero = st.binary(min_size=16, max_size=16), st.just(0)
records = st.builds(AddressRecord, st.integers(0, 0xFFFF), numbers, numbers, gids, zero, zero)


def parse_line(variant, line):
    return flags.parse_options(f"{variant}_pingpong", line.split())


@pytest.mark.parametrize("variant", RDMA_CORE_FLAGS)
def test_help_lists_every_rdma_core_flag(variant, capsys):
    with pytest.raises(SystemExit):
        parse_line(variant, "--help")
    listed_flags = {
        token for token in capsys.readouterr().out.replace(",", " ").split() if token[0] == "-"
    }
    assert listed_flags == {
        *f"{COMMON} {RDMA_CORE_FLAGS[variant]} -h --help --device --timeout".split()
    }


def test_flags_are_read_as_getopt_and_strtol_read_them():
    options = parse_line("rc", "-eNtOP -s0x100 node-a --iters=010 --gid 3 -l 2 -m 512 -r 9 -i 2")
    case = options.case
    assert (options.host, case.size, case.iters, case.gid) == ("node-a", 256, 8, 3)
    assert (case.sl, case.mtu, case.rx_depth, case.ib_port) == (2, 512, 9, 2)
    assert case.events & case.new_send & case.timestamps & case.prefetch
    memories = [parse_line("rc", line).case.memory for line in ("-o", "-oO", "-j", "-g -1")]
    assert memories == ["odp", "implicit_odp", "nic", "auto"]


def test_the_client_count_applies_only_to_the_server():
    assert [parse_line("xsrq", line).case.iters for line in ("-c 3", "-c 3 node-a")] == [15, 5]


@pytest.mark.parametrize(
    ("variant", "line", "expected_message"),
    [
        ("rc", "-s 4K", "'4K' is not an integer"),
        ("rc", "-n 0", "from 1 to"),
        ("rc", "-p 65536", "from 1 to 65535"),
        ("rc", "-m 1500", "-m must be one of"),
        ("rc", "-P", "needs on-demand paging"),
        ("rc", "-j -O", "cannot be paged"),
        ("rc", "-U -j", "-U cannot be combined"),
        ("rc", "one two", "unrecognized arguments: two"),
        ("ud", "-m 1024 node-a", "unrecognized arguments: -m"),
        ("srq", "-q 256", "from 1 to 255"),
        ("srq", "-r 15", "too few for 16 QPs"),
    ],
)
def test_bad_command_lines(variant, line, expected_message, capsys):
    with pytest.raises(SystemExit) as caught:
        parse_line(variant, line)
    assert caught.value.code == 2
    assert expected_message in capsys.readouterr().err


def test_record_encoding():
    record = AddressRecord(
        lid=1, qpn=0x2A, psn=0xABCDEF, gid=bytes(range(16)), send_qpn=0x2B, srqn=7
    )
    gid = b"000102030405060708090a0b0c0d0e0f\0"
    assert get_record_layout("rc").encode_records([record]) == b"0001:00002a:abcdef:" + gid
    assert (
        get_record_layout("xsrq").encode_records([record])
        == b"0001:00002a:00002b:abcdef:000007:" + gid
    )
    assert get_record_layout("srq").length == 13_312


@given(variants, st.lists(records, min_size=1, max_size=3))
def test_records_round_trip(variant, sent):
    layout, sent = get_record_layout(variant), sent if variant == "srq" else sent[:1]
    assert layout.decode_records(layout.encode_records(sent)) == sent


@given(variants, records, st.integers(0, 70), st.integers(0, 3), st.binary(max_size=3))
def test_a_corrupted_record_is_decoded_exactly_or_rejected(
    variant, record, offset, deleted_count, inserted
):
    layout = get_record_layout(variant)
    original = layout.encode_records([record])
    corrupted = original[:offset] + inserted + original[offset + deleted_count :]
    try:
        decoded = layout.encode_records(layout.decode_records(corrupted))
    except StepError as error:
        decoded = str(error)
    assert decoded == corrupted.lower() or (isinstance(decoded, str) and decoded.isprintable())


@given(variants, records, st.integers(0, 51), st.binary(max_size=70))
def test_partial_records_and_random_bytes_are_rejected(variant, record, length, random_bytes):
    layout = get_record_layout(variant)
    for data in layout.encode_records([record])[:length], random_bytes, layout.encode_records([]):
        with pytest.raises(StepError, match="address record"):
            layout.decode_records(data)
