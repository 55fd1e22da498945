"""The access log has one line per request, and neither secrets nor lines that a client wrote."""

import re

from tests.support.paths import STORED
from tests.support.serving import wait_until

API_KEY = "s3cret-key"


def test_access_log_has_one_escaped_line_per_request_and_no_secret(serve):
    server = serve(f"m={STORED / 'v6-counts.onnx'}", "--access-log", "--threads", 1, env={"CGAN_API_KEY": API_KEY})
    authorization = {"Authorization": f"Bearer {API_KEY}", "Cookie": "s3cret-cookie"}
    response = server.get("/v1/models/m/sample?seed=7", headers=authorization)
    server.get("/v1/models?token=s3cret-token", headers={"Authorization": "Bearer s3cret-other"})
    server.get(f"/{API_KEY}")
    server.get("/a%0D%0A%22 status=200%1B%E2%80%A8")
    server.get("/" + "x" * 5000)
    wait_until(lambda: server.log.count("\n") >= 5)
    entries = [
        re.fullmatch(r".* INFO client=127\.0\.0\.1 method=GET (.*) ms=[\d.]+ (.*)", line)
        for line in server.log.splitlines()
    ]
    assert [entry[1] for entry in entries] == [
        'path="/v1/models/m/sample" status=200',
        'path="/v1/models" status=401',
        'path="/[redacted]" status=404',
        r'path="/a\r\n\" status=200\u001b\u2028" status=404',
        f'path="/{"x" * 255}" status=404',
    ]
    assert entries[0][2] == f"bytes={len(response.content)} seed=7"
    assert "s3cret" not in server.log
