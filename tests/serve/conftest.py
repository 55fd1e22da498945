from contextlib import chdir

import pytest

from cgan_cli.main import main


@pytest.fixture
def run_cgan_in_process(tmp_path, monkeypatch, capsys):
    """Like the `cgan` fixture without a subprocess. The result has the attributes `out` and `err`."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["cgan", *map(str, arguments)])
        with chdir(tmp_path), pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_command
