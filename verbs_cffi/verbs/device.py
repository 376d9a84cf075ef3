"""Device contexts and protection domains."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from verbs_cffi._native import ffi, lib
from verbs_cffi.verbs.attributes import (
    DeviceAttributes,
    PortAttributes,
    convert_from_network_order,
    get_sysfs_path,
    query_device,
    query_port,
)
from verbs_cffi.verbs.device_list import get_device_name, open_device_list
from verbs_cffi.verbs.enums import EventType
from verbs_cffi.verbs.errors import CData, VerbsError, call_verb, create_handle
from verbs_cffi.verbs.gids import GidEntry, get_gid_sort_key, query_gids
from verbs_cffi.verbs.lifetime import Resource, RootResource, defer_close

_QP_EVENTS = {*range(EventType.QP_FATAL, EventType.DEVICE_FATAL), EventType.QP_LAST_WQE_REACHED}
_PORT_EVENTS = {
    *range(EventType.PORT_ACTIVE, EventType.SRQ_ERR),
    EventType.CLIENT_REREGISTER,
    EventType.GID_CHANGE,
}


class AsyncEvent(NamedTuple):
    type: EventType
    qp_num: int | None = None
    port: int | None = None

    def __str__(self) -> str:
        if self.qp_num is not None:
            return f"{self.type.name} on QP {self.qp_num:#x}"
        return self.type.name if self.port is None else f"{self.type.name} on port {self.port}"


class Device(RootResource):
    """An open device (`ibv_context`), and the parent of every resource created on it."""

    _destructor = "ibv_close_device"

    def __init__(self, context: CData) -> None:
        """Use `Device.open`."""
        super().__init__(context)
        self.name = get_device_name(context.device)
        os.set_blocking(context.async_fd, False)

    @staticmethod
    def open(name: str | None = None) -> Device:
        """Opens the device called `name`, or the first device if `name` is None."""
        with open_device_list() as devices:
            selected_name = next(iter(devices), "") if name is None else name
            if selected_name not in devices:
                remedy = f"this host has {', '.join(devices) or 'no RDMA device'}"
                raise VerbsError("ibv_open_device", errno.ENODEV, selected_name, remedy)
            return Device(
                create_handle("ibv_open_device", devices[selected_name], detail=selected_name)
            )

    @cached_property
    @defer_close
    def attributes(self) -> DeviceAttributes:
        return query_device(self.handle)

    @property
    @defer_close
    def sysfs_path(self) -> str:
        """The device's sysfs directory. For a software device it may be empty or nonexistent."""
        return get_sysfs_path(self.handle)

    @defer_close
    def port(self, number: int = 1) -> PortAttributes:
        return query_port(self.handle, number)

    def ports(self) -> list[PortAttributes]:
        return [self.port(number + 1) for number in range(self.attributes.port_count)]

    @defer_close
    def gids(self, port: int = 1) -> list[GidEntry]:
        """Returns the GIDs in use. The table is sparse: use `gid_index`, not the list index."""
        max_entries = sum(attributes.gid_table_length for attributes in self.ports())
        return query_gids(self.handle, self.port(port), max_entries)

    def preferred_gid(self, port: int = 1) -> GidEntry:
        """Returns the GID most likely to reach a peer, preferring RoCE v2, routable and IPv4."""
        if entries := self.gids(port):
            return min(entries, key=get_gid_sort_key)
        remedy = "the port has no GID; bring its network interface up and assign an IP address"
        raise VerbsError("ibv_query_gid", errno.ENODATA, f"{self.name} port {port}", remedy)

    @defer_close
    def pkeys(self, port: int = 1) -> list[int]:
        """Returns the partition keys by index. An unused entry has its low 15 bits clear."""
        pkey, table = ffi.new("uint16_t *"), []
        for index in range(self.port(port).pkey_table_length):
            call_verb("ibv_query_pkey", self.handle, port, index, pkey, detail=f"index {index}")
            table.append(convert_from_network_order(pkey[0], 2))
        return table

    @property
    @defer_close
    def async_fd(self) -> int:
        """A file descriptor that is readable while `async_events` has pending events."""
        return int(self.handle.async_fd)

    @defer_close
    def query_data_direct_path(self) -> str | None:
        """Returns the sysfs directory of an mlx5 NIC's Data Direct function, if it has one."""
        path = ffi.new("char[4096]")
        if lib.vc_get_data_direct_path(self.handle, path, len(path) - 1):
            return None
        return f"/sys{ffi.string(path).decode()}"

    @defer_close
    def async_events(self) -> list[AsyncEvent]:
        """Acknowledges and returns the pending asynchronous events, without blocking."""
        raw_event, events = ffi.new("struct ibv_async_event *"), []
        while lib.ibv_get_async_event(self.handle, raw_event) == 0:
            event_type = EventType(raw_event.event_type)
            qp_num = raw_event.element.qp.qp_num if event_type in _QP_EVENTS else None
            port = raw_event.element.port_num if event_type in _PORT_EVENTS else None
            lib.ibv_ack_async_event(raw_event)
            events.append(AsyncEvent(event_type, qp_num, port))
        return events

    @contextmanager
    def _report_count_limit(self, resource_type: type[Resource], limit_name: str) -> Iterator[None]:
        """Drivers return ENOMEM both at the limit of locked memory and at a device's limit."""
        try:
            yield
        except VerbsError as error:
            if error.errno == errno.ENOMEM:
                limit = getattr(self.attributes, limit_name)
                count = sum(isinstance(resource, resource_type) for resource in self._list_tree())
                limit_text = f"{self.name} has reached its limit of {limit_name}={limit}"
                error.remedy = (
                    limit_text
                    if count >= limit
                    else f"{error.remedy or error.strerror}; or {limit_text}, with {count} of them"
                    " on this device context"
                )
            raise

    def _describe_state(self) -> str:
        return self.name


class ProtectionDomain(Resource):
    """Groups the regions, queues and address handles that may be used together."""

    _destructor = "ibv_dealloc_pd"

    @defer_close
    def __init__(self, device: Device) -> None:
        super().__init__(create_handle("ibv_alloc_pd", device.handle), device)
        self.device = device
