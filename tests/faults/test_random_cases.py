"""Valid combinations of all keys complete with exact counts and verified data."""

import pytest

from tests.faults.case_generator import RandomCase, run_random_cases
from tests.faults.oracle import find_row_violations
from verbs_cffi.model.case import Case


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize("first_seed", [0, 60])
def test_random_cases_have_exact_counts(first_seed, tmp_path):
    violations = run_random_cases(tmp_path, range(first_seed, first_seed + 60))
    assert not violations, "\n".join(violations)


def test_generator_covers_every_key():
    generated_keys = {key for seed in range(120) for key in RandomCase(seed)}
    omitted_keys = {"device", "cpu", "timeout", "interval", "data_path", "gpu", "gpu_registration"}
    assert set(Case.__struct_fields__) - generated_keys == omitted_keys


def test_oracle_detects_an_incorrect_metric(run):
    requested = {"pattern": "stream", "iters": 7, "repeat": 1}
    row = run(str(requested)).row
    assert not list(find_row_violations(row, requested))
    for key in ("messages", "bytes", "lost", "mbit_s", "seconds"):
        assert list(find_row_violations(row | {key: row[key] + 1}, requested))
    assert list(find_row_violations(row, requested | {"emulator": {"rate": "0.001Mbit/s"}}))
