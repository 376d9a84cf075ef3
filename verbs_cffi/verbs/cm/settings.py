"""Overrides for the parameters of an rdma_cm connection."""

from typing import NamedTuple

from verbs_cffi.verbs.enums import Access
from verbs_cffi.verbs.errors import CData
from verbs_cffi.verbs.paths import Path, check_field_range
from verbs_cffi.verbs.transitions import encode_mtu

_FIELD_BITS = {
    "max_rd_atomic": 8,
    "max_dest_rd_atomic": 8,
    "timeout": 5,
    "retry": 3,
    "rnr_retry": 3,
    "min_rnr_timer": 5,
    "pkey_index": 16,
    "sl": 4,
    "traffic_class": 8,
    "hop_limit": 8,
    "flow_label": 20,
}
_PATH_FIELDS = ("sl", "traffic_class", "hop_limit", "flow_label")


class Settings(NamedTuple):
    """None keeps rdma_cm's value. Fields have the same meaning as in `Connection` and `Path`."""

    access: Access | None = None
    max_rd_atomic: int = 1  # negotiated: the minimum of this and the peer's limit
    max_dest_rd_atomic: int = 1
    timeout: int | None = None
    retry: int = 7
    rnr_retry: int = 7
    min_rnr_timer: int = 12  # rdma_cm's default delays each RNR retry by 655 ms
    mtu: int | None = None  # must be equal on both endpoints
    pkey_index: int | None = None
    sl: int | None = None
    traffic_class: int | None = None
    hop_limit: int | None = None
    flow_label: int | None = None


def validate_settings(settings: Settings) -> None:
    for name, bits in _FIELD_BITS.items():
        check_field_range(name, getattr(settings, name) or 0, bits)
    if settings.mtu is not None:
        encode_mtu(settings.mtu)


def apply_path_settings(path: Path, settings: Settings) -> Path:
    overrides = {name: getattr(settings, name) for name in _PATH_FIELDS}
    return path._replace(**{name: value for name, value in overrides.items() if value is not None})


def apply_qp_settings(attr: CData, settings: Settings) -> None:
    """Updates an `ibv_qp_attr`. Only fields in the transition's mask, left as is, take effect."""
    route = attr.ah_attr.grh
    for owner, name, value in (
        (attr, "qp_access_flags", settings.access),
        (attr, "max_rd_atomic", min(attr.max_rd_atomic, settings.max_rd_atomic)),
        (attr, "max_dest_rd_atomic", min(attr.max_dest_rd_atomic, settings.max_dest_rd_atomic)),
        (attr, "timeout", settings.timeout),
        (attr, "retry_cnt", settings.retry),
        (attr, "rnr_retry", settings.rnr_retry),
        (attr, "min_rnr_timer", settings.min_rnr_timer),
        (attr, "path_mtu", settings.mtu and encode_mtu(settings.mtu)),
        (attr, "pkey_index", settings.pkey_index),
        (attr.ah_attr, "sl", settings.sl),
        (route, "traffic_class", settings.traffic_class),
        (route, "hop_limit", settings.hop_limit),
        (route, "flow_label", settings.flow_label),
    ):
        if value is not None:
            setattr(owner, name, value)
