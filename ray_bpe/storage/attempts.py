"""The tries of a request to a store. Each is given up when it stops making progress.

A try runs on a thread of its own, while the caller looks at the HTTP exchanges that it makes.
Progress is a new exchange, or one that gets further than it has before. So a slow transfer is never
cut off, and a library that repeats a failing request gains no time by that.
"""

import abc
import concurrent.futures
import contextlib
import random
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from ray_bpe import heartbeat
from ray_bpe.storage.requests import (
    PASSING_STATUSES,
    asked_wait,
    in_background,
    may_pass,
    retry_limits,
)

T = TypeVar("T")

# The patience of a first try. Later ones have up to four times as much.
SILENCE_SECONDS = 15.0
# The patience with work that shows no exchanges, such as FTP or the listing of a disk.
UNSEEN_SECONDS = 600.0
# All the waits that a store may ask of one request. The hub's windows take 300 s.
LONGEST_WAIT_SECONDS = 1000.0
_LOOKS_IN_A_PATIENCE = 30
_UNSEEN_BYTES_IN_A_PATIENCE = 1 << 20
CURRENT: ContextVar["Attempt | None"] = ContextVar("attempt", default=None)


class Abandoned(BaseException):
    """Ends a try that was given up. Libraries would answer an `Exception` with another request."""


class Exchange(abc.ABC):
    """An HTTP request and its reply."""

    is_queued = False  # whether it still waits for a connection
    is_refused = False
    unseen_bytes = 0  # to be sent, if `bytes_moved` cannot follow them

    def __init__(self, method: str, url: object, headers: Mapping[str, str]) -> None:
        ranges = (value for name, value in headers.items() if name.lower().endswith("range"))
        self.key: Hashable = (method, str(url), *ranges)  # the same if a library repeats it

    @property
    def slowness(self) -> float:
        """By how much its deadline is stretched."""
        return 1 + self.unseen_bytes / _UNSEEN_BYTES_IN_A_PATIENCE

    @abc.abstractmethod
    def reply(self) -> tuple[int, Mapping[str, str]] | None:
        """Return the status and the headers, once they have arrived."""

    @abc.abstractmethod
    def bytes_moved(self) -> int: ...

    @abc.abstractmethod
    def is_closed(self) -> bool: ...

    def keep_alive(self) -> None:  # noqa: B027
        """Tell the library of progress that it cannot see."""

    def cancel(self) -> None:  # noqa: B027
        """End it at once, if the library allows."""


