"""The ASGI application: routes each request, converts errors to responses, and records metrics."""

import asyncio
import logging
import time
from pathlib import Path

import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from cgan_base.errors import InputError
from cgan_serve.http.admission import Reservation, make_unavailable_error
from cgan_serve.http.auth import AccessPolicy
from cgan_serve.http.routing import openapi
from cgan_serve.http.routing.endpoint import Endpoint, Error, build_json_response
from cgan_serve.http.service import RESERVATION_KEY, Service
from cgan_serve.http.v1 import sample_api
from cgan_serve.http.v2 import inference_api

CLIENT_DISCONNECTED_STATUS = 499

_CHUNK_BYTES = 256 * 2**10
_MAX_MESSAGE_LENGTH = 2000
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_STATIC_FILES = [
    ("/", "index.html", "text/html"),
    ("/page.js", "page.js", "text/javascript"),
    ("/page.css", "page.css", "text/css"),
]
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"}

_logger = logging.getLogger(__name__)


async def metrics(service: Service, request: Request) -> Response:
    """Report metrics in Prometheus's text format."""
    text = prometheus_client.generate_latest(service.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


def _create_static_endpoint(path: str, response: Response) -> Endpoint:
    async def page(service: Service, request: Request) -> Response:
        return response

    return Endpoint("GET", path, page, {}, is_public=True)


class App:
    def __init__(self, service: Service, access: AccessPolicy) -> None:
        self._service, self._access = service, access
        endpoints = [
            *sample_api.ENDPOINTS,
            *inference_api.ENDPOINTS,
            Endpoint("GET", "/metrics", metrics, {"text/plain": None}),
        ]
        requires_key = access.key is not None
        # The OpenAPI document is public, so a server with an API key does not reveal a model name in it.
        path_examples = {
            "name": "demo" if requires_key else next(iter(service.registry.models)),
            "version": inference_api.MODEL_VERSION,
        }
        document = openapi.build_document(endpoints, path_examples, requires_key)
        endpoints.append(_create_static_endpoint("/openapi.json", build_json_response(document)))
        for path, name, media_type in _STATIC_FILES:
            response = Response((_STATIC_DIRECTORY / name).read_bytes(), 200, _PAGE_HEADERS, media_type)
            endpoints.append(_create_static_endpoint(path, response))
        self._routes = [
            (Route(endpoint.path, endpoint.handler, methods=[endpoint.method]), endpoint) for endpoint in endpoints
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, route_label, status = time.perf_counter(), "none", CLIENT_DISCONNECTED_STATUS
        scope[RESERVATION_KEY] = reservation = Reservation(self._service.admission)
        try:
            try:
                endpoint, request = self._match_endpoint(scope), Request(scope, receive)
                route_label = endpoint.handler.__name__
                if not endpoint.is_public:
                    self._access.authorize_request(request)
                response = await endpoint.handler(self._service, request)
            except ClientDisconnect:
                return
            except (Exception, asyncio.CancelledError) as error:
                response = _build_error_response(error)
            await _send_response(response, send)
            status = response.status_code
        except asyncio.CancelledError:
            pass  # The shutdown timeout expired while the client was still reading.
        finally:
            reservation.release()
            self._service.metrics.requests.labels(route_label, status).inc()
            if status == 200:
                self._service.metrics.request_seconds.labels(route_label).observe(time.perf_counter() - start_time)

    def _match_endpoint(self, scope: Scope) -> Endpoint:
        """Unlike Starlette's `Router`, this lists the methods of every route of the path in a 405 response."""
        allowed_methods: set[str] = set()
        for route, endpoint in self._routes:
            match, child_scope = route.matches(scope)
            if match == Match.FULL:
                scope["path_params"] = child_scope["path_params"]
                return endpoint
            if match == Match.PARTIAL:
                allowed_methods |= route.methods or set()
        if allowed_methods:
            methods = ", ".join(sorted(allowed_methods))
            raise HTTPException(405, f"This path accepts {methods}, not {scope['method']}.", {"Allow": methods})
        raise HTTPException(404, "There is no such path. /openapi.json lists them.")


def _build_error_response(error: BaseException) -> Response:
    if isinstance(error, InputError):
        error = HTTPException(400, str(error))
    elif isinstance(error, asyncio.CancelledError):
        error = make_unavailable_error("The server is stopping.")
    elif not isinstance(error, HTTPException):
        _logger.error("A request failed.", exc_info=error)
        error = HTTPException(500, "The request failed; the cause is in the server's log.")
    return build_json_response(Error(error=error.detail[:_MAX_MESSAGE_LENGTH]), error.status_code, error.headers)


async def _send_response(response: Response, send: Send) -> None:
    """Send in chunks, so that the request keeps its reservation until the client has read nearly all of the body."""
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    body = response.body
    for start in range(0, len(body), _CHUNK_BYTES):
        end = start + _CHUNK_BYTES
        await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})
