"""The `ray-bpe` command. It imports heavy libraries only inside the commands."""

import gc
import logging
import os
import signal
import sys
import traceback
from types import FrameType
from typing import NoReturn

import click

from ray_bpe import __version__, errors
from ray_bpe.cli.cluster import cancel, status, submit
from ray_bpe.cli.jobs import JOBS
from ray_bpe.cli.output import print_json, wishes_in
from ray_bpe.cli.tools import convert, decode, encode, resize, warm
from ray_bpe.cli.views import diff, inspect
from ray_bpe.errors import ConfigError, RayBpeError, StoppedError
from ray_bpe.limits import check_platform
from ray_bpe.logs import log, log_events, log_to_stderr
from ray_bpe.storage.credentials import redact


@click.group(
    commands=[
        *(job.local for job in JOBS),
        *(submit, status, cancel),
        *(encode, decode, inspect, diff, convert, resize, warm),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ray-bpe")
def cli() -> None:
    """Train exact byte-pair-encoding tokenizers, on one machine or a Ray cluster."""
    check_platform()


class _Stopped(BaseException):
    """Unwinds the run, so that its workers end and its status is written."""

    def __str__(self) -> str:
        return f"it got {signal.Signals(self.args[0]).name}"


def main() -> NoReturn:
    # Imports and lists of tokens make many objects, and none of them is garbage.
    gc.set_threshold(200_000)
    # NumPy would start a thread a core for linear algebra, which we never use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    as_json, as_events = wishes_in(sys.argv[1:])
    log_events() if as_events else log_to_stderr()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)

    def fail(error: BaseException, message: str, code: int, level: int = logging.ERROR) -> int:
        log.log(level, "%s", message)
        if as_json:
            print_json({"error": errors.as_json(error, message, code)})
        return code

    try:
        code = cli.main(prog_name="ray-bpe", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = error.exit_code
    except click.ClickException as error:
        message = f"{redact(error.format_message())} See --help."
        code = fail(ConfigError(), message, error.exit_code)
    except RayBpeError as error:
        code = fail(error, str(error), error.exit_code)
    except _Stopped as stop:
        message = "Stopped. The same command resumes from any checkpoint."
        # Threads may still be inside kernels, so the interpreter must not be torn down.
        os._exit(fail(StoppedError(), message, 128 + stop.args[0], logging.INFO))
    except Exception as error:  # a bug
        sys.stderr.write(redact(traceback.format_exc()))
        code = fail(error, redact(f"{type(error).__name__}: {error}"), 1)
    # Spares the collector a last walk over everything.
    gc.freeze()
    sys.exit(code)


def _stop(number: int, _frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)
    raise _Stopped(number)
