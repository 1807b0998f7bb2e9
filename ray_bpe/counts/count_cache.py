"""The counts that a worker holds, and reading any counts, wherever they are."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ray_bpe.counts.files import CountFile, NewFile, read_counts
from ray_bpe.jit import Int64s
from ray_bpe.kernels.buckets import Bucketed, into_buckets, rows_for, within
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.runtime.base import Peer, PeerLostError
from ray_bpe.runtime.exchange import Read, fetch
from ray_bpe.runtime.host import Call
from ray_bpe.storage.location import Location
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore

_BUCKETS_OF_A_SUM = 4096  # of all hashes, so most are empty


class CountRef(NamedTuple):
    """A count file, and where to find it: in storage, with a worker, or both."""

    file: CountFile
    folder: Location | None
    holder: Peer | None
    multiplier: int = 1
    ranges: Sequence[HashRange] = ()  # if any, its rows lie within them, however unevenly

    @property
    def size(self) -> int:
        return self.file.size


class _Held(NamedTuple):
    pieces: list[tuple[InMemory | OnDisk, Int64s]]  # each has its arrays, and its buckets' starts
    is_only_copy: bool


class CountCache:
    def __init__(self, spill_store: SpillStore) -> None:
        self.spill_store = spill_store
        self._held: dict[str, _Held] = {}

    def put(self, new: NewFile, folder: Location | None) -> CountFile:
        """Store a file if there is a folder. It is also held, if it must be or if that is free."""
        if folder:
            self.release_copies()
            new.write(folder)
        if not folder or self.spill_store.has_room(new.file.size, cold=True):
            self._held[new.file.name] = _Held([self._kept(new.content)], folder is None)
        return new.file

    def hold_sum(self, batches: Iterable[Counts]) -> CountFile:
        pieces, rows, text_bytes = [], 0, 0
        for counts in batches:
            pieces.append(self._kept(into_buckets(counts, _BUCKETS_OF_A_SUM)))
            rows, text_bytes = rows + counts.strings.size, text_bytes + counts.strings.total_bytes
        self._held[name := os.urandom(8).hex()] = _Held(pieces, is_only_copy=False)
        return CountFile(name, rows, text_bytes, _BUCKETS_OF_A_SUM)

    def release_copies(self) -> None:
        self._held = {name: held for name, held in self._held.items() if held.is_only_copy}

    def drop(self, file: CountFile) -> None:
        self._held.pop(file.name, None)

    def read(self, read: Read[CountRef]) -> Iterator[Counts]:
        """Yield weighted counts: from a holder while it answers, and the rest from elsewhere."""
        if not read.source.ranges or any(map(read.hashes.overlap, read.source.ranges)):
            yield from fetch(read, self._from_holder, _from_storage)

    def held_rows(self, file: CountFile, hashes: HashRange) -> list[Counts] | None:
        if (held := self._held.get(file.name)) is None:
            return None
        wanted = ((arrays, rows_for(hashes, starts)) for arrays, starts in held.pieces)
        return [within(rows_in(kept, rows), hashes, file.buckets) for kept, rows in wanted if rows]

    def _from_holder(self, read: Read[CountRef], hashes: HashRange) -> Iterable[Counts] | None:
        ref = read.source
        batches = self.held_rows(ref.file, hashes)
        try:
            if batches is None and ref.holder:
                batches = ref.holder.peek(Call(_held_rows, (ref.file, hashes), {}))
        except PeerLostError:
            if not (ref.folder or read.instead):
                raise
        return batches and _weighted(batches, ref.multiplier)

    def _kept(self, content: Bucketed) -> tuple[InMemory | OnDisk, Int64s]:
        (strings, counts), starts = content
        return self.spill_store.keep((*strings, counts), cold=True), starts


def rows_in(kept: InMemory | OnDisk, rows: range) -> Counts:
    """Load some rows of counts whose three arrays are kept in a spill store."""
    data, offsets, counts = range(3)
    bounds = kept.slice(offsets, rows.start, rows.stop + 1)
    strings = Strings(kept.slice(data, bounds[0], bounds[-1]), bounds - bounds[0])
    return Counts(strings, kept.slice(counts, rows.start, rows.stop))


def _from_storage(ref: CountRef, hashes: HashRange) -> Iterable[Counts]:
    assert ref.folder, "a file that is stored nowhere is held until its worker ends"
    return _weighted(read_counts(ref.folder, ref.file, hashes), ref.multiplier)


def _weighted(batches: Iterable[Counts], multiplier: int) -> Iterable[Counts]:
    return batches if multiplier == 1 else (Counts(s, counts * multiplier) for s, counts in batches)


def _held_rows(worker: Any, file: CountFile, hashes: HashRange) -> list[Counts] | None:
    cache: CountCache = worker.cache
    return cache.held_rows(file, hashes)
