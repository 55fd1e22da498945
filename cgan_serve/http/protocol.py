"""Connection handling that ASGI cannot express cheaply: client timeouts, a header limit, pipelining and disconnects.

This subclasses uvicorn's internal protocol classes, so check it before raising the upper bound on uvicorn's version.
"""

import asyncio
import time
from collections.abc import Sized
from http import HTTPStatus
from typing import Any

from pydantic_core import to_json
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from cgan_serve.http.admission import AdmissionController

PENDING_FUTURES_KEY = "cgan.pending_futures"
"""The ASGI scope's key for a set of futures, which are cancelled if the client disconnects."""

_MAX_HEADER_BYTES = 64 * 2**10
_PARSE_BYTES = 2 * 2**10  # The parser cannot stop between requests, so it is given this many bytes per call.
_QUEUED_REQUEST_BYTES = 8 * 2**10  # An upper estimate of the Python objects of one small parsed request.


class _PipelineFlowControl(FlowControl):
    """Keeps reading paused while pipelined requests are queued. uvicorn resumes it after every response."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class HttpProtocol(HttpToolsProtocol):
    """Closes a connection that has waited `timeout_keep_alive` seconds for the client to send a request or to read."""

    def __init__(self, *, admission: AdmissionController, **options: Any) -> None:
        super().__init__(**options)
        self._admission, self._reserved_bytes = admission, 0
        self._unparsed = memoryview(b"")
        """Received bytes that follow the requests in `pipeline`. Empty whenever `pipeline` is."""
        self._active_cycle: RequestResponseCycle | None = None
        """The request being answered. `cycle` is the last one parsed, which may be queued behind it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._header_bytes, self._last_activity_time = 0, time.monotonic()
        self._pending_futures: set[asyncio.Future[Any]] = set()
        self._check_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for future in self._pending_futures:
            future.cancel()
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
        self._discard_pipeline()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed = memoryview(b"".join([self._unparsed, data]) if self._unparsed else data)
        self._parse_received()

    def _parse_received(self) -> None:
        """Parse until a request is queued behind the active one, and reserve memory for everything that waits."""
        while self._unparsed and not self.pipeline and not self.transport.is_closing():
            data, self._unparsed = self._unparsed[:_PARSE_BYTES], self._unparsed[_PARSE_BYTES:]
            self._header_bytes += len(data)
            super().data_received(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                limit = f"{_MAX_HEADER_BYTES // 2**10} KiB"
                self._send_error_and_close(431, f"The URL and headers are over {limit}. Use POST for long lists.")
        if not self.pipeline:
            return self._discard_pipeline()
        # A slice keeps its whole buffer allocated.
        byte_count = memoryview(self._unparsed.obj).nbytes + len(self.pipeline) * _QUEUED_REQUEST_BYTES
        if self._admission.reserve_for_pipelining(byte_count - self._reserved_bytes):
            self._reserved_bytes = byte_count
        else:
            self._discard_pipeline()
            self.transport.abort()

    def _discard_pipeline(self) -> None:
        self.pipeline.clear()
        self._admission.reserve_for_pipelining(-self._reserved_bytes)
        self._unparsed, self._reserved_bytes = memoryview(b""), 0

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def on_headers_complete(self) -> None:
        self._header_bytes, self._last_activity_time = 0, time.monotonic()
        self.scope[PENDING_FUTURES_KEY] = self._pending_futures  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._last_activity_time = time.monotonic()
        super().on_response_complete()
        if self._reserved_bytes and not self.transport.is_closing():
            self._parse_received()
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._last_activity_time = time.monotonic()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._send_error_and_close(
            400, "The request is not valid HTTP/1.1. It needs one Host, and a short, percent-encoded URL."
        )

    def _check_timeout(self) -> None:
        self._timer: asyncio.TimerHandle = self.loop.call_later(self.timeout_keep_alive / 8, self._check_timeout)
        pending_cycle = self._active_cycle if self._active_cycle and not self._active_cycle.response_complete else None
        if pending_cycle and not pending_cycle.more_body and not self.transport.get_write_buffer_size():
            self._last_activity_time = time.monotonic()
        elif time.monotonic() - self._last_activity_time > self.timeout_keep_alive:
            if pending_cycle and not pending_cycle.response_started:
                self._send_error_and_close(408, f"The body did not arrive within {self.timeout_keep_alive} s.")
            else:
                self.transport.abort()  # Closing would wait for the client to read what is buffered.

    def _send_error_and_close(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return self.transport.abort()
        body = to_json({"error": message})
        headers = f"content-type: application/json\r\nconnection: close\r\ncontent-length: {len(body)}"
        self.transport.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}\r\n\r\n".encode() + body)
        self.transport.close()
