"""Admission control: limits the requests in progress, and their memory from the first byte read to the last sent."""

from starlette.exceptions import HTTPException

from cgan_base.server_limits import Limits

# A response exists in up to three forms at once: the images, their encoded parts, and the concatenated body.
_RESPONSE_COPY_COUNT = 3
_MAX_SMALL_REQUEST_BYTES = 2**20
_LARGE_REQUEST_FRACTION = 7 / 8
_PIPELINING_FRACTION = 1 / 8


def make_unavailable_error(reason: str) -> HTTPException:
    return HTTPException(503, f"{reason} Try again shortly.", {"Retry-After": "1"})


class AdmissionController:
    """The totals over all requests. Not thread-safe: only the event loop uses it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.request_count = self.reserved_bytes = self._pipelined_bytes = 0

    def reserve_for_pipelining(self, byte_count: int) -> bool:
        """Count bytes of queued pipelined requests, or release them if `byte_count` is negative. False if full.

        Their API key has not been checked yet, so they may use only a fraction of the memory limit.
        """
        limit = self.limits.memory_bytes
        if byte_count > max(0, min(limit - self.reserved_bytes, _PIPELINING_FRACTION * limit - self._pipelined_bytes)):
            return False
        self.reserved_bytes += byte_count
        self._pipelined_bytes += byte_count
        return True


class Reservation:
    """One request's memory and queue slot. It is empty until the request reads a body or queues a job."""

    def __init__(self, admission: AdmissionController) -> None:
        self._admission = admission
        self._request_count = self._reserved_bytes = 0

    def reserve_memory(self, byte_count: int) -> None:
        """Raise 503 if the memory is not available. The last eighth of the limit is only for small requests."""
        admission = self._admission
        fraction = 1 if self._reserved_bytes + byte_count <= _MAX_SMALL_REQUEST_BYTES else _LARGE_REQUEST_FRACTION
        if admission.reserved_bytes + byte_count > fraction * admission.limits.memory_bytes:
            raise make_unavailable_error("The server's memory for requests is full.")
        admission.reserved_bytes += byte_count
        self._reserved_bytes += byte_count

    def reserve_queue_slot(self, response_bytes: int) -> None:
        """Reserve a slot, and the memory for a response of at most `response_bytes`. Raise 413 or 503 otherwise."""
        admission, limits = self._admission, self._admission.limits
        if response_bytes > limits.response_bytes:
            raise HTTPException(
                413,
                f"The response could take {response_bytes / 2**20:,.1f} MiB; the limit is "
                f"{limits.response_bytes / 2**20:g} MiB. Request fewer images, or a binary format.",
            )
        if admission.request_count >= limits.queue:
            raise make_unavailable_error("The server's queue is full.")
        self.reserve_memory(_RESPONSE_COPY_COUNT * response_bytes)
        admission.request_count += 1
        self._request_count += 1

    def release(self) -> None:
        self._admission.request_count -= self._request_count
        self._admission.reserved_bytes -= self._reserved_bytes
