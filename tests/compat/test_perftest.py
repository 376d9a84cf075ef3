import re
import shlex
import subprocess

import pytest
from msgspec.structs import replace

from verbs_cffi.cli.from_perftest import main
from verbs_cffi.compat.perftest.flags import NoEquivalentError, build_perftest_argv
from verbs_cffi.compat.perftest.translate import translate_command
from verbs_cffi.model.case import Case, OfferedLoad
from verbs_cffi.model.host import Host
from verbs_cffi.model.job import Limit
from verbs_cffi.model.keys import AUTO


@pytest.fixture
def load_command(load_text):
    return lambda command: load_text(translate_command(command).to_yaml())


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("ib_write_bw", {"pattern": "stream", "op": "write", "size": 65536, "iters": 5000}),
        ("ib_read_bw", {"op": "read", "iters": 1000, "repeat": 1, "warmup": 0}),
        ("ib_send_lat", {"pattern": "pingpong", "size": 2, "rx_depth": 512, "tx_depth": 1}),
        ("ib_atomic_lat -A CMP_AND_SWAP", {"op": "cmp_swap", "size": 8}),
        ("ib_send_bw -c UD -m 2048", {"size": 2048, "rx_depth": 1000, "credits": False}),
        ("ib_write_bw -bs4K --iters=010 --tx 0x10", {"size": 4096, "iters": 8, "tx_depth": 16}),
        ("ib_write_bw --write_with_imm -D 10 -n 7", {"op": "write_imm", "duration": 10}),
        ("ib_write_bw --run_infinitely", {"duration": "forever", "interval": 5}),
        ("ib_read_bw -a --run_infinitely -D 2 -n 9", {"duration": "forever", "interval": 2}),
        ("ib_write_lat --write_with_imm", {"relaxed_ordering": False}),
        ("/opt/bin/ib_read_bw \\\n -R -T 96", {"connect": "rdma_cm", "traffic_class": 96}),
        ("ib_write_bw -c DC", {"transport": "dc", "size": 65536}),
        ("ib_send_bw -c SRD -e", {"transport": "srd", "size": 8192, "cq_mod": AUTO}),
        ("ib_read_bw -c SRD --use_old_post_send", {"transport": "srd", "size": 65536}),
        ("ib_write_bw --rate_limit 2.5", {"rate": OfferedLoad(amount=2.5e9, unit="bit/s")}),
        (
            "ib_write_bw --rate_units=p --rate_limit=9",
            {"rate": OfferedLoad(amount=9, unit="message/s")},
        ),
    ],
)
def test_flags_and_defaults_are_translated(load_command, command, keys):
    (job,) = load_command(command)
    assert {name: getattr(job.case, name) for name in keys} == keys


def test_all_sizes(load_command):
    assert [job.case.size for job in load_command("ib_read_lat -a")] == [2**n for n in range(1, 24)]
    assert load_command("ib_send_bw -a -c UD")[-1].case.size == 4096
    assert load_command("ib_send_bw -a -c SRD")[-1].case.size == 8192


def test_server_and_limits(load_command):
    (job,) = load_command("ib_write_bw 'a;b' -w 100 -y 2")
    assert job.hosts == (Host(name="server", ssh="a;b"), Host(name="client"))
    assert job.limits == (
        Limit(metric="bandwidth", min=800 * 2**20),
        Limit(metric="message_rate", min=2e6),
    )
    assert load_command("ib_write_bw -w 90 --report_gbits")[0].limits[0].min == 9e10


def test_untranslated_parts_are_reported(load_text, capsys):
    command = "numactl -N 0 ib_write_bw -F --use_hl 0 --mmap='a\nop: read' 2>&1 | tee log"
    assert main([command]) == 0
    out, err = capsys.readouterr()
    for part in ("numactl -N 0", "-F", "--use_hl 0", "--mmap a", "tee log"):
        assert part in err
    (job,) = load_text(out)
    assert (job.case.op, job.hosts[0].ssh) == ("write", None)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("", "expected a command line"),
        ("iperf -c a", "expected a command line"),
        ("ib_write_bw --fast", "--fast not recognized"),
        ("ib_write_bw -s", "-s requires argument"),
        ("ib_write_bw -s big", "-s big: expected a size"),
        ("ib_write_bw -c RawEth", "-c RawEth: this transport is not supported"),
        ("ib_read_bw --write_with_imm", "for the ib_write programs"),
        ("ib_atomic_bw -a", "always 8 bytes"),
        ("ib_write_bw --use_cuda=first", "--use_cuda first: expected an index or a PCI bus id"),
        ("ib_write_bw --use_cuda_dmabuf", "--use_cuda_dmabuf requires --use_cuda"),
        ("ib_write_bw --use_cuda=0 --use_rocm=0", "--use_rocm conflicts with --use_cuda"),
        ("ib_write_bw a b", "one server"),
    ],
)
def test_bad_command(capsys, command, expected_message):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert not out
    assert expected_message in err


