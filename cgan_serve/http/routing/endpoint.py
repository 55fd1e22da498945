"""The declaration of an endpoint, from which both its route and its OpenAPI operation are built."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from cgan_serve.http.service import Service

JSON = "application/json"
BINARY = "application/octet-stream"

Content = Mapping[str, type[BaseModel] | None]
"""Media types, each with its schema if it is JSON."""


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    handler: Callable[[Service, Request], Awaitable[Response]]
    """Its name is the metric label `route` and part of the operation id. Its docstring is the operation's summary."""
    response_content: Content
    _: KW_ONLY
    query: type[BaseModel] | None = None
    request_content: Content | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """Response headers and their descriptions."""
    is_public: bool = False
    """Whether it is served without the API key."""


class Error(BaseModel):
    error: str


def build_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, JSON)
