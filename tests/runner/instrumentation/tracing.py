"""Records a worker's libibverbs calls in TRACE_DIRECTORY, as one JSON line per case."""

import ctypes
import json
import os
from collections import defaultdict
from pathlib import Path

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs import errors
from verbs_cffi.verbs.lifetime import get_pointer_address
from verbs_cffi.worker.execution.active_case import ActiveCase

# Indices of function pointers from the start of an ibv_context, which is a stable ABI.
POST_SEND_INDEX, REQ_NOTIFY_CQ_INDEX = 26, 13
ContextOperation = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
QP_ATTRIBUTE_MASKS = {
    "pkey_index": lib.IBV_QP_PKEY_INDEX,
    "path_mtu": lib.IBV_QP_PATH_MTU,
    "timeout": lib.IBV_QP_TIMEOUT,
    "retry_cnt": lib.IBV_QP_RETRY_CNT,
    "max_rd_atomic": lib.IBV_QP_MAX_QP_RD_ATOMIC,
    "max_dest_rd_atomic": lib.IBV_QP_MAX_DEST_RD_ATOMIC,
    "qp_access_flags": lib.IBV_QP_ACCESS_FLAGS,
}

trace = defaultdict(list)
regions_by_lkey = {}
live_callbacks = []


class Sge(ctypes.Structure):
    _fields_ = (("addr", ctypes.c_uint64), ("length", ctypes.c_uint32), ("lkey", ctypes.c_uint32))


class SendRequest(ctypes.Structure):
    pass


SendRequest._fields_ = (
    ("wr_id", ctypes.c_uint64),
    ("next", ctypes.POINTER(SendRequest)),
    ("sg_list", ctypes.POINTER(Sge)),
    ("num_sge", ctypes.c_int),
    ("opcode", ctypes.c_int),
    ("flags", ctypes.c_uint),
)


def record_post(qp, first_request):
    """Runs before the provider's post_send."""
    chain, pointer = [], ctypes.cast(first_request, ctypes.POINTER(SendRequest))
    while pointer:
        request, sge = pointer[0], pointer[0].sg_list[0]
        chain.append(
            {"qp": qp, "opcode": request.opcode, "flags": request.flags, "length": sge.length}
            | regions_by_lkey[sge.lkey]
        )
        pointer = request.next
    trace["posts"].append(chain)


def record_notify_request(*_):
    trace["calls"].append("ibv_req_notify_cq")


def intercept_operation(context, index, record_call):
    table = ctypes.cast(get_pointer_address(context), ctypes.POINTER(ctypes.c_void_p))
    original = ContextOperation(table[index])

    @ContextOperation
    def call_traced(first, second, third):
        record_call(first, second)
        return original(first, second, third)

    live_callbacks.append(call_traced)
    table[index] = ctypes.cast(call_traced, ctypes.c_void_p).value


def record_path(ah_attr):
    trace["sl"].append(ah_attr.sl)
    for name in ("sgid_index", "traffic_class", "hop_limit", "flow_label") * ah_attr.is_global:
        trace[name].append(getattr(ah_attr.grh, name))


def find_mapping(address):
    """Returns the file name and page size of the mapping that contains `address`."""
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for fields in map(str.split, lines):
        start, _, stop = fields[0].partition("-")
        if stop and int(start, 16) <= address < int(stop, 16):
            page_size_line = next(line for line in lines if line.startswith("KernelPageSize"))
            return {"file": " ".join(fields[5:]), "page_kib": int(page_size_line.split()[1])}
    return {"file": None}


class TracedLibrary:
    def __getattr__(self, verb):
        def call_traced(*arguments):
            trace["calls"].append(verb)
            self.record_arguments(verb, *arguments)
            result = getattr(lib, verb)(*arguments)
            if result:
                self.record_result(verb, result, *arguments)
            return result

        return call_traced

    def record_arguments(self, verb, _=None, attr=None, mask=0, *other_arguments):
        if verb == "ibv_create_qp_ex":
            for name in ("max_send_wr", "max_recv_wr", "max_inline_data"):
                trace[name].append(getattr(attr.cap, name))
            trace["qp_type"].append(attr.qp_type)
            trace["send_ops"].append(attr.send_ops_flags)
            trace["has_srq"].append(bool(attr.srq))
            trace["scatter_to_cqe"].append(os.environ.get("MLX5_SCATTER_TO_CQE"))
        elif verb in ("ibv_create_srq", "ibv_create_srq_ex"):
            trace["srq_depth"].append(attr.attr.max_wr)
        elif verb == "ibv_create_ah":
            record_path(attr)
        elif verb == "ibv_modify_qp":
            for name in (name for name, bit in QP_ATTRIBUTE_MASKS.items() if mask & bit):
                trace[name].append(getattr(attr, name))
            if mask & lib.IBV_QP_AV:
                record_path(attr.ah_attr)

    def record_result(self, verb, handle, *arguments):
        if verb == "ibv_open_device":
            intercept_operation(handle, POST_SEND_INDEX, record_post)
            intercept_operation(handle, REQ_NOTIFY_CQ_INDEX, record_notify_request)
        elif verb == "ibv_reg_mr":
            address = int(ffi.cast("uintptr_t", arguments[1]))
            regions_by_lkey[handle.lkey] = {"access": int(arguments[-1])} | find_mapping(address)
        elif verb == "ibv_reg_dm_mr":
            regions_by_lkey[handle.lkey] = {"access": int(arguments[-1]), "file": "device memory"}


def write_trace_and_close(active_case, original=ActiveCase.close):
    plan = active_case._prepare_request.endpoints[-1]
    entry = {"timeout": plan.case.timeout, "is_server": plan.is_server, "trace": trace}
    with Path(os.environ["TRACE_DIRECTORY"], f"{os.getpid()}.trace").open("a") as trace_file:
        print(json.dumps(entry), file=trace_file)
    trace.clear()
    return original(active_case)


errors.lib = TracedLibrary()
ActiveCase.close = write_trace_and_close
