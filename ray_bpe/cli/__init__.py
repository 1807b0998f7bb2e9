"""The `ray-bpe` command. It imports heavy libraries only inside the commands."""

import gc
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from ray_bpe import __version__
from ray_bpe.cli.jobs import JOBS
from ray_bpe.cli.tools import convert, decode, encode, status, warm
from ray_bpe.errors import ConfigError, RayBpeError
from ray_bpe.logs import log_to_stderr, one_line


@click.group(
    commands=[*JOBS, status, encode, decode, convert, warm],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ray-bpe")
def cli() -> None:
    """Train exact byte-pair-encoding tokenizers, on one machine or a Ray cluster."""


class _Stopped(BaseException):
    """Unwinds the run, so that its workers end and its status is written."""


def main() -> NoReturn:
    # Imports and lists of tokens make many objects, and none of them is garbage.
    gc.set_threshold(200_000)
    # NumPy would start a thread a core for linear algebra, which we never use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    log_to_stderr()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        code = cli.main(prog_name="ray-bpe", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = error.exit_code
    except click.ClickException as error:
        code = _fail(f"{error.format_message()} See --help.", error.exit_code)
    except RayBpeError as error:
        code = _fail(str(error), 2 if isinstance(error, ConfigError) else 1)
    except _Stopped as stop:
        click.echo("Stopped. The same command resumes from any checkpoint.", err=True)
        # Threads may still be inside kernels, so the interpreter must not be torn down.
        os._exit(128 + stop.args[0])
    # Spares the collector a last walk over everything.
    gc.freeze()
    sys.exit(code)


def _stop(number: int, _frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)
    raise _Stopped(number)


def _fail(message: str, code: int) -> int:
    click.echo(f"Error: {one_line(message)}", err=True)
    return code
