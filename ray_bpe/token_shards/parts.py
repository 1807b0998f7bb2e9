"""Parts: documents in order of a key, so that a range of them can be read alone.

In memory they are a pyarrow table. The key's leading bits are the hash for the exchange.
A part is cut into blocks, each an Arrow record batch. Its file has, end to end:

    the blocks | the hash and the length of each document | the directory of the blocks
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe import heartbeat
from ray_bpe.errors import StorageError
from ray_bpe.jit import Bytes, Int64s
from ray_bpe.kernels.arrow import int64s_of, number_array, strings_of
from ray_bpe.kernels.hash_range import HASH_BITS, HashRange
from ray_bpe.kernels.strings import offsets_of
from ray_bpe.runtime.base import Peer, PeerLostError
from ray_bpe.runtime.exchange import Read, fetch
from ray_bpe.runtime.host import Call, stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import side_by_side
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.token_shards.content import joined_tables
from ray_bpe.token_shards.drafts import Draft
from ray_bpe.token_shards.folder import Part

VERSION = 1
KEY_BITS = 63
# A table's first columns. The origin settles a tie of keys. A kept field follows as ".NAME".
KEY, ORIGIN, LENGTH, IDS = OWN_COLUMNS = ("key", "origin", "length", "ids")
_BLOCK_BYTES, _LARGEST_READ_BYTES = 64 << 10, 8 << 20
_LARGEST_PART_BYTES, _SMALLEST_PART_BYTES = 128 << 20, 1 << 16
_COPIES_IN_MEMORY = 12  # sorting takes three, and the encoder's cache has half of the memory
_READS_AT_ONCE = 8
_ENTRY = np.dtype([("hash", "<i8"), ("byte", "<i8"), ("token", "<i8")])  # where a block starts


def part_bytes(allowance: Allowance) -> int:
    """The most that is sorted at once."""
    fitting = allowance.bytes_here() // _COPIES_IN_MEMORY
    return min(max(fitting, _SMALLEST_PART_BYTES), _LARGEST_PART_BYTES)


def table_of(keys: Int64s, origins: Int64s, lengths: Int64s, ids: Any, kept: Any) -> Any:
    """`ids` is the documents' NumPy array, and may be empty if only their lengths matter."""
    offsets = offsets_of(lengths * (ids.itemsize if len(ids) else 0))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(ids)]
    own = [*map(number_array, (keys, origins, lengths))]
    own.append(pa.Array.from_buffers(pa.large_binary(), len(keys), buffers))
    names = [*OWN_COLUMNS, *(f".{name}" for name in (kept.schema.names if kept else ()))]
    return pa.Table.from_arrays([*own, *(kept.columns if kept else ())], names)


def numbers(table: Any, column: str) -> Int64s:
    return np.concatenate([np.empty(0, np.int64), *map(int64s_of, table[column].chunks)])


def ids_and_kept(table: Any, id_type: str) -> tuple[Any, Any]:
    (batch,), own = table.combine_chunks().to_batches(), len(OWN_COLUMNS)
    names = [name.removeprefix(".") for name in batch.schema.names[own:]]
    kept = pa.record_batch(batch.columns[own:], names) if names else None
    return strings_of(batch[IDS]).joined().view(id_type), kept


def sorted_table(tables: Iterable[Any]) -> Any:
    table = joined_tables(tables).combine_chunks()
    keys = numbers(table, KEY)
    order = np.argsort(keys)
    if not np.diff(keys[order]).all():
        order = np.lexsort((numbers(table, ORIGIN), keys))
    return table.take(number_array(order))


@functools.lru_cache(64)
def schema_of(serialized: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(serialized))


