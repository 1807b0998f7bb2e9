"""Messages on standard error, one line each: as text for people, or as events in JSON."""

import contextlib
import datetime
import io
import json
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

log = logging.getLogger("ray_bpe")

_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def one_line(text: str) -> str:
    """Escape control characters, so that a file's name cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(datetime.timedelta(seconds=round(seconds)))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(record: logging.LogRecord) -> str:
    return _PREFIXES.get(record.levelno, "") + one_line(record.getMessage())


def as_event(record: logging.LogRecord) -> str:
    """A message may bring more keys, as `extra={"fields": ...}`."""
    time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
    event = {
        "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "level": record.levelname.lower(),
        "message": record.getMessage(),
    }
    return json.dumps(event | getattr(record, "fields", {}))


def record_of(line: str) -> logging.LogRecord:
    """Undo `as_event`. Any other line, such as one of Ray's, is a message of this moment."""
    if not (event := json_object(line)) or not event.keys() >= {"time", "level", "message"}:
        level = logging.WARNING if _PREFIXES[logging.WARNING] in line else logging.INFO
        text = _COLOUR.sub("", line).expandtabs(1).replace(_PREFIXES[logging.WARNING], "", 1)
        return log.makeRecord(log.name, level, "", 0, text, (), None)
    level = logging.getLevelNamesMapping().get(event.pop("level").upper(), logging.INFO)
    record = log.makeRecord(log.name, level, "", 0, event.pop("message"), (), None)
    record.created = datetime.datetime.fromisoformat(event.pop("time")).timestamp()
    record.fields = event
    return record


def json_object(line: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return dict(json.loads(line)) if line.startswith("{") else None
    return None


def log_record(record: logging.LogRecord) -> None:
    if log.isEnabledFor(record.levelno):
        log.handle(record)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, first erase the progress bar; it draws itself again.
        erase = "\r\x1b[K" if sys.stderr.isatty() else ""
        sys.stderr.write(f"{erase}{as_text(record)}\n")
        sys.stderr.flush()


class _AsEvents(io.TextIOBase):
    """It stands in for standard error, and logs each line that others print there."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._begun = stream, ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun + text).split("\n")
        for line in filter(str.strip, lines):
            log_record(record_of(line))
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def log_events() -> None:
    """From now on, all that this process prints to standard error is an event."""
    log.addHandler(handler := logging.StreamHandler(sys.stderr))
    handler.format = as_event  # type: ignore[method-assign]
    log.setLevel(logging.DEBUG)
    log.propagate, sys.stderr = False, _AsEvents(sys.stderr)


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
