"""Calls between Ray actors. None waits for ever: a node that does not answer is given up."""

import copy
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import ray
from ray import exceptions

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError
from ray_bpe.runtime import nodes
from ray_bpe.runtime.base import Group, PeerLostError, R, UnreachableError, W, WorkerLostError
from ray_bpe.runtime.host import BEAT_SECONDS, Call, recording, wait_on_others

FAN_IN = 4  # the replies that one actor of a tree sums, beside its own
_LOSSES = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.LocalRayletDiedError,
    exceptions.RuntimeEnvSetupError,
    exceptions.ActorUnschedulableError,
    MemoryError,
)
# More than the driver waits, so that a node which is gone for all is not taken for a partition.
_SILENT_PROBES = nodes.SILENT_PROBES + 3
_SHUNNED_SECONDS = 30.0
_shunned_until: dict[str, float] = {}  # by node, so that each is waited for only once


class RayPeer(NamedTuple):
    """Its handle stays pickled until it is used, since Ray tracks each copy that is unpickled."""

    pickled: bytes
    node: str
    address: nodes.Address | None  # None if Ray has given up its node

    @property
    def is_near(self) -> bool:
        return False

    @property
    def handle(self) -> Any:
        return _unpickled(self.pickled)

    def peek(self, call: Call) -> Any:
        if time.monotonic() < _shunned_until.get(self.node, 0):
            raise self.unreachable()
        (reply,) = _as_they_arrive({self.handle.peek.remote(call): self})
        return reply

    def unreachable(self) -> UnreachableError:
        here, there = ray.util.get_node_ip_address(), self.address and self.address[0]
        message = f"the nodes {here} and {there} cannot reach each other"
        return UnreachableError(message, ray.get_runtime_context().get_node_id(), self.node)


class RayGroup(Group[W]):
    """A tree: each actor passes the call on, makes it itself, and sums those replies with its own.

    The peers must be in order of age. Then an actor waits only for younger ones, and a call that is
    left over from an earlier tree cannot deadlock with a new one.
    """

    def __init__(self, peers: Sequence[RayPeer]) -> None:
        self._peers, self._fan_in, self._first = ray.put(peers), FAN_IN, 0

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        with recording(f"sum of {call.name}"):
            return total(self.replies(total, call))

    @property
    def is_empty(self) -> bool:
        return self._first >= len(_fetched(self._peers))

    def replies(self, total: Callable[[Iterable[R]], R], call: Call) -> Iterator[R]:
        """Send the call now, and return an iterator that waits.

        Each gets its own copy. Ray would fetch a shared one from any node that has it, and wait
        10 s for one that is cut off.
        """
        replies, peers = {}, _fetched(self._peers)
        for place in range(len(peers))[self._first : self._first + self._fan_in]:
            below = copy.copy(self)
            below._first = self._fan_in * (place + 1)
            replies[peers[place].handle.relay.remote(below, total, call)] = peers[place]
        return _as_they_arrive(replies)


def relay(worker: W, below: RayGroup[W], total: Callable[[Iterable[R]], R], call: Call) -> R:
    replies = below.replies(total, call)
    with recording(call.name):
        own: R = call.on(worker)
        heartbeat.beat(reply_bytes=_bytes_in(own))
    return own if below.is_empty else total(chain([own], replies))


@functools.lru_cache(1 << 12)
def _unpickled(handle: bytes) -> Any:
    return pickle.loads(handle)


@functools.lru_cache(1)
def _fetched(peers: Any) -> Sequence[RayPeer]:
    return cast(Sequence[RayPeer], value_of(peers))


def _as_they_arrive(replies: dict[Any, RayPeer]) -> Iterator[Any]:
    prober, probed = nodes.Prober(), time.monotonic()
    while replies:
        ready, _ = ray.wait(list(replies), timeout=BEAT_SECONDS)
        wait_on_others()
        for reference in ready:
            del replies[reference]
            try:
                reply = value_of(reference)
            except WorkerLostError as error:
                raise PeerLostError(*error.args) from None
            heartbeat.beat(peer_requests=1, peer_bytes=_bytes_in(reply))
            yield reply
        if not ready and time.monotonic() - probed >= nodes.PROBE_SECONDS:
            probed = time.monotonic()
            prober.probe({peer.address for peer in replies.values() if peer.address})
            for peer in replies.values():
                if not peer.address or prober.misses[peer.address] >= _SILENT_PROBES:
                    _shunned_until[peer.node] = time.monotonic() + _SHUNNED_SECONDS
                    raise peer.unreachable()


def _bytes_in(reply: Any) -> int:
    """Count those of its arrays."""
    if isinstance(reply, tuple | list) and not hasattr(reply, "nbytes"):
        return sum(map(_bytes_in, reply))
    return getattr(reply, "nbytes", 0)


def value_of(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except exceptions.RayError as error:
        raise translate(error) from None


def translate(error: BaseException) -> BaseException:
    """Our own errors come out as they were raised. A bug keeps its remote traceback."""
    cause = error
    while isinstance(cause, exceptions.RayTaskError):
        cause = cause.cause
    if isinstance(cause, RayBpeError | WorkerLostError | PeerLostError):
        return cause
    if isinstance(cause, exceptions.OutOfMemoryError | MemoryError):
        return WorkerLostError("it ran out of memory")
    if isinstance(cause, _LOSSES):
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()]
        return WorkerLostError(lines[-1] if lines else repr(cause))
    return error
