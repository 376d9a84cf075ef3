"""The worker's main loop: handles requests until stdin closes."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack

from verbs_cffi.model import protocol
from verbs_cffi.shim import write_output
from verbs_cffi.worker.coordinator_channel import CoordinatorChannel
from verbs_cffi.worker.errors import StepError, UnsupportedError, format_internal_error
from verbs_cffi.worker.execution.active_case import ActiveCase
from verbs_cffi.worker.external_process import ExternalProcess
from verbs_cffi.worker.host.discovery import list_ports
from verbs_cffi.worker.host.system import build_handshake, raise_descriptor_limit
from verbs_cffi.worker.transport.device_context import DeviceContext, configure_emulator


def serve_requests() -> None:
    raise_descriptor_limit()
    channel = CoordinatorChannel(write_output)
    service = WorkerService(channel)
    try:
        channel.send_message(build_handshake())
        for envelope in channel.read_requests():
            for response in service.generate_responses(envelope.request):
                channel.send_message(
                    protocol.ResponseEnvelope(
                        serial=envelope.serial, clock_ns=time.monotonic_ns(), response=response
                    )
                )
    except BrokenPipeError:
        pass  # the coordinator has exited
    except protocol.DECODE_ERRORS as error:
        sys.exit(f"the worker cannot decode the coordinator's request: {error}")
    finally:
        service.handle_request(protocol.CloseRequest(reset=True))


class WorkerService:
    def __init__(self, channel: CoordinatorChannel) -> None:
        self._channel = channel
        self._contexts: dict[int, DeviceContext] = {}
        self._active_case: ActiveCase | None = None
        self._external_process: ExternalProcess | None = None

    def generate_responses(self, request: protocol.Request) -> Iterator[protocol.Response]:
        """A passive target responds to a run at once, and again with an error if its link fails."""
        yield (response := self.handle_request(request))
        if (
            isinstance(response, protocol.RunResponse)
            and self._active_case
            and (async_error := self._active_case.monitor_async_events())
        ):
            yield protocol.ErrorResponse(reason=async_error)

    def handle_request(self, request: protocol.Request) -> protocol.Response:
        """Converts any exception to an ErrorResponse."""
        try:
            return self._dispatch_request(request)
        except (StepError, OSError, MemoryError) as error:
            reason = str(error) or "out of memory"
            unsupported_key = error.key if isinstance(error, UnsupportedError) else None
        except Exception as error:
            reason, unsupported_key = format_internal_error(error), None
        return protocol.ErrorResponse(
            reason=reason,
            endpoint_index=self._active_case.current_endpoint_index if self._active_case else None,
            unsupported_key=unsupported_key,
        )

    def _dispatch_request(self, request: protocol.Request) -> protocol.Response:
        match request, self._active_case:
            case protocol.DiscoverRequest(), None:
                configure_emulator(request.selector)
                return list_ports(request.selector.device)
            case protocol.OpenRequest(), None:
                return self._open_context(request)
            case protocol.PrepareRequest(), None:
                self._active_case = ActiveCase(request, self._contexts, self._channel)
                return self._active_case.prepare_endpoints()
            case protocol.ConnectRequest(), ActiveCase() as active_case:
                return active_case.connect_endpoints(request)
            case protocol.BuildRequest(), ActiveCase() as active_case:
                return active_case.build_work_requests(request)
            case protocol.FillRequest(), ActiveCase() as active_case:
                return active_case.fill_buffers(request)
            case protocol.RunRequest(), ActiveCase() as active_case:
                return active_case.run_repeat(request)
            case protocol.VerifyRequest(), ActiveCase() as active_case:
                return active_case.verify_repeat(request)
            case protocol.SpawnRequest(), None if not self._external_process:
                self._external_process = ExternalProcess(request)
                return protocol.SpawnResponse(port=self._external_process.port)
            case protocol.WaitRequest(), None if self._external_process:
                return self._external_process.wait(request.seconds, self._channel)
            case protocol.CloseRequest(), _:
                return self._close_case(request.reset)
        raise StepError(
            f"protocol error: {type(request).__name__} is not valid in the worker's current state"
        )

    def _open_context(self, request: protocol.OpenRequest) -> protocol.OpenResponse:
        if request.context in self._contexts:
            self._contexts.pop(request.context).close()
        self._contexts[request.context] = context = DeviceContext(request.selector)
        return protocol.OpenResponse(port=context.port)

    def _close_case(self, close_contexts: bool) -> protocol.CloseResponse:
        active_case, self._active_case = self._active_case, None
        external_process, self._external_process = self._external_process, None
        with ExitStack() as cleanup:
            if external_process:
                external_process.close()
            while close_contexts and self._contexts:
                cleanup.callback(self._contexts.popitem()[1].close)
            return active_case.close() if active_case else protocol.CloseResponse()
