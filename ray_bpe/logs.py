"""Messages for people, on standard error, one line each."""

import contextlib
import logging
import sys
from collections.abc import Iterator

log = logging.getLogger("ray_bpe")


def one_line(text: str) -> str:
    """Escape control characters, so that a file's name cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # On a terminal, first erase the progress bar; it draws itself again.
        erase = "\r\x1b[K" if sys.stderr.isatty() else ""
        sys.stderr.write(f"{erase}{prefix}{one_line(record.getMessage())}\n")
        sys.stderr.flush()


def log_to_stderr() -> logging.Handler:
    log.addHandler(handler := _Handler())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    return handler


@contextlib.contextmanager
def visible_log() -> Iterator[None]:
    """Show our messages, unless the program has set up logging itself."""
    if log.hasHandlers():
        yield
        return
    level, handler = log.level, log_to_stderr()
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