STREAM = Case(pattern="stream", size=64, iters=1000, device="absent0")
CASES = [
    replace(STREAM, op="write", transport="xrc", xrc=True, qps=4, post_list=8, cq_mod=4, inline=64),
    replace(STREAM, op="read", rd_atomic=4, tx_depth=64, bidirectional=True, mtu=1024, gid=0),
    replace(STREAM, op="cmp_swap", size=8, sl=3, traffic_class=96, qp_timeout=18, retry=3),
    replace(STREAM, srq=True, rx_depth=64, events=True, connect="rdma_cm", traffic_class=8),
    replace(STREAM, op="write", iters=-1, duration=3.0, memory="odp", relaxed_ordering=False),
    replace(STREAM, pattern="pingpong", transport="ud", ib_port=2, memory="hugepages"),
]


@pytest.mark.parametrize("case", CASES)
def test_a_case_round_trips_through_a_command_line(load_command, case):
    (job,) = load_command(shlex.join(build_perftest_argv(case)))
    changed_keys = [
        name for name in Case.__struct_fields__ if getattr(case, name) != getattr(Case(), name)
    ]
    assert [getattr(job.case, name) for name in changed_keys] == [
        getattr(case, name) for name in changed_keys
    ]


@pytest.mark.parametrize("case", CASES)
def test_perftest_accepts_the_flags(case):
    """It looks for the device, which does not exist, only once it has accepted every flag."""
    resolved = replace(case, rd_atomic=16, inline=0, rx_depth=500, qps=1, flow_label=0, pkey=0xFFFF)
    for argv in (build_perftest_argv(case), build_perftest_argv(resolved, pkey_index=1)):
        process = subprocess.run(argv, capture_output=True, text=True, timeout=30, check=False)
        assert re.search(
            "Did not detect devices|absent0 not found", process.stdout + process.stderr
        )


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"op": "memcpy"}, "no equivalent of op: memcpy"),
        ({"threads": 2}, "no equivalent of threads: 2"),
        ({"iters": -1, "duration": "forever"}, "no equivalent of duration: forever"),
        ({"pattern": "pingpong", "op": "write", "memory": "cuda"}, "use op=write_imm"),
        ({"iters": 4}, "at least 5"),
        ({"duration": 0.5}, "whole seconds"),
        ({"tx_depth": 20_000}, "tx_depth up to 15000"),
        ({"post_list": 7}, "multiple of post_list"),
        ({"pattern": "pingpong", "qps": 2}, "one QP"),
        ({"transport": "xrc", "connect": "rdma_cm"}, "only for RC and UD"),
    ],
)
def test_unsupported_case_raises_no_equivalent_error(keys, reason):
    with pytest.raises(NoEquivalentError, match=reason):
        build_perftest_argv(replace(STREAM, **keys))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--use_cuda=1", ("cuda", 1, "auto")),
        ("--use_cuda=0 --use_cuda_dmabuf", ("cuda", 0, "dmabuf")),
        ("--use_cuda_bus_id=0000:3b:00.0", ("cuda", "0000:3b:00.0", "auto")),
        (
            "--use_cuda=2 --use_cuda_dmabuf --use_cuda_pcie_mapping --use_data_direct",
            ("cuda", 2, "data_direct"),
        ),
        ("--use_rocm=3 --use_rocm_dmabuf", ("rocm", 3, "dmabuf")),
    ],
)
def test_gpu_flags_round_trip(load_command, flags, expected):
    (job,) = load_command(f"ib_write_bw {flags}")
    assert (job.case.memory, job.case.gpu, job.case.gpu_registration) == expected
    assert " ".join(build_perftest_argv(job.case)).endswith(flags)
