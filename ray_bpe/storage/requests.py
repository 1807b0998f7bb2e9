"""How requests to a store are retried, and made side by side.

They run on daemon threads. An executor's threads are joined at exit, so they would keep a failed
run waiting for a stalled server.
"""

import contextlib
import contextvars
import errno
import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import TypeVar

import tenacity

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError

A = TypeVar("A")
T = TypeVar("T")

BACKOFF_SECONDS = (0.1, 0.3, 1.0, 3.0, 8.0)
_MORE_TRIES_IN_AN_OUTAGE = 25
_WAITS_OUT_OUTAGES = contextvars.ContextVar("waits_out_outages", default=False)
_REQUESTS_AT_ONCE = 16
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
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


def with_retries(request: Callable[[], T], warn: Callable[[BaseException], None]) -> T:
    """Try once, and again after each pause while the fault may pass. Then raise the last error."""
    more = _MORE_TRIES_IN_AN_OUTAGE if _WAITS_OUT_OUTAGES.get() else 0
    pauses = BACKOFF_SECONDS + BACKOFF_SECONDS[-1:] * more

    def sleep(seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            heartbeat.beat()
            time.sleep(min(left, 0.5))

    def warn_of(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            warn(error)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        wait=lambda state: (*pauses, 0)[state.attempt_number - 1] * random.uniform(0.7, 1.3),
        before_sleep=warn_of,
        sleep=sleep,
        reraise=True,
    )(request)


def may_pass(error: BaseException) -> bool:
    if isinstance(error, _LASTING_ERRORS):
        return False
    if any(_PASSING_ERROR_NAME.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if status := status_of(error):
        return status in _PASSING_STATUSES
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


def side_by_side(
    request: Callable[[A], T], items: Iterable[A], at_once: int = _REQUESTS_AT_ONCE
) -> Iterator[T]:
    """Yield the results in order, with so many under way. After an error, no more begin."""
    started = (in_background(partial(request, item)) for item in items)
    waiting = deque(islice(started, at_once))
    while waiting:
        yield waiting.popleft().result()
        waiting.extend(islice(started, 1))
