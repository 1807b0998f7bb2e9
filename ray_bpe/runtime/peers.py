"""Calls between Ray actors. None waits for ever: a node that does not answer is given up."""

import functools
import pickle
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import ray
from ray import exceptions

from ray_bpe import heartbeat
from ray_bpe.errors import RayBpeError
from ray_bpe.runtime import nodes
from ray_bpe.runtime.base import PeerLostError, UnreachableError, WorkerLostError
from ray_bpe.runtime.host import BEAT_SECONDS, Call, wait_on_others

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
        (reply,) = as_they_arrive({self.handle.peek.remote(call): self})
        return reply

    def unreachable(self) -> UnreachableError:
        here, there = ray.util.get_node_ip_address(), self.address and self.address[0]
        message = f"the nodes {here} and {there} cannot reach each other"
        return UnreachableError(message, ray.get_runtime_context().get_node_id(), self.node)


@functools.lru_cache(1 << 12)
def _unpickled(handle: bytes) -> Any:
    return pickle.loads(handle)


def as_they_arrive(replies: dict[Any, RayPeer]) -> Iterator[Any]:
    prober, probed = nodes.Prober(), time.monotonic()
    while replies:
        ready, _ = ray.wait(list(replies), timeout=BEAT_SECONDS)
        wait_on_others()
        for reference in ready:
            peer = replies.pop(reference)
            try:
                reply = ray.get(reference)
            except exceptions.ActorUnavailableError:  # as when a firewall bars only its port
                raise _shunned(peer) from None
            except exceptions.RayError as error:
                is_loss = isinstance(cause := translate(error), WorkerLostError)
                raise PeerLostError(*cause.args) if is_loss else cause from None
            heartbeat.beat(peer_requests=1, peer_bytes=bytes_in(reply))
            yield reply
        if not ready and time.monotonic() - probed >= nodes.PROBE_SECONDS:
            probed = time.monotonic()
            prober.probe({peer.address for peer in replies.values() if peer.address})
            for peer in replies.values():
                if not peer.address or prober.misses[peer.address] >= _SILENT_PROBES:
                    raise _shunned(peer)


def _shunned(peer: RayPeer) -> UnreachableError:
    _shunned_until[peer.node] = time.monotonic() + _SHUNNED_SECONDS
    return peer.unreachable()


def bytes_in(reply: Any) -> int:
    """Count those of its arrays."""
    if isinstance(reply, tuple | list) and not hasattr(reply, "nbytes"):
        return sum(map(bytes_in, reply))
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
