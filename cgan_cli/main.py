"""Registers the commands, and converts exceptions to error messages and exit statuses."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from cgan_base.errors import CganError, InputError
from cgan_cli.commands import bench, evaluate, export, generate, info, sample, serve, train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train.train, export.export, sample.sample, generate.generate, serve.serve, info.info, bench.bench):
    app.command()(command)
app.command("eval")(evaluate.evaluate)

_INTERRUPTED_STATUS = 130  # Typer's exit status for Ctrl-C.
_PATH_ERRORS = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"cgan {version('cgan')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Train a class-conditional GAN, export it to one ONNX file, and sample labeled images from it.

    To try the bundled model, run `cgan sample`. For your own data, run train, export, and then sample, generate or
    serve. `cgan COMMAND --help` describes a command.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be unable to encode a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cgan")
    except SystemExit as exit_request:
        if exit_request.code != _INTERRUPTED_STATUS:
            raise
        _exit_with_error("Interrupted.", 1)
    except CganError as error:
        _exit_with_error(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        path_suffix = f": {error.filename}" if error.filename else ""
        _exit_with_error(f"{error.strerror or error}{path_suffix}.", 2 if isinstance(error, _PATH_ERRORS) else 1)
    except MemoryError:
        _exit_with_error("Out of memory.", 1)


def _exit_with_error(message: str, status: int) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
