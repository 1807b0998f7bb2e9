"""What a shard holds, before it has the files of a layout."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.errors import InputError
from ray_bpe.jit import Int64s
from ray_bpe.storage.spill_store import InMemory, OnDisk, SpillStore


class Documents(NamedTuple):
    """Some that follow each other in a shard."""

    offsets: Int64s  # where each starts, in tokens, and their end
    kept: Any  # a pyarrow record batch with a row for each, or None

    def between(self, first: int, end: int) -> "Documents":
        return Documents(self.offsets[first : end + 1], self.kept and self.kept[first:end])


class Index:
    """All that a shard holds beside its ids. A spill store has it, since it can outweigh them."""

    def __init__(self, store: SpillStore) -> None:
        self.documents = self.tokens = 0
        self.schemas: list[Any] = []  # of the kept fields, each once
        self._store, self._stored = store, list[InMemory | OnDisk]()

    def add(self, ends: Int64s, kept: Any) -> None:
        arrays: list[Any] = [np.append(self.tokens, ends)]
        if kept:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), kept.schema) as writer:
                writer.write_batch(kept)
            arrays.append(np.frombuffer(sink.getvalue(), np.uint8))
            if kept.schema not in self.schemas:
                self.schemas.append(kept.schema)
        self._stored.append(self._store.keep(arrays))
        self.documents, self.tokens = self.documents + len(ends), int(ends[-1])

    def divided(self, most_tokens: int) -> tuple["Index", "Index"]:
        """The first has the documents that fit, and at least one."""
        first, rest = Index(self._store), Index(self._store)
        if self.tokens <= most_tokens:
            return self, rest
        for offsets, kept in self:
            ends = offsets[1:]
            count = max(int(ends.searchsorted(most_tokens, "right")), int(not first.documents))
            if count:
                first.add(ends[:count], kept and kept[:count])
            if count < len(ends):
                rest.add(ends[count:] - first.tokens, kept and kept[count:])
        return first, rest

    def __iter__(self) -> Iterator[Documents]:
        for offsets, *kept in (stored.load() for stored in self._stored):
            batch = pa.ipc.open_stream(pa.py_buffer(kept[0])).read_next_batch() if kept else None
            yield Documents(offsets, batch)


class Content(NamedTuple):
    """The documents of one shard."""

    ids: IO[bytes]  # the file of their bare ids
    listed: Index
    id_type: np.dtype[Any]
    tokenizer: str  # its name
    masks: IO[bytes] | None  # for chats: a byte for each token, 1 if it is the assistant's
    row_tokens: int | None  # if rows are packed. Then no document runs over the end of one

    def assistant_tokens(self) -> int:
        if not self.masks:
            return 0
        self.masks.seek(0)
        chunks = iter(partial(self.masks.read, 1 << 20), b"")
        return sum(int(np.count_nonzero(np.frombuffer(chunk, np.uint8))) for chunk in chunks)


def joined_tables(tables: Iterable[Any]) -> Any:
    """A shard may span files, in which a field has a narrow type and a wide one, or only nulls."""
    try:
        listed = list(tables)
        return pa.concat_tables(listed, promote_options="permissive") if listed else None
    except pa.ArrowException as error:
        raise InputError(
            f"a kept field has two types in the files of one source ({error}): make each kind of "
            "file a source of its own, or do not keep the field"
        ) from None
