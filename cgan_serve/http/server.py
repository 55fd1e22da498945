"""Starts the server, and stops it on a signal."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from cgan_base.errors import CganError, InputError, format_list
from cgan_base.hardware import resolve_threads, validate_device
from cgan_base.server_limits import Limits
from cgan_serve.http.access_log import AccessLog
from cgan_serve.http.admission import AdmissionController
from cgan_serve.http.app import App
from cgan_serve.http.auth import AccessPolicy
from cgan_serve.http.batching import Batcher
from cgan_serve.http.metrics import Metrics
from cgan_serve.http.protocol import HttpProtocol
from cgan_serve.http.registry import ModelRegistry, parse_model_arguments
from cgan_serve.http.service import Service

_SWITCH_INTERVAL_SECONDS = 0.0002  # How long a worker thread that has finished a batch may wait for the GIL.


def serve(
    models: Sequence[str],
    *,
    host: str,
    port: int,
    key: str | None,
    no_auth: bool,
    limits: Limits,
    device: str,
    threads: int | None,
    access_log: bool = False,
) -> None:
    """Serve each `[NAME=]MODEL` until SIGTERM or Ctrl-C. The port opens when all models are warmed up."""
    paths, device, threads = parse_model_arguments(models), validate_device(device), resolve_threads(threads)
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f"The host {host!r} is neither an IP address nor a known name.") from None
    access = AccessPolicy.resolve(str(address[0]), key, no_auth)
    admission = AdmissionController(limits)
    metrics = Metrics(admission)
    registry = ModelRegistry(paths, device, threads, metrics)

    with socket.socket(family, socket_type, protocol) as listener, Batcher(threads, metrics) as batcher:
        service = Service(limits=limits, admission=admission, registry=registry, batcher=batcher, metrics=metrics)
        app = App(service, access)
        server = uvicorn.Server(_build_config(AccessLog(app, access.key) if access_log else app, admission))
        # Installed first, so that no signal is missed. uvicorn also re-raises each signal after it has stopped.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(server.config.backlog)
        except OSError as error:
            raise CganError(f"Cannot listen on {host}, port {port}: {error.strerror}. Set --host or --port.") from None
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        gc.freeze()  # Otherwise each full collection traverses every module, and requests wait for it.
        url_host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        devices = " and ".join(sorted({model.sampler.device for model in registry.models.values()}))
        print(f"Serving {format_list(paths)} on {devices} at http://{url_host}:{listener.getsockname()[1]}", flush=True)

        stop_requested = threading.Event()
        watcher = threading.Thread(target=registry.watch_files, args=[stop_requested], name="cgan-reload")
        watcher.start()
        try:
            server.run([listener])
        finally:
            stop_requested.set()
            watcher.join()


def _build_config(app: ASGIApp, admission: AdmissionController) -> uvicorn.Config:
    limits = admission.limits
    return uvicorn.Config(
        app,
        http=partial(HttpProtocol, admission=admission),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        workers=1,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="error",
        timeout_keep_alive=limits.client_seconds,
        timeout_graceful_shutdown=limits.shutdown_seconds,
    )
