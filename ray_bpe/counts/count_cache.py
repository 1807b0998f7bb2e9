"""The count files that a worker holds, and reading any count file, wherever it is."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ray_bpe.counts.buckets import rows_for, within
from ray_bpe.counts.files import CountFile, NewFile, read_counts
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.runtime.base import Peer, WorkerLostError
from ray_bpe.runtime.host import Call
from ray_bpe.storage.location import Location
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore


class CountRef(NamedTuple):
    """A count file, and where to find it: in storage, with a worker, or both."""

    file: CountFile
    folder: Location | None
    holder: Peer | None
    multiplier: int = 1


class _Held(NamedTuple):
    arrays: InMemory | OnDisk
    bucket_starts: Int64s
    is_stored: bool


class CountCache:
    def __init__(self, spill_store: SpillStore) -> None:
        self.spill_store = spill_store
        self._held: dict[str, _Held] = {}

    def put(self, new: NewFile, folder: Location | None) -> CountFile:
        """Store a file if there is a folder. It is also held, if it must be or if that is free."""
        counts, starts = new.content
        arrays = (*counts.strings, counts.counts)
        if folder:
            self.release_stored()
            new.write(folder)
        if not folder or self.spill_store.has_room(sum(a.nbytes for a in arrays), cold=True):
            kept = self.spill_store.keep(arrays, cold=True)
            self._held[new.file.name] = _Held(kept, starts, folder is not None)
        return new.file

    def release_stored(self) -> None:
        self._held = {name: held for name, held in self._held.items() if not held.is_stored}

    def drop(self, file: CountFile) -> None:
        self._held.pop(file.name, None)

    def read(self, ref: CountRef, hashes: HashRange) -> Iterator[Counts]:
        """Yield the weighted counts of a file that lie in a range of hashes."""
        file, folder, holder, multiplier = ref
        held = self.held_rows(file, hashes)
        if held is None and holder:
            try:
                held = holder.peek(Call(_held_rows, (file, hashes), {}))
            except WorkerLostError:
                if folder is None:
                    raise
        if held is not None:
            batches: Iterable[Counts] = [held]
        else:
            assert folder, "a file that is stored nowhere is held until its worker ends"
            batches = read_counts(folder, file, hashes)
        for strings, counts in batches:
            yield Counts(strings, counts if multiplier == 1 else counts * multiplier)

    def held_rows(self, file: CountFile, hashes: HashRange) -> Counts | None:
        if (held := self._held.get(file.name)) is None:
            return None
        rows = rows_for(hashes, held.bucket_starts)
        return within(rows_in(held.arrays, rows), hashes, file.buckets)


def rows_in(kept: InMemory | OnDisk, rows: range) -> Counts:
    """Load some rows of counts whose three arrays are kept in a spill_store."""
    data, offsets, counts = range(3)
    bounds = kept.slice(offsets, rows.start, rows.stop + 1)
    strings = Strings(kept.slice(data, bounds[0], bounds[-1]), bounds - bounds[0])
    return Counts(strings, kept.slice(counts, rows.start, rows.stop))


def _held_rows(worker: Any, file: CountFile, hashes: HashRange) -> Counts | None:
    cache: CountCache = worker.cache
    return cache.held_rows(file, hashes)
