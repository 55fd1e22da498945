"""The access log: an ASGI wrapper that the server installs only on request, so that it costs nothing otherwise."""

import json
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cgan_serve.http.app import CLIENT_DISCONNECTED_STATUS

_MAX_PATH_LENGTH = 256
_RESPONSE_HEADERS = {"bytes": "content-length", "seed": "cgan-seed"}

_logger = logging.getLogger(__name__)


class AccessLog:
    """Logs one line per request. It omits the request's headers, query and body, which may contain secrets."""

    def __init__(self, app: ASGIApp, api_key: bytes | None) -> None:
        self._app, self._api_key = app, api_key.decode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, response_start = time.perf_counter(), {"status": CLIENT_DISCONNECTED_STATUS, "headers": []}

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                response_start.update(message)
            await send(message)

        try:
            await self._app(scope, receive, record_and_send)
        finally:
            self._log_request(scope, response_start, time.perf_counter() - start_time)

    def _log_request(self, scope: Scope, response_start: Message, seconds: float) -> None:
        path = scope["path"].replace(self._api_key, "[redacted]") if self._api_key else scope["path"]
        headers = Headers(raw=response_start["headers"])
        fields = {
            "client": scope["client"][0] if scope.get("client") else "unknown",
            "method": scope["method"],
            "path": json.dumps(path[:_MAX_PATH_LENGTH]),  # Escapes quotes, line breaks and terminal control codes.
            "status": response_start["status"],
            "ms": f"{1000 * seconds:.1f}",
            **{key: headers[name] for key, name in _RESPONSE_HEADERS.items() if name in headers},
        }
        _logger.info("%s", " ".join(f"{key}={value}" for key, value in fields.items()))
