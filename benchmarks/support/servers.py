"""Starts an HTTP server on the loopback interface, in its own process group."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.request import urlopen

from benchmarks.support.commands import CGAN_EXECUTABLE


@dataclass
class Server:
    process: subprocess.Popen
    url: str

    def send_signal(self, signal_number):
        os.killpg(self.process.pid, signal_number)


@contextmanager
def start_server(command, health_path):
    """Run `command` on a free port, yield the server once `health_path` responds, and kill it on exit."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    process = subprocess.Popen(
        [*map(str, command), f"--port={port}"], stdout=subprocess.DEVNULL, start_new_session=True
    )
    server = Server(process, f"http://127.0.0.1:{port}")
    try:
        while True:
            with suppress(OSError), urlopen(server.url + health_path):
                break
            if process.poll() is not None:
                sys.exit(f"{command} exited with status {process.returncode}")
            time.sleep(0.1)
        yield server
    finally:
        with suppress(ProcessLookupError):
            server.send_signal(signal.SIGKILL)
        process.wait()


def start_cgan_server(model):
    return start_server([CGAN_EXECUTABLE, "serve", f"model={model}"], "/v2/health/ready")
