"""What a job needs of an engine: actors with typed calls, and sums over them."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from ray_bpe.runtime.host import Call, Place, Vitals
from ray_bpe.runtime.trace import Record

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")
R_co = TypeVar("R_co", covariant=True)
W_co = TypeVar("W_co", covariant=True)


class WorkerLostError(Exception):
    """A worker died, stalled or ran out of memory. Unlike bad data, that is worth another try."""


class DepartedError(WorkerLostError):
    """A worker went with its node, which says nothing about its work."""


class PeerLostError(Exception):
    """A healthy actor got no answer from another. The driver must find out why."""


class UnreachableError(PeerLostError):
    """Its arguments are a message, the node that asked, and the node that did not answer."""

    def __str__(self) -> str:
        return str(self.args[0])


class Peer(Protocol):
    """An actor as other actors see it."""

    @property
    def is_near(self) -> bool:
        """Whether it answers with no round trip."""

    def peek(self, call: Call) -> Any:
        """Make a call that only reads, beside whatever the worker is doing, and wait for it."""


class Actor(abc.ABC, Generic[W_co]):
    """The driver's handle on a plain object, the worker, whose methods run elsewhere in turn."""

    def __init__(self) -> None:
        self.place = Place("", "not started yet")
        self.last_heard = 0.0  # when it was last known to be alive
        self.loss: WorkerLostError | None = None  # set once it is killed
        self._records: list[Record] = []
        self._clock_lag = math.inf  # behind the driver's, as its quickest reply has shown
        self._calls = 0
        self._pending: set[Future[Any]] = set()

    def call(
        self, method: Callable[Concatenate[W_co, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[R]:
        """For example: `actor.call(CountWorker.measure, split)`."""
        return self.send(Call(method, args, kwargs))

    def send(self, call: Call) -> Future[Any]:
        self._calls += 1
        return self._track(self._run(self._calls, call))

    def vitals(self) -> Future[Vitals]:
        """The answer comes once the actor has started, and does not wait for its calls."""
        return self._track(self._vitals())

    def records(self) -> list[Record]:
        """Return those that `vitals` has brought, by the driver's clock."""
        return [record._replace(began=record.began + self._clock_lag) for record in self._records]

    def cancel(self) -> None:
        """Ask the calls made so far to stop with a `CallCancelledError`."""
        self._cancel(self._calls)

    def kill(self, cause: WorkerLostError | None = None) -> None:
        """Its calls fail at once, since a frozen actor may take long to end."""
        if self.loss is None:
            self.loss = cause or WorkerLostError("it was stopped")
            for future in list(self._pending):
                _fail(future, self.loss)
            self._end()

    @abc.abstractmethod
    def peer(self) -> Peer: ...

    @abc.abstractmethod
    def _run(self, number: int, call: Call) -> Future[Any]: ...

    @abc.abstractmethod
    def _vitals(self) -> Future[Vitals]: ...

    @abc.abstractmethod
    def _cancel(self, through: int) -> None: ...

    @abc.abstractmethod
    def _end(self) -> None: ...

    def _explain(self, error: BaseException) -> BaseException:
        return error

    def _track(self, reply: Future[R]) -> Future[R]:
        tracked: Future[R] = Future()

        def settle(reply: Future[R]) -> None:  # as a closure's, it would live on in a cycle
            self._pending.discard(tracked)
            error = reply.exception()
            error = error and self._explain(error)
            if not isinstance(error, WorkerLostError):
                self.last_heard = time.monotonic()
            if not error and isinstance(vitals := reply.result(), Vitals):
                self._clock_lag = min(self._clock_lag, time.time() - vitals.time)
                self._records += vitals.records
            with contextlib.suppress(InvalidStateError):
                tracked.set_exception(error) if error else tracked.set_result(reply.result())

        self._pending.add(tracked)
        if self.loss:
            _fail(tracked, self.loss)
        reply.add_done_callback(settle)
        return tracked


class Group(Protocol[W_co]):
    """Actors that are all asked the same. A group can be sent to another actor."""

    def reduce(
        self,
        total: Callable[[Iterable[R]], R],
        method: Callable[Concatenate[W_co, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Call a method of every worker, and `total` the replies, in any order and grouping."""
        return self.total_of(total, Call(method, args, kwargs))

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R: ...


class Divisible(abc.ABC, Generic[R]):
    """A total of large replies, whose pieces can be summed apart. Any None makes it None."""

    @abc.abstractmethod
    def __call__(self, replies: Iterable[R | None]) -> R | None: ...

    @abc.abstractmethod
    def divide(self, reply: R, count: int) -> Sequence[R]: ...

    @abc.abstractmethod
    def of_one_in(self, count: int) -> "Divisible[R]":
        """Return the total for one of so many pieces."""

    @abc.abstractmethod
    def join(self, totals: Iterable[R | None]) -> R | None: ...


class Shared(Protocol[R_co]):
    """A large value that many calls need. It is sent to each node once."""

    def get(self) -> R_co: ...


class Placement(NamedTuple):
    memory: int | None = None  # to reserve
    avoided_nodes: frozenset[str] = frozenset()
    spread: bool = False  # try each node in turn, and not the fullest first


class Departures(NamedTuple):
    """Nodes that the cluster still lists. They have no slots, and get no new workers."""

    silent: frozenset[str] = frozenset()
    draining: frozenset[str] = frozenset()


class Engine(Protocol):
    name: str
    most_at_once: float  # the workers that can ever run side by side

    def slots(self, placement: Placement) -> int:
        """How many workers fit on the nodes that are present now."""

    def has_node(self, node: str) -> bool: ...

    def departures(self) -> Departures: ...

    def start_worker(self, make: Callable[[], W], placement: Placement) -> Actor[W]:
        """Reserve a CPU. This returns at once, and calls wait until the worker has a place."""

    def start_coordinator(self, make: Callable[[], W]) -> Actor[W]:
        """Start an actor beside the driver, with no CPU of its own."""

    def group(self, workers: Sequence[Actor[W]]) -> Group[W]: ...

    def share(self, value: R) -> Shared[R]: ...

    def export(self, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None:
        """End all actors, and whatever the engine itself started."""


def _fail(future: Future[Any], error: WorkerLostError) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(WorkerLostError(*error.args))
