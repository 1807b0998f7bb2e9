"""What the coordinator's actor runs.

It imports no reader and no storage, since that actor starts while the workers already count.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ray_bpe.bpe.core.coordinator import Coordinator, Round
from ray_bpe.bpe.core.history import Request
from ray_bpe.bpe.core.shard import Shard
from ray_bpe.jit import Int64s
from ray_bpe.runtime.base import Group, R
from ray_bpe.runtime.host import Call


class HasShards(Protocol):
    shards: list[Shard]


@dataclass
class Shards(Group[Shard]):
    """The shards that have certain numbers, on all workers."""

    workers: Group[HasShards]
    numbers: Sequence[int] = (0,)

    def total_of(self, total: Callable[[Iterable[R]], R], call: Call) -> R:
        return self.workers.reduce(total, ask, self.numbers, total, call)


def ask(
    worker: HasShards, numbers: Sequence[int], total: Callable[[Iterable[R]], R], call: Call
) -> R:
    replies: Iterator[R] = (call.on(worker.shards[number]) for number in numbers)
    return next(replies) if len(numbers) == 1 else total(replies)


class CoordinatorServer:
    """A `Coordinator` that starts while the workers still count, and is given its shards later."""

    def attach(self, make: Callable[[Shards], Coordinator], shards: Shards) -> None:
        self._coordinator = make(shards)

    def character_counts(self) -> tuple[Int64s, ...]:
        return self._coordinator.character_counts()

    def round(self, request: Request) -> Round:
        return self._coordinator.round(request)
