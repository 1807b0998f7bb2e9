"""The task runner: it gives each free worker the next task, until each task has one result.

    waiting ──▶ running ──▶ done
       ▲           │ its worker is lost, or its storage fails
       └───────────┘

When no task waits, an idle worker repeats one that straggles. The first result wins, and the other
try is cancelled.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from ray_bpe.errors import PassingStorageError
from ray_bpe.logs import log
from ray_bpe.runtime.base import Actor, R, W, WorkerLostError
from ray_bpe.runtime.host import CallCancelledError
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress

# A task straggles once it has taken this long, and this many times the usual for its size.
PATIENCE_SECONDS = 3.0
_STRAGGLING_FACTOR = 3


class Task(Protocol):
    @property
    def description(self) -> str:
        """It names the task in messages, and failures are counted by it."""

    @property
    def stored_bytes(self) -> int:
        """Its time is expected to follow this. A task of no bytes is never repeated."""


T = TypeVar("T", bound=Task)


class Reply(NamedTuple, Generic[W, T, R]):
    worker: Actor[W]
    task: T
    result: R
    is_first: bool  # if not, another worker's result stands


class _Try(NamedTuple, Generic[W, T]):
    worker: Actor[W]
    task: T
    began: float
    is_chore: bool


class TaskRunner(Generic[W, T, R]):
    """Iterate over it to run it. Tasks are drawn from `tasks` only as they are needed."""

    def __init__(
        self, pool: Pool[W], start: Callable[[Actor[W], T], Future[R]], tasks: Iterable[T] = ()
    ) -> None:
        self.waiting: deque[T] = deque()
        # By worker: since when it has worked on results that it alone holds.
        self.unstored_since: dict[Actor[W], float] = {}
        self._pool, self._start, self._coming = pool, start, iter(tasks)
        self._tries: dict[Future[R], _Try[W, T]] = {}  # in order of age
        self._cancelled: set[Future[R]] = set()
        self._seconds_spent = self._bytes_done = 0.0

    def __iter__(self) -> Iterator[Reply[W, T, R]]:
        while self._draw() or self._tries or self.has_chores():
            free = self._pool.free({attempt.worker for attempt in self._tries.values()})
            leaving = set(self._pool.leaving())
            for worker in free:
                self._occupy(worker, worker in leaving)
            self._draw()
            for future in self._wait():
                if reply := self._settle(future):
                    yield reply

    def chore_for(self, worker: Actor[W], is_idle: bool) -> T | None:
        """Return a task that only this worker can do. If it fails, this is asked again."""
        return None

    def has_chores(self) -> bool:
        return False

    def wind_down(self, workers: Iterable[Actor[W]]) -> None:
        """Cancel the tasks, have these workers do their chores, and wait for that."""
        self._cancel(lambda attempt: not attempt.is_chore)
        for worker in workers:
            if chore := self.chore_for(worker, is_idle=True):
                self._begin(worker, chore, is_chore=True)
        while self._tries:
            for future in self._wait():
                del self._tries[future]

    def _draw(self) -> bool:
        """Keep a task ready, so that no worker waits while the next is made."""
        self.waiting += islice(self._coming, int(not self.waiting))
        return bool(self.waiting)

    def _occupy(self, worker: Actor[W], is_leaving: bool) -> None:
        if chore := self.chore_for(worker, is_idle=is_leaving):
            self._begin(worker, chore, is_chore=True)
        elif is_leaving:
            self._pool.dismiss([worker])
        elif task := self._take(worker):
            self._begin(worker, task)
        elif chore := self.chore_for(worker, is_idle=True):
            self._begin(worker, chore, is_chore=True)
        elif slow := self._straggler_for(worker):
            where = slow.worker.place.description
            log.info("Another worker repeats %s, as %s is slow.", slow.task.description, where)
            self._begin(worker, slow.task)

    def _take(self, worker: Actor[W]) -> T | None:
        self._draw()
        for index, task in enumerate(self.waiting):
            if self._pool.suits(task.description, worker):
                del self.waiting[index]
                return task
        return None

    def _begin(self, worker: Actor[W], task: T, is_chore: bool = False) -> None:
        self._tries[self._start(worker, task)] = _Try(worker, task, time.monotonic(), is_chore)

    def _settle(self, future: Future[R]) -> Reply[W, T, R] | None:
        worker, task, began, is_chore = self._tries.pop(future)
        is_wanted = future not in self._cancelled
        self._cancelled.discard(future)
        try:
            result = future.result()
            if worker.loss:  # killed since it answered, so what it holds is gone
                raise worker.loss
        except (CallCancelledError, WorkerLostError, PassingStorageError) as error:
            if not isinstance(error, CallCancelledError):
                self._pool.note_setback(worker, error, task.description, task.description, began)
            if is_wanted and not is_chore and not self._live_tries_of(task):
                self.waiting.appendleft(task)
            return None
        self._pool.note_success(worker)
        if is_wanted and not is_chore:
            self._seconds_spent += time.monotonic() - began
            self._bytes_done += task.stored_bytes
            self._cancel(lambda attempt: attempt.task is task)
        return Reply(worker, task, result, is_wanted)

    def _live_tries_of(self, task: T) -> int:
        return sum(t.task is task and f not in self._cancelled for f, t in self._tries.items())

    def _straggler_for(self, worker: Actor[W]) -> _Try[W, T] | None:
        for future, attempt in self._tries.items() if self._bytes_done else ():
            task, seconds = attempt.task, time.monotonic() - attempt.began
            if seconds < PATIENCE_SECONDS:
                break
            usual = task.stored_bytes * self._seconds_spent / self._bytes_done
            if (
                0 < _STRAGGLING_FACTOR * usual < seconds
                and not attempt.is_chore
                and future not in self._cancelled
                and self._live_tries_of(task) == 1
                and self._pool.suits(task.description, worker)
            ):
                return attempt
        return None

    def _cancel(self, is_unwanted: Callable[[_Try[W, T]], bool]) -> None:
        for future, attempt in self._tries.items():
            if is_unwanted(attempt):
                attempt.worker.cancel()
                self._cancelled.add(future)

    def _wait(self) -> list[Future[R]]:
        """A cancelled worker that hangs is waited for as long as its unstored results took."""
        for worker, _, began, _ in [self._tries[f] for f in self._cancelled if not f.done()]:
            worth = began - self.unstored_since.get(worker, began)
            if not worker.loss and self._pool.quiet_seconds(worker) > max(worth, PATIENCE_SECONDS):
                self._pool.lose(worker, WorkerLostError("it stalled on a task that is not needed"))
        return self._pool.wait(self._tries)


def run_tasks(
    pool: Pool[W], method: Callable[[W, T], R], tasks: Iterable[T], progress: Progress | None = None
) -> Iterator[Reply[W, T, R]]:
    """Yield one reply for each task, in any order. `progress` advances by their bytes."""
    for reply in TaskRunner(pool, lambda worker, task: worker.call(method, task), tasks):
        if reply.is_first:
            if progress:
                progress.advance(reply.task.stored_bytes)
            yield reply
