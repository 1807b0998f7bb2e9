"""The worker that counts splits into parts.

The counts of the latest split are tentative until the driver's next call says that it accepted
them. They share a table with earlier splits, and an undo log takes them back. So a part never holds
a split that failed, or that another worker finished first.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ray_bpe import heartbeat
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.splits import Split
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.count_cache import CountCache, CountRef
from ray_bpe.counts.files import CountFile, DamagedPartError, NewFile, read_counts
from ray_bpe.counts.parts import Covered, Part
from ray_bpe.counts.store import SOURCE_FILE, UsersTable
from ray_bpe.counts.sums import summed_words
from ray_bpe.errors import ConfigError, MissingFileError
from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s
from ray_bpe.kernels.buckets import bucket_count, into_buckets
from ray_bpe.kernels.strings import Counts, Strings
from ray_bpe.kernels.tally import ONE_EACH, Tally, add_up
from ray_bpe.pretokenize.counter import PretokenCounter
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import Shared
from ray_bpe.runtime.exchange import Cell, Exchange
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.overlap import made_ahead
from ray_bpe.settings.inputs import OnInvalid
from ray_bpe.storage.location import Location
from ray_bpe.storage.spill_store import SpillStore

_SHORTEST_FOLDED_LOG = 1 << 20
# A full table is copied thrice on its way out: into buckets, into Parquet and into a request.
TABLE_FRACTION = 1 / 4
_MOST_COPIED_BYTES = 6 << 20  # of a batch that is read ahead. A block of prose takes half that


class _LoggedTally(Tally):
    """It notes the entry of each addition, which costs far less than a table for each split."""

    def __init__(self, ignored: Sequence[bytes], limit: int) -> None:
        self.forget_additions()
        super().__init__(ignored, limit)

    def forget_additions(self) -> None:
        self._log: list[tuple[Int32s, Int64s]] = []  # entries, and their weights
        self._log_length = 0

    def enter(
        self, data: Bytes, starts: Int64s, ends: Int64s, weights: Int64s = ONE_EACH
    ) -> Int32s:
        entries = super().enter(data, starts, ends, weights)
        self._log.append((entries, weights))
        self._log_length += len(starts)
        if self._log_length > max(2 * len(self), _SHORTEST_FOLDED_LOG):
            self._log = [(np.arange(len(self), dtype=np.int32), self.additions())]
            self._log_length = 0
        return entries

    def additions(self) -> MutInt64s:
        """By entry."""
        totals = np.zeros(len(self), np.int64)
        for entries, weights in self._log:
            add_up(entries, weights, totals)
        return totals


class UndoableCounter(PretokenCounter):
    def __init__(self, ignored: Sequence[bytes], limit: int) -> None:
        super().__init__()
        self.tally = self._logged = _LoggedTally(ignored, limit)

    def mark(self) -> None:
        self._pass_hits_on()
        self._logged.forget_additions()

    def divided_at_mark(self) -> tuple[Counts, Counts]:
        """Return the counts from before the mark, and those since."""
        strings, counts = self.counts()
        since = self._logged.additions()[len(self.tally) - len(counts) :]
        before, after = Counts(strings, counts - since), Counts(strings, since)
        return before.where(before.counts > 0), after.where(since > 0)


class Target(NamedTuple):
    """Where the counts of one source go."""

    source: int
    folder: Location | None  # with none, they stay on the worker's cache
    on_invalid: OnInvalid
    readers: int = 1  # about how many workers will load them
    has_spare_cpu: bool = False  # whether other workers will be idle before the split is counted


class Saved(NamedTuple):
    source: int
    splits: tuple[int, ...]
    part: Part


class StoredFile(NamedTuple):
    """A count file or a user's own table, as the subject of a task."""

    folder: Location
    file: CountFile
    table: UsersTable | None = None

    @property
    def description(self) -> str:
        return str(self.folder / self.file.name)

    @property
    def stored_bytes(self) -> int:
        return self.file.bytes


@dataclass
class _Draft:
    """A part in the making, or one split of it."""

    target: Target
    splits: list[int] = field(default_factory=list)
    segments: list[Covered] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    files: list[CountFile] = field(default_factory=list)  # of counts that have left the table

    def absorb(self, other: "_Draft") -> None:
        self.splits += other.splits
        self.segments += other.segments
        self.totals += other.totals
        self.files += other.files


