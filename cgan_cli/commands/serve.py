import logging
import os
from typing import Annotated

import typer

from cgan_base.server_limits import Limits
from cgan_cli.options import Device, Threads


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]MODEL",
            help="The models to serve: files or hf://OWNER/REPO/FILE. A model's name in the API is NAME, or its "
            "file name without the suffix. By default, the bundled model demo.",
        ),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            help="The address to listen on. Any address but loopback requires an API key in the environment variable "
            "CGAN_API_KEY, or --no-auth."
        ),
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 selects a free port.")] = 8000,
    no_auth: Annotated[
        bool,
        typer.Option(
            "--no-auth", help="Allow any --host without an API key. Anyone who can reach the port has access."
        ),
    ] = False,
    max_images: Annotated[
        int,
        typer.Option(
            min=1, max=10**6, help="The maximum number of images per request. A larger request gets HTTP 413."
        ),
    ] = Limits.images,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The maximum number of sampling requests in progress. Further ones get HTTP 503.")
    ] = Limits.queue,
    max_memory: Annotated[
        int,
        typer.Option(
            min=16,
            metavar="MIB",
            help="The memory limit for all requests in progress, excluding the models. One response may use a quarter.",
        ),
    ] = Limits.memory_mib,
    client_timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="Close a connection that is idle or stalled for this long.")
    ] = Limits.client_seconds,
    shutdown_timeout: Annotated[
        int,
        typer.Option(min=0, metavar="SECONDS", help="After SIGTERM, wait this long for accepted requests to finish."),
    ] = Limits.shutdown_seconds,
    access_log: Annotated[
        bool,
        typer.Option(
            "--access-log", help="Log one line per request to standard error, without its query string and headers."
        ),
    ] = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Serve models over HTTP.

    The server has a sampling API under /v1, the Open Inference Protocol under /v2, and a web page to try the models.
    """
    from cgan_serve.http import server

    # Other libraries stay at WARNING: at INFO, huggingface_hub's HTTP client logs signed download URLs.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("cgan_serve").setLevel(logging.INFO)
    limits = Limits(
        images=max_images,
        queue=max_queue,
        memory_mib=max_memory,
        client_seconds=client_timeout,
        shutdown_seconds=shutdown_timeout,
    )
    api_key = os.environ.get("CGAN_API_KEY")
    server.serve(
        models or ["demo"],
        host=host,
        port=port,
        key=api_key,
        no_auth=no_auth,
        limits=limits,
        device=device,
        threads=threads,
        access_log=access_log,
    )
