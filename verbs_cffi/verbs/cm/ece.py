"""Enhanced connection establishment (ECE): vendor options, such as selective repeat.

librdmacm negotiates them only for the QPs that it creates. These functions take the same steps for
the caller's QP. A provider applies the options at the QP's next state transition.
"""

import errno

from verbs_cffi._native import ffi
from verbs_cffi.verbs.errors import CData, VerbsError, call_verb


def offer_options(cm_id: CData, qp: CData) -> None:
    """Puts the QP's current options in the connection request or reply."""
    if (local := _query_options("vc_ibv_query_ece", qp)).vendor_id:
        _call_if_supported("vc_rdma_set_local_ece", cm_id, local)


def apply_request(cm_id: CData, qp: CData) -> None:
    """The passive endpoint takes the requested options, or none if the vendors differ."""
    if (remote := _query_options("vc_rdma_get_remote_ece", cm_id)).vendor_id:
        _set_options(qp, _query_options("vc_ibv_query_ece", qp), remote)


def apply_reply(cm_id: CData, qp: CData) -> None:
    """The active endpoint takes the accepted options, or none if the peer has no ECE."""
    local = _query_options("vc_ibv_query_ece", qp)
    remote = _query_options("vc_rdma_get_remote_ece", cm_id)
    if local.vendor_id and remote.vendor_id not in (0, local.vendor_id):
        remedy = f"the reply has ECE vendor_id {remote.vendor_id:#x}, not {local.vendor_id:#x}"
        raise VerbsError("rdma_connect", errno.EINVAL, remedy=remedy)
    _set_options(qp, local, remote)


def _set_options(qp: CData, local: CData, remote: CData) -> None:
    if local.vendor_id:
        local.options = remote.options if remote.vendor_id == local.vendor_id else 0
        _call_if_supported("vc_ibv_set_ece", qp, local)


def _query_options(verb: str, handle: CData) -> CData:
    """`vendor_id` is 0 in the result if ECE is unsupported."""
    ece = ffi.new("struct vc_ece *")
    _call_if_supported(verb, handle, ece)
    return ece


def _call_if_supported(verb: str, handle: CData, ece: CData) -> None:
    try:
        call_verb(verb, handle, ece)
    except VerbsError as error:
        if not error.unsupported:
            raise