class CountWorker:
    def __init__(self, pretokenizer: Pretokenizer, allowance: Allowance, held: float = 0) -> None:
        """`held` is the fraction of its memory in which it may keep arrays for a later phase."""
        self.cache = CountCache(SpillStore(int(allowance.bytes_here() * held), allowance.scratch))
        self._specials = pretokenizer.specials
        self._reader = Reader(pretokenizer, allowance.record_limit)
        self._added = added_spellings(pretokenizer)
        self.summing_bytes = max(allowance.bytes_here() // 2, 1 << 16)
        self._table_bytes = int(allowance.bytes_here() * TABLE_FRACTION)
        self._counter: UndoableCounter | None = None
        self._accepted: _Draft | None = None  # the splits before the counter's mark
        self._tentative: _Draft | None = None  # the split after it
        self._unwritten: deque[tuple[_Draft, NewFile]] = deque()  # they outlast a failed write
        self._unreported: list[Saved] = []

    def measure(self, split: Split) -> list[int]:
        """Return the bytes of text in each segment."""
        batches = (self._reader.batches(s, split.reading, Totals()) for s in split.segments)
        return [sum(batch.documents.total_bytes for batch in some) for some in batches]

    def count(self, target: Target, number: int, split: Split, accepted: int | None) -> list[Saved]:
        """Count a split, and return any parts that had to be saved to make room for it.

        `accepted` is the number of the last split that the driver accepted from this worker.
        """
        self._settle(accepted)
        if self._accepted and self._accepted.target.source != target.source:
            self._close_part()
        self._write_parts()
        counter = self._counter or self._new_counter(target)
        counter.mark()
        draft = self._tentative = _Draft(target, [number], list(map(Covered.of, split.segments)))
        batches = self._reader.pretokens(split, draft.totals)
        if target.has_spare_cpu:
            batches = made_ahead(batches, _copy_if_small)
        with contextlib.closing(batches):
            for pretokens in batches:
                stop_if_cancelled()
                counter.add(pretokens)
                if counter.tally.is_full:
                    del counter  # so that its table is freed before the next is made
                    counter = self._make_room(draft)
        return self._report()

    def flush(self, accepted: int | None) -> list[Saved]:
        """Save all accepted splits, and return the parts that the driver has not been told of."""
        self._settle(accepted)
        self._close_part()
        self._write_parts()
        return self._report()

    def sum_cell(self, exchange: Shared[Exchange[CountRef]], cell: Cell) -> CountFile:
        """Make a cell of the exchange, and hold it for others to read."""
        reads = partial(exchange.get().reads, cell=cell)
        return self.cache.hold_sum(summed_words(self.cache, reads, cell.hashes, self.summing_bytes))

    def find_damage(self, stored: StoredFile) -> Exception | None:
        try:
            deque(_rows_of(stored), maxlen=0)
        except (DamagedPartError, MissingFileError) as error:
            return error
        return None

    def put_in_buckets(self, old_files: Sequence[StoredFile], target: Target) -> list[CountFile]:
        """Copy files that have no buckets into files that have."""
        # Counted files hold no added token, though they may hold text that spells one.
        ignored = self._added if any(old.table for old in old_files) else []
        files, tally = [], Tally(ignored, self._table_bytes)
        for old in old_files:
            for counts in _rows_of(old):
                stop_if_cancelled()
                tally.add(*counts)
                if tally.is_full:
                    files.append(self._put(tally.counts(), target))
                    tally = Tally(ignored, self._table_bytes)
        return [*files, self._put(tally.counts(), target)]

    def _settle(self, accepted: int | None) -> None:
        """Keep or drop the tentative split."""
        draft, self._tentative = self._tentative, None
        if draft and draft.splits == [accepted]:
            self._accepted = self._accepted or _Draft(draft.target)
            self._accepted.absorb(draft)
        elif draft:
            for file in draft.files:
                self.cache.drop(file)
            self._close_before_mark()

    def _new_counter(self, target: Target) -> UndoableCounter:
        if target.folder and target.folder.is_local and not (target.folder / SOURCE_FILE).exists():
            raise ConfigError(
                f"{target.folder} is only on the driver's disk, and workers must write there: "
                "use object storage or a shared disk, or pass --no-checkpoint. If all nodes see "
                "it, then another run has just cleared it"
            )
        self._counter = UndoableCounter(self._specials, self._table_bytes)
        return self._counter

    def _make_room(self, draft: _Draft) -> UndoableCounter:
        """Save the earlier splits as a part if there are any, and else what this one has so far."""
        if self._accepted:
            carried = self._close_before_mark()
            self._write_parts()
            counter = self._new_counter(draft.target)
            counter.tally.add(*carried)
            return counter
        draft.files.append(self._put(self._take_counter().counts(), draft.target))
        return self._new_counter(draft.target)

    def _close_before_mark(self) -> Counts:
        """Return the counts since the mark."""
        before, since = self._take_counter().divided_at_mark()
        self._enqueue(before)
        return since

    def _close_part(self) -> None:
        if self._counter:
            self._enqueue(self._take_counter().counts())

    def _take_counter(self) -> UndoableCounter:
        counter, self._counter = self._counter, None
        return counter or UndoableCounter(self._specials, self._table_bytes)

    def _enqueue(self, counts: Counts) -> None:
        if draft := self._accepted:
            self._unwritten.append((draft, _new_file(counts, draft.target)))
            self._accepted = None

    def _write_parts(self) -> None:
        while self._unwritten:
            draft, new = self._unwritten[0]
            target = draft.target
            files = (*draft.files, self.cache.put(new, target.folder))
            part = Part(tuple(draft.segments), draft.totals, target.on_invalid, files)
            if target.folder:
                part.write(target.folder)
            self._unreported.append(Saved(target.source, tuple(draft.splits), part))
            self._unwritten.popleft()

    def _put(self, counts: Counts, target: Target) -> CountFile:
        return self.cache.put(_new_file(counts, target), target.folder)

    def _report(self) -> list[Saved]:
        saved, self._unreported = self._unreported, []
        return saved


def _copy_if_small(pretokens: Strings) -> Strings | None:
    is_small = pretokens.total_bytes + pretokens.offsets.nbytes <= _MOST_COPIED_BYTES
    return pretokens.copy() if is_small else None


def added_spellings(pretokenizer: Pretokenizer) -> list[bytes]:
    """Return the rows that are left out of a user's table: the special and added tokens."""
    return [token.content.encode() for token in pretokenizer.separator.tokens]


def _new_file(counts: Counts, target: Target) -> NewFile:
    heartbeat.beat(parts=1, rows_made=counts.strings.size)
    return NewFile(into_buckets(counts, bucket_count(counts.strings.size, target.readers)))


def _rows_of(old: StoredFile) -> Iterable[Counts]:
    if old.table is None:
        return read_counts(old.folder, old.file)
    from ray_bpe.counts.tables import read_table

    return read_table(old.folder / old.file.name, *old.table)
