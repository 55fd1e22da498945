import signal

import pytest
from typer.testing import CliRunner

from cgan_cli.main import app
from cgan_train.engine import ema


@pytest.fixture
def invoke_cli(tmp_path, monkeypatch):
    """Runs a command in `tmp_path`. It runs in this process, which avoids importing torch again."""

    def invoke_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result

    monkeypatch.chdir(tmp_path)
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield invoke_command
    signal.signal(signal.SIGTERM, previous_handler)


@pytest.fixture
def short_calibration(monkeypatch):
    """Calibrates batch norm on 3 batches instead of 32, for tests that do not depend on accurate statistics."""
    monkeypatch.setattr(ema, "_MAX_BATCHES", 3)
