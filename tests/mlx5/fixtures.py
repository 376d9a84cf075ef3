"""Fixtures for the mock ConnectX. A refused command or a failed WQE fails the test."""

import functools

import pytest

from tests.gpu.libraries import install_emulated_gpus
from tests.mlx5.device import open_mlx5


@pytest.fixture(params=["infiniband", "roce"])
def link_layer(request):
    return request.param


@pytest.fixture
def mlx5(link_layer):
    with open_mlx5(roce=link_layer == "roce") as device:
        yield device


@pytest.fixture
def run_on_mlx5(run, mlx5, tmp_path):
    """`run_on_mlx5(YAML, *options)` runs a scenario through libmlx5, on hosts with one GPU."""
    return functools.partial(
        run, device=mlx5.name, env=mlx5.environment | install_emulated_gpus(tmp_path)
    )
