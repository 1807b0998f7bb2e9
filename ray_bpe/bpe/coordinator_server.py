"""This module holds what the coordinator's actor runs.

It imports no reader and no storage, since that actor starts while the workers already count.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any, Concatenate

from ray_bpe.bpe.core.coordinator import Coordinator, Round
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.jit import Int64s
from ray_bpe.runtime.base import Group, P, R

Servers = Group[Any]  # of `ShardServer`s, which would bring those imports


class ServedShards:
    """The shards that have certain numbers, on all servers."""

    def __init__(self, servers: Servers, numbers: Sequence[int] = (0,)) -> None:
        self._servers, self._numbers = servers, numbers

    def reduce(
        self,
        total: Callable[[Iterable[R]], R],
        method: Callable[Concatenate[Shard, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        ask = methodcaller("ask", self._numbers, total, method, *args, **kwargs)
        reply: R = self._servers.reduce(total, ask)
        return reply


class CoordinatorServer:
    """A `Coordinator` that starts while the workers still count, and is given its shards later."""

    def attach(self, servers: Servers) -> None:
        self._coordinator = Coordinator(self._coordinate(servers))

    def _coordinate(self, servers: Servers) -> ServedShards:
        """Return the shards that ordinary rounds run on."""
        return ServedShards(servers)

    def character_counts(self) -> tuple[Int64s, ...]:
        return self._coordinator.character_counts()

    def round(self, request: Request) -> Round:
        return self._coordinator.round(request)
