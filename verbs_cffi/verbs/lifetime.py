"""Resource ownership, teardown order, and safety across threads and fork()."""

import os
import time
from _thread import RLock, get_ident  # `threading` is slow to import
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ClassVar, NoReturn, Self
from weakref import WeakSet, ref

from verbs_cffi._native import ffi
from verbs_cffi.verbs.errors import CData, ClosedError, VerbsError, call_verb

# Siblings are destroyed in this order, so that traffic stops before its memory is deregistered.
_TEARDOWN_ORDER = (
    "ibv_destroy_qp",
    "ibv_destroy_ah",
    "ibv_destroy_srq",
    "ibv_destroy_cq",
    "ibv_destroy_comp_channel",
    "ibv_dereg_mr",
    "ibv_free_dm",
    "ibv_close_xrcd",
    "ibv_dealloc_pd",
    "ibv_dealloc_td",
    "ibv_close_device",
    "rdma_destroy_id",
)
_CLOSE_POLL_SECONDS = 1e-4

_roots: WeakSet[RootResource] = WeakSet()


def get_pointer_address(pointer: CData) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def defer_close[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Keeps other threads from destroying the `Resource` arguments until `function` returns.

    cffi releases the GIL, so every function that uses a `handle` needs this. Calls do not exclude
    each other, and must not block: `close` waits for them.
    """

    @wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        thread_id, values = get_ident(), (*arguments, *keywords.values())
        caller_lists = [
            value._callers
            for value in values
            if isinstance(value, Resource) and value._handle is not None
        ]
        for callers in caller_lists:
            callers.append(thread_id)
        try:
            return function(*arguments, **keywords)
        finally:
            for callers in caller_lists:
                callers.remove(thread_id)

    return call_function


class Resource:
    """A verbs object and context manager. It is valid until it or a parent is closed."""

    _destructor: ClassVar[str]
    _is_retained_by_parents: ClassVar[bool] = True
    _handle: CData = None

    def __init__(self, handle: CData, *parents: Resource | None) -> None:
        self._close_lock = RLock()
        self._callers: list[int] = []
        """The ID of each thread that is in a `defer_close` function with this object."""
        # A value is the strong reference to a retained child, and otherwise None.
        self._children: dict[ref[Resource], Resource | None] = {}
        self._parents: set[Resource] = set()
        self._handle = handle
        for parent in parents:
            if parent is not None:
                self._add_parent(parent)

    def _add_parent(self, parent: Resource) -> None:
        self._parents.add(parent)
        parent._children[ref(self)] = self if self._is_retained_by_parents else None

    def _list_children(self) -> list[Resource]:
        return [child for reference in self._children.copy() if (child := reference())]

    def _list_tree(self) -> set[Resource]:
        """Returns this object and all of its dependents."""
        return {self}.union(*(child._list_tree() for child in self._list_children()))

    @property
    def handle(self) -> CData:
        """The C pointer, for native code. It is valid until the object is closed."""
        if (handle := self._handle) is None:
            raise ClosedError(f"the {type(self).__name__} is closed")
        return handle

    @property
    def closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Closes this object's dependents, then the object. Idempotent and thread-safe.

        Teardown continues after an error; the first error is raised at the end.
        """
        if any(get_ident() in resource._callers for resource in self._list_tree()):
            raise RuntimeError(
                f"cannot close the {type(self).__name__} from a signal handler or finalizer"
                " that interrupted a call on it"
            )
        if failures := self._close_tree():
            raise failures[0]

    def _close_tree(self) -> list[VerbsError]:
        with self._close_lock:
            if (handle := self._handle) is None:
                return []
            self._invalidate_handle()
            while set(self._callers) - {get_ident()}:
                time.sleep(_CLOSE_POLL_SECONDS)
            failures = []
            for child in sorted(
                self._list_children(), key=lambda child: _TEARDOWN_ORDER.index(child._destructor)
            ):
                failures += child._close_tree()
            try:
                self._destroy_handle(handle)
            except VerbsError as error:
                failures.append(error)
            finally:  # only now, so that a parent that closes concurrently waits for this lock
                for parent in self._parents:
                    del parent._children[ref(self)]
            return failures

    def _invalidate_handle(self) -> None:
        """Makes every later use raise ClosedError. It must not call the provider."""
        self._handle = None

    def _destroy_handle(self, handle: CData) -> None:
        call_verb(self._destructor, handle)

    @contextmanager
    def _close_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close_tree()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Only a root, or a child that its parents do not retain, can still be open here."""
        if self._handle is not None:
            self._close_tree()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'closed' if self.closed else self._describe_state()}>"

    def _describe_state(self) -> str:
        return "open"


class RootResource(Resource):
    """The root of a resource tree."""

    def __init__(self, handle: CData) -> None:
        super().__init__(handle)
        _roots.add(self)


class ReferencedResource(Resource):
    """A resource that work requests reference. Posting checks `_is_open`, which outlives it."""

    def __init__(self, handle: CData, *parents: Resource | None) -> None:
        self._is_open = ffi.new("bool *", True)
        super().__init__(handle, *parents)

    def _invalidate_handle(self) -> None:
        super()._invalidate_handle()
        self._is_open[0] = False


def _invalidate_inherited_resources() -> None:
    """A forked child shares the kernel objects with its parent, and must not use or destroy any."""
    for root in list(_roots):
        for resource in root._list_tree():
            resource._close_lock = RLock()  # its owner may be a thread that the child lacks
            resource._invalidate_handle()


os.register_at_fork(after_in_child=_invalidate_inherited_resources)
