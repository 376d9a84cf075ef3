"""The attributes that each QP type requires for INIT, RTR and RTS. Any other is an error."""

from verbs_cffi._native import lib
from verbs_cffi.verbs.enums import QPState, QPType
from verbs_cffi.verbs.paths import Connection, build_address_vector, check_field_range

_MASK_BITS = {
    "qp_state": lib.IBV_QP_STATE,
    "pkey_index": lib.IBV_QP_PKEY_INDEX,
    "port_num": lib.IBV_QP_PORT,
    "qkey": lib.IBV_QP_QKEY,
    "qp_access_flags": lib.IBV_QP_ACCESS_FLAGS,
    "ah_attr": lib.IBV_QP_AV,
    "path_mtu": lib.IBV_QP_PATH_MTU,
    "dest_qp_num": lib.IBV_QP_DEST_QPN,
    "rq_psn": lib.IBV_QP_RQ_PSN,
    "max_dest_rd_atomic": lib.IBV_QP_MAX_DEST_RD_ATOMIC,
    "min_rnr_timer": lib.IBV_QP_MIN_RNR_TIMER,
    "sq_psn": lib.IBV_QP_SQ_PSN,
    "timeout": lib.IBV_QP_TIMEOUT,
    "retry_cnt": lib.IBV_QP_RETRY_CNT,
    "rnr_retry": lib.IBV_QP_RNR_RETRY,
    "max_rd_atomic": lib.IBV_QP_MAX_QP_RD_ATOMIC,
}
_MTU_CODES = {256: 1, 512: 2, 1024: 3, 2048: 4, 4096: 5}
_RESPONDERS = (QPType.RC, QPType.XRC_RECV)
_REQUESTERS = (QPType.RC, QPType.XRC_SEND, QPType.DCI)
_DATAGRAM_TYPES = (QPType.UD, QPType.SRD)

type Fields = dict[str, object]
"""Members of an `ibv_qp_attr`."""


def get_attribute_mask(fields: Fields) -> int:
    return sum(_MASK_BITS[name] for name in fields)


def encode_mtu(mtu: int) -> int:
    if mtu not in _MTU_CODES:
        raise ValueError(f"mtu must be one of {list(_MTU_CODES)}, not {mtu}")
    return _MTU_CODES[mtu]


def build_init_fields(
    qp_type: QPType, port: int, pkey_index: int, access: int, qkey: int
) -> Fields:
    fields: Fields = {"qp_state": QPState.INIT, "port_num": port, "pkey_index": pkey_index}
    if qp_type == QPType.DCI:
        return fields
    return fields | ({"qkey": qkey} if qp_type in _DATAGRAM_TYPES else {"qp_access_flags": access})


def build_rtr_fields(qp_type: QPType, connection: Connection | None) -> Fields:
    fields: Fields = {"qp_state": QPState.RTR}
    if qp_type in _DATAGRAM_TYPES:
        return fields
    connection = _require_connection(qp_type, connection)
    fields["ah_attr"] = build_address_vector(connection.path)
    fields["path_mtu"] = encode_mtu(connection.mtu)
    if qp_type.is_connected:
        fields["dest_qp_num"] = check_field_range("remote_qp_num", connection.remote_qp_num, 24)
        fields["rq_psn"] = check_field_range("remote_psn", connection.remote_psn, 24)
    if qp_type in _RESPONDERS:
        depth = connection.max_dest_rd_atomic
        fields["max_dest_rd_atomic"] = check_field_range("max_dest_rd_atomic", depth, 8)
    if qp_type in (*_RESPONDERS, QPType.DCT):
        fields["min_rnr_timer"] = check_field_range("min_rnr_timer", connection.min_rnr_timer, 5)
    return fields


def build_rts_fields(qp_type: QPType, connection: Connection | None) -> Fields:
    psn = check_field_range("local_psn", connection.local_psn, 24) if connection else 0
    fields: Fields = {"qp_state": QPState.RTS, "sq_psn": psn}
    if qp_type in (*_DATAGRAM_TYPES, QPType.UC):
        return fields
    connection = _require_connection(qp_type, connection)
    fields["timeout"] = check_field_range("timeout", connection.timeout, 5)
    if qp_type in _REQUESTERS:
        fields["retry_cnt"] = check_field_range("retry", connection.retry, 3)
        fields["rnr_retry"] = check_field_range("rnr_retry", connection.rnr_retry, 3)
        fields["max_rd_atomic"] = check_field_range("max_rd_atomic", connection.max_rd_atomic, 8)
    return fields


def _require_connection(qp_type: QPType, connection: Connection | None) -> Connection:
    if connection is None:
        raise ValueError(f"a QP of type {qp_type.name} requires a Connection")
    return connection
