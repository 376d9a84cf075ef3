"""The address record, as rdma-core's programs send and print it."""

import re
import socket
from collections.abc import Sequence
from typing import Final, NamedTuple

from verbs_cffi.worker.errors import StepError

NO_GID: Final = bytes(16)


class AddressRecord(NamedTuple):
    """One QP; or in xsrq a pair, of which `qpn` is the one that receives."""

    lid: int = 0
    qpn: int = 0
    psn: int = 0
    gid: bytes = NO_GID
    send_qpn: int = 0
    srqn: int = 0


class RecordLayout:
    """A fixed number of records, each in hexadecimal: these fields, the GID, and a NUL."""

    def __init__(self, count: int, **digits: int) -> None:
        self._count, self._digits = count, digits
        widths = [*digits.values(), 2 * len(NO_GID)]
        self._pattern = re.compile(
            b":".join(b"([0-9a-fA-F]{%d})" % width for width in widths) + b"\0"
        )
        self._record_bytes = sum(widths) + len(widths)
        self.length = count * self._record_bytes

    def encode_records(self, records: Sequence[AddressRecord]) -> bytes:
        unused = [AddressRecord()] * (self._count - len(records))
        return b"".join(map(self._encode_record, [*records, *unused]))

    def decode_records(self, data: bytes) -> list[AddressRecord]:
        """Returns the records in use."""
        step = self._record_bytes
        records = [
            self._decode_record(data[offset : offset + step])
            for offset in range(0, len(data), step)
        ]
        if len(records) != self._count:
            raise StepError(f"received {len(records)} address records, expected {self._count}")
        used = [record for record in records if record != AddressRecord()]
        if not used or not all(record.qpn for record in records[: len(used)]):
            raise StepError("malformed address record: it has no QP number")
        return used

    def _encode_record(self, record: AddressRecord) -> bytes:
        fields = [f"{getattr(record, name):0{width}x}" for name, width in self._digits.items()]
        return ":".join([*fields, record.gid.hex()]).encode() + b"\0"

    def _decode_record(self, data: bytes) -> AddressRecord:
        if not (match := self._pattern.fullmatch(data)):
            expected_format = ":".join([*self._digits, "gid"]).upper()
            raise StepError(
                f"malformed address record {repr(data)[1:]}; expected {expected_format}"
                f" in hexadecimal, {self._record_bytes} bytes in total;"
                " run the same pingpong at both endpoints"
            )
        *numbers, gid = match.groups()
        fields = {name: int(text, 16) for name, text in zip(self._digits, numbers, strict=True)}
        return AddressRecord(**fields, gid=bytes.fromhex(gid.decode()))


def get_record_layout(variant: str) -> RecordLayout:
    if variant == "xsrq":
        return RecordLayout(1, lid=4, qpn=6, send_qpn=6, psn=6, srqn=6)
    return RecordLayout(256 if variant == "srq" else 1, lid=4, qpn=6, psn=6)


def format_gid(gid: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, gid)


def format_address_line(variant: str, side: str, record: AddressRecord) -> str:
    """`side` is local or remote."""
    lid, qpn, psn, gid, send_qpn, srqn = record
    if variant == "xsrq":
        return (
            f"{side:>8}: LID {lid:04x}, QPN RECV {qpn:06x} SEND {send_qpn:06x}, PSN {psn:06x},"
            f" SRQN {srqn:06x}, GID {format_gid(gid)}"
        )
    title = f"{side} address:"
    separator = ":" if (variant, side) == ("ud", "local") else ","  # matches rdma-core's output
    return (
        f"  {title:15} LID {lid:#06x}, QPN {qpn:#08x}, PSN {psn:#08x}{separator}"
        f" GID {format_gid(gid)}"
    )