class Attempt:
    _last_transfer = 0.0  # when any try of this process last moved bytes

    def __init__(self, patience: float, may_wait: float, tell: Callable[[float], None]) -> None:
        """`tell` hears of each wait that the store asks for, as long as `may_wait` lasts."""
        self.patience, self.may_wait, self.resume_at = patience, may_wait, 0.0
        self.is_over = self.is_abandoned = self._has_turn = False
        self._tell, self._lock, self._last_fault = tell, threading.RLock(), ""
        self._open: dict[Hashable, Exchange] = {}
        self._furthest: dict[Hashable, int] = {}
        self._silent = self._unseen = 0.0  # seconds since progress, with an exchange and without

    @property
    def lost_seconds(self) -> float:
        return self._silent + self._unseen

    def run(self, request: Callable[[], T], turn: contextlib.AbstractContextManager[Any]) -> T:
        def work() -> T:
            CURRENT.set(self)
            with turn:
                self._has_turn = True
                advance()
                return request()

        answer, step = in_background(work), min(self.patience / _LOOKS_IN_A_PATIENCE, 1)
        try:
            # Time is counted in steps, so that a process that was suspended has lost none.
            while not concurrent.futures.wait([answer], step).done:
                self._pass(step)
            if self.is_abandoned:  # fsspec returns None for a call that was cancelled
                raise TimeoutError
            result, Attempt._last_transfer = answer.result(), time.monotonic()
            return result
        except BaseException:
            with self._lock:
                self.is_abandoned = True
                self._look()
                for exchange in self._open.values():
                    exchange.cancel()
            raise
        finally:
            self.is_over = True
            heartbeat.beat(requests=int(not self._furthest))

    def begin(self, exchange: Exchange) -> float:
        """Return the seconds for which the exchange must first wait."""
        with self._lock:
            self._look()
            if self.is_abandoned:
                raise Abandoned
            heartbeat.beat(requests=1)
            if exchange.key not in self._furthest:
                self._furthest[exchange.key] = 0
                self._note_progress()
            self._open[exchange.key] = exchange
            return max(0.0, self.resume_at - time.monotonic())

    def note_fault(self, fault: object) -> None:
        """A library that keeps trying would keep the cause to itself."""
        self._last_fault = f", after {fault}"

    def _note_progress(self) -> None:
        self._silent = self._unseen = 0.0

    def _look(self) -> None:
        for key, exchange in list(self._open.items()):
            status, headers = exchange.reply() or (0, {})
            if status in PASSING_STATUSES:
                if not exchange.is_refused and (seconds := asked_wait(status, headers)):
                    self._wait(seconds)
                exchange.is_refused = True
                self.note_fault(f"the status {status}")
            elif status and exchange.is_closed():
                del self._open[key]
                self._note_progress()
            elif (moved := exchange.bytes_moved()) > self._furthest[key]:
                self._furthest[key], Attempt._last_transfer = moved, time.monotonic()
                exchange.keep_alive()
                self._note_progress()

    def _wait(self, seconds: float) -> None:
        now = time.monotonic()
        if (more := now + seconds - max(self.resume_at, now)) > 0:
            self.resume_at, self.may_wait = now + seconds, self.may_wait - more
            if self.may_wait < 0:
                self.is_abandoned = True
            else:
                self._tell(seconds)

    def _pass(self, seconds: float) -> None:
        with self._lock:
            self._look()
            exchanges = list(self._open.values())
        now = time.monotonic()
        is_queued = any(e.is_queued for e in exchanges) if exchanges else not self._has_turn
        if now < self.resume_at or (is_queued and now - Attempt._last_transfer < self.patience / 3):
            heartbeat.beat()
        elif exchanges:
            heartbeat.beat()
            self._silent += seconds / max(exchange.slowness for exchange in exchanges)
        else:  # with no beat, so that the driver may replace a worker sooner
            self._unseen += seconds
        if self._silent >= self.patience or self._unseen >= UNSEEN_SECONDS or self.is_abandoned:
            raise TimeoutError(f"no progress for {self.lost_seconds:.0f} s{self._last_fault}")


def advance() -> None:
    """Note progress that no exchange shows, and end a try that has been given up."""
    heartbeat.beat()
    if attempt := CURRENT.get():
        if attempt.is_abandoned:
            raise Abandoned
        attempt._note_progress()


def with_retries(
    request: Callable[[Attempt], T],
    warn: Callable[[BaseException], None],
    tell: Callable[[float], None],
    least_patience: float = 0,
) -> T:
    """Try again after each pause while the fault may pass, until too much time has been lost.

    Time in which bytes moved is not lost, nor is a wait that the store asked for.
    """
    first = max(SILENCE_SECONDS, least_patience)
    pauses, limit = retry_limits()
    lost, limit, may_wait = 0.0, max(limit, 3 * first), LONGEST_WAIT_SECONDS
    while True:
        attempt = Attempt(min(first + lost, 4 * first, limit - lost), may_wait, tell)
        try:
            return request(attempt)
        except Exception as error:
            pause = pauses.pop(0) * random.uniform(0.7, 1.3) if pauses else limit
            lost, may_wait = lost + attempt.lost_seconds + pause, attempt.may_wait
            asked = attempt.resume_at - time.monotonic()
            if may_wait < 0:
                raise TimeoutError(f"the store asks for a wait of {asked:.0f} s more") from None
            if not may_pass(error) or lost > limit - first / 5:
                raise
            if asked <= 0:
                warn(error)
        end = time.monotonic() + max(pause, asked)
        while (left := end - time.monotonic()) > 0:
            heartbeat.beat()
            time.sleep(min(left, 0.5))
