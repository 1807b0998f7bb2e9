"""What the coordinator's actor runs.

It imports no reader and no storage, since that actor starts while the workers already count.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, NamedTuple, Protocol

from ray_bpe.bpe.core.coordinator import Coordinator, Round
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.jit import Int64s
from ray_bpe.runtime.base import Group, P, R


class HasShards(Protocol):
    shards: list[Shard]


class Shards(NamedTuple):
    """The shards that have certain numbers, on all workers."""

    workers: Group[HasShards]
    numbers: Sequence[int] = (0,)

    def reduce(
        self,
        total: Callable[[Iterable[R]], R],
        method: Callable[Concatenate[Shard, P], R],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        return self.workers.reduce(total, ask, self.numbers, total, method, *args, **kwargs)


def ask(
    worker: HasShards,
    numbers: Sequence[int],
    total: Callable[[Iterable[R]], R],
    method: Callable[Concatenate[Shard, P], R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> R:
    replies = (method(worker.shards[number], *args, **kwargs) for number in numbers)
    return next(replies) if len(numbers) == 1 else total(replies)


class CoordinatorServer:
    """A `Coordinator` that starts while the workers still count, and is given its shards later."""

    def attach(self, make: Callable[[Shards], Coordinator], shards: Shards) -> None:
        self._coordinator = make(shards)

    def character_counts(self) -> tuple[Int64s, ...]:
        return self._coordinator.character_counts()

    def round(self, request: Request) -> Round:
        return self._coordinator.round(request)
