"""A real `cgan serve` process on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, log, port):
        self.process, self._log, self.port, self.url = process, log, port, f"http://127.0.0.1:{port}"

    def get(self, path, params=None, **options):
        return requests.get(self.url + path, params, timeout=60, **options)

    def post(self, path, **options):
        return requests.post(self.url + path, timeout=60, **options)

    def send(self, raw):
        """A connection that has sent these bytes and read nothing."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(raw)
        return connection

    def begin(self, path):
        return self.send(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())

    def metric(self, name, **labels):
        samples = [
            sample for family in text_string_to_metric_families(self.get("/metrics").text) for sample in family.samples
        ]
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    @property
    def log(self):
        return self._log.read_text()


@contextmanager
def start_server(*arguments, program=None, env=None, cwd=None):
    command = [program or Path(sys.executable).with_name("cgan"), "serve", "--port=0", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | (env or {}), cwd=cwd
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving") and " on auto " not in line, Path(log.name).read_text()
            server = Server(process, Path(log.name), int(line.rsplit(":", 1)[1]))
            yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def read_all(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def decode_image(content):
    return np.atleast_3d(np.asarray(Image.open(BytesIO(content))))


def parse_npy_response(response):
    assert response.status_code == 200, response.text
    return np.load(BytesIO(response.content))
