"""The sum of the shards' fragments, which is None if they are too many for the window."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from ray_bpe.kernels.buckets import into_buckets
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.runtime.base import Divisible

_UNEVEN = 2  # how far a piece may pass its even part


@dataclass(frozen=True)
class FragmentSum(Divisible[Counts]):
    most_bytes: int

    def __call__(self, replies: Iterable[Counts | None]) -> Counts | None:
        tally = Tally()
        for fragments in replies:
            if fragments is None:
                return None
            if len(tally) == 0:  # the others share most of their fragments with the first
                tally.reserve(len(fragments.counts) * 3 // 2, fragments.strings.total_bytes * 2)
            tally.add(*fragments)
            if tally.strings().total_bytes > self.most_bytes:
                return None
        return tally.counts()

    def divide(self, reply: Counts, count: int) -> list[Counts]:
        """Each piece refers to its own bytes alone, since it is sent by itself."""
        ordered, starts = into_buckets(reply, count)
        pieces = (ordered.between(first, end) for first, end in pairwise(starts))
        return [Counts(Strings(s.joined(), s.offsets - s.offsets[0]), n) for s, n in pieces]

    def of_one_in(self, count: int) -> "FragmentSum":
        return FragmentSum(self.most_bytes * _UNEVEN // count)

    def join(self, totals: Iterable[Counts | None]) -> Counts | None:
        pieces, size = [], 0
        for piece in totals:
            if piece is None or (size := size + piece.strings.total_bytes) > self.most_bytes:
                return None
            pieces.append(piece)
        return Counts.joined(pieces)
