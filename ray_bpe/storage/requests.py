"""Which failures of a store may pass, how long to try, and requests made side by side.

Requests run on daemon threads. An executor's threads are joined at exit, so they would keep a
failed run waiting for a stalled server.
"""

import concurrent.futures
import contextlib
import contextvars
import errno
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from itertools import islice
from typing import TypeVar

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError

A = TypeVar("A")
T = TypeVar("T")

BACKOFF_SECONDS = (0.1, 0.3, 1.0, 3.0, 8.0)
_MORE_TRIES_IN_AN_OUTAGE = 25
OUTAGE_SECONDS = 210.0
_TIDYING_SECONDS = 10.0
_WAITS_OUT_OUTAGES = contextvars.ContextVar("waits_out_outages", default=False)
_REQUESTS_AT_ONCE = 16
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LASTING_ERRORS = (
    *(RayBpeError, PermissionError, FileNotFoundError, FileExistsError),
    *(IsADirectoryError, NotADirectoryError),
)
_LASTING_ERRNOS = {
    *(errno.ENOSPC, errno.EROFS, errno.EDQUOT),
    *(errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP),
}
# Storage clients report a broken connection with classes of their own, which are not OSErrors.
_PASSING_ERROR_NAME = re.compile(
    "Connect|Timeout|Payload|Incomplete|Transport|ResponseStreaming|Service(Request|Response)"
)


@contextlib.contextmanager
def waiting_out_outages(waits: bool = True) -> Iterator[None]:
    """Retry for minutes, not seconds. A worker's task can move, but a driver's cannot."""
    token = _WAITS_OUT_OUTAGES.set(waits)
    try:
        yield
    finally:
        _WAITS_OUT_OUTAGES.reset(token)


def retry_limits() -> tuple[list[float], float]:
    """Return the pauses between tries, and the seconds of an outage that must be outlasted."""
    if _WAITS_OUT_OUTAGES.get():
        return [*BACKOFF_SECONDS, *BACKOFF_SECONDS[-1:] * _MORE_TRIES_IN_AN_OUTAGE], OUTAGE_SECONDS
    return [*BACKOFF_SECONDS], 0.0


def asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds after which a store that refused a request wants the next, or 0."""
    after = headers.get("Retry-After", "").strip()
    if date := parsedate_tz(after):
        return max(0.0, mktime_tz(date) - time.time())
    # The hub tells of its window in every reply, and rounds the seconds down.
    if status == 429 and (reset := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))):
        return int(reset[1]) + 1
    return int(after) if after.isdecimal() else 0


def may_pass(error: BaseException) -> bool:
    if isinstance(error, _LASTING_ERRORS):
        return False
    if any(_PASSING_ERROR_NAME.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if status := status_of(error):
        return status in PASSING_STATUSES
    if type(error) is RuntimeError and error.__cause__:  # how adlfs reports a failed block
        return may_pass(error.__cause__)
    # gcsfs reports a 403 as a bare OSError.
    is_forbidden = str(error).startswith("Forbidden")
    return isinstance(error, OSError) and error.errno not in _LASTING_ERRNOS and not is_forbidden


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, which each client library keeps in another place."""
    for link in (error, error.__cause__):
        reply = getattr(link, "response", None)
        if isinstance(reply, Mapping):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            found = (getattr(link, name, None) for name in ("status", "status_code", "code"))
            status = next(filter(None, found), getattr(reply, "status_code", None))
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def in_background(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="ray_bpe", daemon=True).start()
    return future


def tidy_up(work: Callable[[], object]) -> None:
    """Do what a later run would do anyway, and so is worth no error and no long wait."""
    with waiting_out_outages(False):
        concurrent.futures.wait([in_background(work)], _TIDYING_SECONDS)


def side_by_side(
    request: Callable[[A], T], items: Iterable[A], at_once: int = _REQUESTS_AT_ONCE
) -> Iterator[T]:
    """Yield the results in order, with so many under way. After an error, no more begin."""
    started = (in_background(partial(request, item)) for item in items)
    waiting = deque(islice(started, at_once))
    while waiting:
        with heartbeat.waiting_for_storage():
            concurrent.futures.wait([waiting[0]])
        yield waiting.popleft().result()
        waiting.extend(islice(started, 1))
