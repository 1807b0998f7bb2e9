"""Asking many Ray actors the same, so that no one of them sends or receives much.

The actors form a tree: each passes the call on, makes it itself, and sums those replies with its
own. Large replies would crowd its root, so for a `Divisible` total they also form a square grid:

    1. Each makes the call, divides its reply into a piece for each column, and holds those.
    2. Each sums its column's piece of the replies of its row.
    3. Each column sums those in a tree of its own, and the caller joins the columns' totals.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import ray

from ray_bpe import heartbeat
from ray_bpe.runtime.base import Divisible, Group, PeerLostError, R, W
from ray_bpe.runtime.host import Call, recording
from ray_bpe.runtime.peers import RayPeer, as_they_arrive, bytes_in, value_of

Total = Callable[[Iterable[R]], R]

FAN_IN = 6  # the replies that one actor of a tree sums, beside its own
_FEWEST_COLUMNS = 3
_held: dict[bytes, Sequence[Any]] = {}  # the pieces of this actor's last reply, by the call's key


def columns_for(actors: int) -> int:
    """Return 0 if they are too few for a grid."""
    columns = math.isqrt(actors)
    return columns if columns >= _FEWEST_COLUMNS else 0


@dataclass(frozen=True)
class Branch:
    """An actor's place in a tree."""

    peers: Any  # a reference to the list of all
    places: range  # in that list, of the tree's actors below its root
    own: int = -1  # if this is an actor of the list
    first: int = 0  # among the `places`, of those just below it

    def below(self) -> list["Branch"]:
        numbers = range(len(self.places))[self.first : self.first + FAN_IN]
        return [replace(self, own=self.places[i], first=FAN_IN * (i + 1)) for i in numbers]

    def own_reply(self, worker: object, total: Total[Any], call: Call) -> Any:
        with recording(call.name):
            heartbeat.beat(reply_bytes=bytes_in(reply := call.on(worker)))
        return reply


@dataclass(frozen=True)
class _InColumn(Branch):
    def own_reply(self, worker: object, total: Total[Any], call: Call) -> Any:
        """Actors that would make only part of a row belong to the last whole one."""
        peers, columns = _fetched(self.peers), self.places.step
        first = self.own - self.own % columns
        row = peers[first : first + columns if first + 2 * columns <= len(peers) else None]
        return total(as_they_arrive({peer.handle.peek.remote(call): peer for peer in row}))


class RayGroup(Group[W]):
    """The peers must be in order of age. Then an actor waits only for younger ones, and a call that
    is left over from an earlier tree cannot deadlock with a new one.
    """

    def __init__(self, peers: Sequence[RayPeer]) -> None:
        self._root = Branch(ray.put(peers), range(len(peers)))

    def total_of(self, total: Total[R], call: Call) -> R:
        with recording(f"sum of {call.name}"):
            if isinstance(total, Divisible) and (columns := columns_for(len(self._root.places))):
                return cast(R, self._in_pieces(total, call, columns))
            return total(_replies(self._root.below(), total, call))

    def _in_pieces(self, total: Divisible[Any], call: Call, columns: int) -> Any:
        key, root = os.urandom(8), self._root
        if not all(_replies(root.below(), all, Call(_hold, (key, total, columns, call), {}))):
            return None
        whole_rows = root.places[: len(root.places) // columns * columns]
        sent: dict[Any, RayPeer] = {}
        for column in range(columns):
            top = _InColumn(root.peers, whole_rows[column + columns :: columns], column)
            sent |= _sent([top], total.of_one_in(columns), Call(_piece, (key, column), {}))
        return total.join(as_they_arrive(sent))


def relay(worker: object, branch: Branch, total: Total[R], call: Call) -> R:
    replies = _replies(below := branch.below(), total, call)
    own: R = branch.own_reply(worker, total, call)
    return total(chain([own], replies)) if below else own


def _replies(branches: Iterable[Branch], total: Total[R], call: Call) -> Iterator[R]:
    """Send the call now, and return an iterator that waits."""
    return as_they_arrive(_sent(branches, total, call))


def _sent(branches: Iterable[Branch], total: Total[Any], call: Call) -> dict[Any, RayPeer]:
    """Each gets its own copy. Ray would fetch a shared one from any node that has it, and wait 10 s
    for one that is cut off.
    """
    peers = ((_fetched(branch.peers)[branch.own], branch) for branch in branches)
    return {peer.handle.relay.remote(branch, total, call): peer for peer, branch in peers}


def _hold(worker: object, key: bytes, total: Divisible[Any], columns: int, call: Call) -> bool:
    _held.clear()
    if (reply := call.on(worker)) is not None:
        heartbeat.beat(reply_bytes=bytes_in(reply))
        with recording(f"pieces of {call.name}"):
            _held[key] = total.divide(reply, columns)
    return reply is not None


def _piece(_: object, key: bytes, column: int) -> Any:
    if (pieces := _held.get(key)) is None:
        raise PeerLostError("a call that was left over has replaced its reply")
    return pieces[column]


@functools.lru_cache(1)
def _fetched(peers: Any) -> Sequence[RayPeer]:
    return cast(Sequence[RayPeer], value_of(peers))