class Gathered:
    """Tables that wait until they are enough for a part."""

    def __init__(self, size: int, emit: Callable[[Any], object], is_sorted: bool = True) -> None:
        self._size, self._emit, self._is_sorted = size, emit, is_sorted
        self._tables, self._held = list[Any](), 0

    def add(self, table: Any) -> None:
        stop_if_cancelled()
        if len(table):
            self._tables.append(table)
            self._held += table.get_total_buffer_size()
        if self._held >= self._size:
            self.flush()

    def flush(self) -> None:
        if self._tables:
            join = sorted_table if self._is_sorted else joined_tables
            table, self._held = join(self._taken()), 0
            self._emit(table.combine_chunks())

    def _taken(self) -> Iterator[Any]:
        tables, self._tables = self._tables, []
        yield from tables  # so that they are freed once they are joined


class Blocks(NamedTuple):
    """A part, wherever its bytes are."""

    directory: Any  # an `_ENTRY` for each block, and one for their end
    schema: bytes
    read: Callable[[int, int], bytes | Bytes]

    def within(self, hashes: HashRange) -> Iterator[Any]:
        starts = self.directory["hash"][:-1].searchsorted(hashes)
        for table in self._tables(max(starts[0] - 1, 0), starts[1]):
            first, end = _hashes(table).searchsorted(hashes)
            yield table.slice(first, end - first)

    def around(self, start: int, end: int) -> tuple[int, Iterator[Any]]:
        """Return the blocks that hold some tokens, after the token at which they begin."""
        tokens = self.directory["token"][:-1]
        first = max(int(tokens.searchsorted(start, "right")) - 1, 0)
        return int(tokens[first]), self._tables(first, int(tokens.searchsorted(end)))

    def _tables(self, first: int, end: int) -> Iterator[Any]:
        places, schema = self.directory["byte"], schema_of(self.schema)
        while first < end:
            last = int(places.searchsorted(places[first] + _LARGEST_READ_BYTES))
            own = places[first : min(last, end) + 1]
            data = pa.py_buffer(self.read(int(own[0]), int(own[-1])))
            bounds = pairwise((own - own[0]).tolist())
            batches = [pa.ipc.read_record_batch(data[a:b], schema) for a, b in bounds]
            yield pa.Table.from_batches(batches, schema)
            first += len(batches)


def _hashes(table: Any) -> Int64s:
    return numbers(table, KEY) >> KEY_BITS - HASH_BITS


