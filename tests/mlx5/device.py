"""A mock ConnectX-6 under the real libibverbs and libmlx5. mock/mlx5.h lists its limits."""

from contextlib import AbstractContextManager
from pathlib import Path

from tests.support.mock_device import MockDevice, open_mock


def open_mlx5(
    *, roce: bool = False, discard: bool = False, trace: bool = False, extension: Path | None = None
) -> AbstractContextManager[MockDevice]:
    """With `discard`, RDMA writes and reads complete without transferring data."""
    return open_mock(
        "mlx5",
        "mlx5_0",
        extension,
        MOCK_MLX5_ROCE=roce,
        MOCK_MLX5_DISCARD=discard,
        MOCK_UVERBS_TRACE=trace,
    )
