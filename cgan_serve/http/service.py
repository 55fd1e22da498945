"""What the sampling routes share: reading a body within the limits, and generating and encoding images."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from cgan_base.errors import InputError
from cgan_base.server_limits import Limits
from cgan_serve.http.admission import AdmissionController, Reservation
from cgan_serve.http.batching import Batcher, Job
from cgan_serve.http.metrics import Metrics
from cgan_serve.http.protocol import PENDING_FUTURES_KEY
from cgan_serve.http.registry import LoadedModel, ModelRegistry
from cgan_serve.request import ImageRequest

RESERVATION_KEY = "cgan.reservation"
"""The key of the request's `Reservation` in its ASGI scope."""

_MAX_INLINE_ENCODE_BYTES = 256 * 2**10  # A larger response is encoded on a thread, so as not to block the event loop.


@dataclass(frozen=True, kw_only=True)
class Service:
    limits: Limits
    admission: AdmissionController
    registry: ModelRegistry
    batcher: Batcher
    metrics: Metrics

    def validate_image_count(self, count: int) -> None:
        if count > self.limits.images:
            raise HTTPException(
                413, f"{count:,} images are more than one request may have ({self.limits.images:,}). Split the request."
            )

    async def read_body(self, request: Request, max_bytes: int | None = None) -> bytearray:
        """Reserve memory for the body as it arrives. `max_bytes` can only lower the server's limit."""
        reservation: Reservation = request.scope[RESERVATION_KEY]
        max_bytes = min(max_bytes or self.limits.body_bytes, self.limits.body_bytes)
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise HTTPException(415, "Compressed requests are not accepted. Send the body without Content-Encoding.")
        body, content_length, has_more = bytearray(), int(request.headers.get("content-length", 0)), True
        while has_more and max(content_length, len(body)) <= max_bytes:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            reservation.reserve_memory(len(message["body"]))
            body += message["body"]
            has_more = message["more_body"]
        if max(content_length, len(body)) > max_bytes:
            raise HTTPException(413, f"The body is larger than the limit of {max_bytes / 2**20:g} MiB.")
        if "upgrade" in request.headers and not body:  # The parser treats the body as data of another protocol.
            raise InputError("A request with a body cannot have an Upgrade header. Set the client to HTTP/1.1.")
        return body

    async def generate_response(
        self,
        request: Request,
        loaded_model: LoadedModel,
        image_request: ImageRequest,
        max_response_bytes: int,
        encode_response: Callable[[np.ndarray], Response],
    ) -> Response:
        """Queue `image_request` and encode its images. If the client disconnects, cancel the job."""
        request.scope[RESERVATION_KEY].reserve_queue_slot(max_response_bytes)
        job = Job(loaded_model, image_request, asyncio.get_running_loop().create_future())
        pending_futures: set[asyncio.Future[Any]] = request.scope[PENDING_FUTURES_KEY]
        pending_futures.add(job.future)
        self.batcher.submit(job)
        try:
            await job.future
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ClientDisconnect from None
        finally:
            pending_futures.discard(job.future)
            self.batcher.cancel(job)
        if max_response_bytes <= _MAX_INLINE_ENCODE_BYTES:
            return encode_response(job.images)
        return await asyncio.to_thread(encode_response, job.images)