def _write_blocks(table: Any, write: Callable[[Any], int]) -> Any:
    """Return their directory."""
    (batch,), tokens = table.to_batches(), offsets_of(numbers(table, LENGTH))
    ids = strings_of(batch[IDS]).offsets[:-1]
    sizes = ids + np.arange(len(batch)) * ((batch.nbytes - batch[IDS].nbytes) // len(batch))
    rows = np.append(np.flatnonzero(np.diff(sizes // _BLOCK_BYTES, prepend=-1)), len(batch))
    written = [write(batch.slice(a, b - a).serialize()) for a, b in pairwise(rows.tolist())]
    directory = np.zeros(len(rows), _ENTRY)
    directory["hash"][:-1], directory["token"] = _hashes(table)[rows[:-1]], tokens[rows]
    directory["byte"] = offsets_of(np.array(written))
    return directory


def store_part(table: Any, folder: Leased, task: str, is_held_out: bool, scratch: Any) -> Part:
    lengths = numbers(table, LENGTH)
    with contextlib.closing(Draft(folder, scratch)) as draft:
        directory = _write_blocks(table, draft.file.write)
        draft.file.write(np.stack([_hashes(table), lengths]).astype("<i8").data)
        draft.file.write(directory.tobytes())
        checksum = draft.checksum()
        draft.store(folder / (name := f"_receipts/{task}_{checksum.sha256[:16]}.part"))
    totals = len(table), int(lengths.sum()), int(lengths.max()), len(directory) - 1
    return Part(name, checksum, is_held_out, *totals, table.schema.serialize().to_pybytes())


def stored_blocks(folder: Location, part: Part) -> Blocks:
    read = functools.partial(_read, folder / part.name)
    directory = np.frombuffer(read(_directory_start(part), part.checksum.bytes), _ENTRY)
    return Blocks(directory, part.schema, read)


def hashes_and_lengths(folder: Location, part: Part) -> Any:
    end = _directory_start(part)
    data = _read(folder / part.name, end - 16 * part.documents, end)
    return np.frombuffer(data, "<i8").reshape(2, -1)


def _directory_start(part: Part) -> int:
    return part.checksum.bytes - (part.blocks + 1) * _ENTRY.itemsize


def _read(file: Location, start: int, end: int) -> bytes:
    data: bytes = file.retrying("read", lambda: file.fs.cat_file(file.path, start=start, end=end))
    if len(data) != end - start:
        raise StorageError(f"{file} was cut short meanwhile: run again")
    heartbeat.beat(read_bytes=len(data))
    return data


class PartRef(NamedTuple):
    """A stored part, or a cell's result that a worker holds."""

    name: str
    size: int
    stored: Part | None = None
    holder: Peer | None = None

    def held_by(self, holder: Peer) -> "PartRef":
        return self._replace(holder=holder)


class PartCache:
    """The cells that a worker holds, and reading documents from wherever they are."""

    def __init__(self, folder: Location, allowance: Allowance) -> None:
        self._folder, self.part_bytes = folder, part_bytes(allowance)
        self._spill_store = SpillStore(allowance.bytes_here() // 8, allowance.scratch)
        self._held: dict[str, list[Blocks]] = {}

    def hold(self, reads: Sequence[Read[PartRef]]) -> PartRef:
        held = list[Blocks]()

        def keep(table: Any) -> None:
            directory = _write_blocks(table, (sink := pa.BufferOutputStream()).write)
            kept = self._spill_store.keep([np.frombuffer(sink.getvalue(), np.uint8)])
            schema = table.schema.serialize().to_pybytes()
            held.append(Blocks(directory, schema, functools.partial(kept.slice, 0)))

        gathered = Gathered(self.part_bytes, keep)
        for table in self.read(reads):
            gathered.add(table)
        gathered.flush()
        self._held[name := os.urandom(8).hex()] = held
        return PartRef(name, sum(int(blocks.directory["byte"][-1]) for blocks in held))

    def read(self, reads: Sequence[Read[PartRef]]) -> Iterator[Any]:
        def tables(read: Read[PartRef]) -> Iterator[Any]:
            return fetch(read, self._from_holder, self._from_storage)

        largest = max((read.source.size * read.fraction for read in reads), default=0)
        at_once = int(min(_READS_AT_ONCE, self.part_bytes / (largest or 1)))
        if at_once <= 1 or all(map(self._is_near, reads)):
            found: Iterable[Iterable[Any]] = map(tables, reads)
        else:  # the round trips must overlap
            found = side_by_side(lambda read: list(tables(read)), reads, at_once)
        for some in found:
            stop_if_cancelled()
            yield from some

    def held_tables(self, name: str, hashes: HashRange) -> list[Any] | None:
        if (held := self._held.get(name)) is None:
            return None
        return [table for blocks in held for table in blocks.within(hashes)]

    def _is_near(self, read: Read[PartRef]) -> bool:
        return read.source.holder.is_near if read.source.holder else self._folder.is_local

    def _from_holder(self, read: Read[PartRef], hashes: HashRange) -> list[Any] | None:
        name, _, _, holder = read.source
        tables = self.held_tables(name, hashes)
        if tables is None and holder:
            with contextlib.suppress(PeerLostError):
                tables = holder.peek(Call(_held_tables, (name, hashes), {}))
        return tables

    def _from_storage(self, ref: PartRef, hashes: HashRange) -> Iterator[Any]:
        assert ref.stored
        return stored_blocks(self._folder, ref.stored).within(hashes)


def _held_tables(worker: Any, name: str, hashes: HashRange) -> list[Any] | None:
    """A pickled slice would carry all of the block that it lies in, once for each column."""
    cache: PartCache = worker.cache
    tables = cache.held_tables(name, hashes)
    return tables and [joined_tables(tables).combine_chunks()]
