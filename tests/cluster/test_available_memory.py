"""The memory that a worker may allocate under cgroup v1 and v2."""

import pytest

from verbs_cffi.worker.host.system import get_available_memory

V1_FILES = {
    "memory/job/memory.limit_in_bytes": 1000,
    "memory/job/memory.usage_in_bytes": 900,
    "memory/job/memory.stat": "total_cache 500\ntotal_active_file 20\ntotal_inactive_file 30",
    "memory/job/step/memory.limit_in_bytes": 2**63 - 4096,
}
V2_FILES = {
    "job/memory.max": 1000,
    "job/memory.current": 900,
    "job/memory.stat": "file 500\nactive_file 20\ninactive_file 25\nslab_reclaimable 5",
    "job/step/memory.max": "max",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        ("4:memory:/job/step\n3:cpu:/\n0::/", V1_FILES, 150),
        ("0::/job/step", V2_FILES, 150),
        ("0::/other", V2_FILES, 4096),
        ("0::/", {"memory.max": 1000, "memory.current": 1100}, 0),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 1000}, 1000),
    ],
)
def test_usage_less_reclaimable_cache_is_subtracted(tmp_path, membership, files, expected_bytes):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    contents |= {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 4 kB"}
    for name, value in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert get_available_memory(str(tmp_path)) == expected_bytes
