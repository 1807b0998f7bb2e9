"""Packing documents into shards, in order.

A shard takes documents for as long as they fit. One that fits no shard has a shard to itself.
Where the last shard would be too small for the layout, the last two share their tokens.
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
        self._spill_store = SpillStore(int(allowance.bytes_here() * _INDEX_FRACTION), self._scratch)
        self._index = Index(self._spill_store)  # of the documents that have ended

    def add(self, run: Run, origin: object) -> None:
        begun = self._tokens - self._index.tokens
        longest = np.diff(run.ends, prepend=-begun, append=len(run.ids)).max()
        self._packing.check_length(longest, self._allowance, origin)
        self._append(run)
        most = self._packing.most_tokens
        while self._index.tokens > most + self._packing.least_fraction * most:
            self._store_shard(most)

    def finish(self) -> None:
        while self._index.documents:
            tokens = self._index.tokens
            self._store_shard(tokens if tokens <= self._packing.most_tokens else tokens // 2)

    def _store_shard(self, most_tokens: int) -> None:
        """Store the first documents. The others move on to the next shard, with any open one."""
        index, self._index = self._index.divided(most_tokens)
        tokens, name, packing = index.tokens, self._name(len(self.shards)), self._packing
        self._tokens -= tokens
        with contextlib.ExitStack() as drafts:
            ids, masks = drafts.enter_context(contextlib.closing(self._ids)), None
            self._ids = self._rest_of(ids, tokens * self._id_type.itemsize)
            if self._masks:
                masks = drafts.enter_context(contextlib.closing(self._masks)).file
                self._masks = self._rest_of(self._masks, tokens)
            about = self._id_type, packing.tokenizer, masks, packing.row_tokens
            content, files = Content(ids.file, index, *about), {}
            for suffix, write in packing.files().items():
                if write is None:
                    files[name + suffix] = self._store(ids, name + suffix)
                    continue
                with contextlib.closing(Draft(self._folder, self._scratch)) as draft:
                    write(content, draft.file)
                    files[name + suffix] = self._store(draft, name + suffix)
            counts = index.documents, tokens, files, content.assistant_tokens()
        self.shards.append(TokenShard(name, self._source, *counts))

    def _rest_of(self, draft: Draft, size: int) -> Draft:
        """Move all but its first bytes to a new draft."""
        rest = Draft(self._folder, self._scratch)
        draft.file.seek(size)
        shutil.copyfileobj(draft.file, rest.file)
        draft.file.truncate(size)
        return rest

    def close(self) -> None:
        for draft in filter(None, (self._ids, self._masks)):
            draft.close()

    def _append(self, run: Run) -> None:
        if self._masks:
            self._masks.file.write((run.ids < 0).data)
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
