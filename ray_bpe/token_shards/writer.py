"""Packing documents into shards, in order.

A shard takes documents for as long as they fit. One that fits no shard has a shard to itself.
"""

import contextlib
import shutil
from collections.abc import Callable

import numpy as np

from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.token_shards.content import Content, Index
from ray_bpe.token_shards.documents import Run
from ray_bpe.token_shards.drafts import Draft, is_stored
from ray_bpe.token_shards.encoding import ASSISTANT_BIT
from ray_bpe.token_shards.folder import Checksum, TokenShard
from ray_bpe.token_shards.layouts import Packing

_INDEX_FRACTION = 1 / 8  # of the worker's memory


class ShardWriter:
    """It stores each shard as soon as that is full. Close it, whatever happens."""

    def __init__(
        self,
        folder: Leased,
        packing: Packing,
        name: Callable[[int], str],
        source: str | None,
        allowance: Allowance,
    ) -> None:
        """`name` names each shard by its number."""
        self.shards: list[TokenShard] = []
        self.stored_files = 0  # those that were not there already
        self._folder, self._packing, self._scratch = folder, packing, allowance.scratch
        self._allowance = allowance
        self._name, self._source = name, source
        self._id_type = np.dtype(packing.id_type)
        self._ids = Draft(folder, self._scratch)
        self._masks = Draft(folder, self._scratch) if packing.has_masks else None
        self._tokens = 0  # in `_ids`, with those of a document that is still open
        self._assistant_tokens = 0
        self._spill_store = SpillStore(int(allowance.bytes_here() * _INDEX_FRACTION), self._scratch)
        self._index = Index(self._spill_store)  # of the documents that have ended

    def add(self, run: Run, origin: object) -> None:
        begun = self._tokens - self._index.tokens
        longest = np.diff(run.ends, prepend=-begun, append=len(run.ids)).max()
        self._packing.check_length(longest, self._allowance, origin)
        while True:
            room, is_empty = self._packing.most_tokens - self._tokens, not self._index.documents
            fitting = max(int(np.searchsorted(run.ends, room, "right")), int(is_empty))
            if fitting >= len(run.ends):
                self._append(run)
                return
            ids, ends, kept, _ = run
            end = ends[fitting - 1] if fitting else 0
            self._append(Run(ids[:end], ends[:fitting], kept and kept[:fitting]))
            self.store_shard()
            run = Run(ids[end:], ends[fitting:] - end, kept and kept[fitting:])

    def store_shard(self) -> None:
        """Store the documents that have ended, if any. An open one moves on to the next shard."""
        if not (index := self._index).documents:
            return
        tokens, name = index.tokens, self._name(len(self.shards))
        files, packing, masks = {}, self._packing, self._masks.file if self._masks else None
        with contextlib.closing(self._ids) as ids:
            self._ids = Draft(self._folder, self._scratch)
            ids.file.seek(size := tokens * self._id_type.itemsize)
            shutil.copyfileobj(ids.file, self._ids.file)
            ids.file.truncate(size)
            content = Content(
                ids.file, index, self._id_type, packing.tokenizer, masks, packing.row_tokens
            )
            for suffix, write in packing.files().items():
                if write is None:
                    files[name + suffix] = self._store(ids, name + suffix)
                    continue
                with contextlib.closing(Draft(self._folder, self._scratch)) as draft:
                    write(content, draft.file)
                    files[name + suffix] = self._store(draft, name + suffix)
        counts = index.documents, tokens, files, self._assistant_tokens
        self.shards.append(TokenShard(name, self._source, *counts))
        self._assistant_tokens = 0
        if masks:  # no chat is ever open
            masks.truncate(masks.seek(0))
        self._tokens, self._index = self._tokens - tokens, Index(self._spill_store)

    def close(self) -> None:
        for draft in filter(None, (self._ids, self._masks)):
            draft.close()

    def _append(self, run: Run) -> None:
        if self._masks:
            self._masks.file.write((masks := run.ids < 0).data)
            self._assistant_tokens += int(np.count_nonzero(masks))
            run = run._replace(ids=run.ids & ~ASSISTANT_BIT)
        self._ids.file.write(run.ids.astype(self._id_type.newbyteorder("<"), copy=False).data)
        if len(run.ends):
            self._index.add(self._tokens + run.ends, run.kept)
        self._tokens += len(run.ids)

    def _store(self, draft: Draft, name: str) -> Checksum:
        checksum, location = draft.checksum(), self._folder / name
        if not is_stored(location, checksum):
            draft.store(location)
            self.stored_files += 1
        return checksum
