"""Packing a split's documents into shards, in order, unless those are stored and intact.

A shard takes documents for as long as they fit. One that fits no shard has a shard to itself. Files
are drafted on a local disk, so that memory need not hold them.
"""

import contextlib
import hashlib
import io
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ray_bpe.corpus.splits import SplitTask
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import RayBpeError, StorageError
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.specs import LayoutName
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.storage.streams import Stream
from ray_bpe.token_shards.documents import DocumentEncoder, Rules, Run
from ray_bpe.token_shards.folder import Checksum, Receipt, TokenShard, read_receipt, write_receipt
from ray_bpe.token_shards.layouts import LAYOUTS, Content, Index, check_length

_READ_BYTES = 1 << 20
_INDEX_FRACTION = 1 / 8  # of the worker's memory


class Draft:
    """A draft for a local folder lies in it, to be renamed. Any other is a nameless file."""

    def __init__(self, folder: Leased, scratch: str | None) -> None:
        self._path: Path | None = None
        self.file: IO[bytes]
        if folder.is_local:
            self._path = Path(folder.aside())
            self.file = self._path.open("w+b")
        else:
            if scratch:
                Path(scratch).mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=scratch, prefix="ray_bpe-")  # noqa: SIM115

    def checksum(self) -> Checksum:
        self.file.seek(0)
        return _checksum(self.file)

    def store(self, location: Leased) -> None:
        self.file.flush()
        location.replace_with(str(self._path)) if self._path else location.upload(self.file)

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self.file.close()


def is_stored(location: Location, checksum: Checksum) -> bool:
    """Say whether a file has this content. It is read whole, unless its size differs."""
    if (location.info() or {}).get("size") != checksum.bytes:
        return False
    with Stream(location, checksum.bytes) as stream:
        stream.expect([range(checksum.bytes)])
        return _checksum(stream) == checksum


def _checksum(file: IO[bytes] | io.BufferedReader) -> Checksum:
    digest, size = hashlib.sha256(), 0
    while data := file.read(_READ_BYTES):
        stop_if_cancelled()
        digest.update(data)
        size += len(data)
    return Checksum(size, digest.hexdigest())


class Packing(NamedTuple):
    """What makes the files of some ids."""

    layout: LayoutName
    id_type: str
    most_tokens: int  # in a shard
    tokenizer: str  # its name, if the layout stores that


class ShardWriter:
    """It stores each shard as soon as that is full. Close it, whatever happens."""

    def __init__(
        self, folder: Leased, packing: Packing, split: str, source: str, allowance: Allowance
    ) -> None:
        self.shards: list[TokenShard] = []
        self.stored_files = 0  # those that were not there already
        self._folder, self._packing, self._scratch = folder, packing, allowance.scratch
        self._allowance = allowance
        self._split, self._source = split, source
        self._id_type = np.dtype(packing.id_type)
        self._ids = Draft(folder, self._scratch)
        self._tokens = 0  # in `_ids`, with those of a document that is still open
        self._spill_store = SpillStore(int(allowance.bytes_here() * _INDEX_FRACTION), self._scratch)
        self._index = Index(self._spill_store)  # of the documents that have ended

    def add(self, run: Run, origin: Location) -> None:
        begun = self._tokens - self._index.tokens
        longest = np.diff(run.ends, prepend=-begun, append=len(run.ids)).max()
        check_length(longest, self._packing.layout, self._allowance, origin)
        while True:
            room, is_empty = self._packing.most_tokens - self._tokens, not self._index.documents
            fitting = max(int(np.searchsorted(run.ends, room, "right")), int(is_empty))
            if fitting >= len(run.ends):
                self._append(run)
                return
            ids, ends, kept = run
            end = ends[fitting - 1] if fitting else 0
            self._append(Run(ids[:end], ends[:fitting], kept and kept[:fitting]))
            self.store_shard()
            run = Run(ids[end:], ends[fitting:] - end, kept and kept[fitting:])

    def store_shard(self) -> None:
        """Store the documents that have ended, if any. An open one moves on to the next shard."""
        if not (index := self._index).documents:
            return
        tokens, name = index.tokens, f"shard-{self._split}-{len(self.shards):05}"
        files = {}
        with contextlib.closing(self._ids) as ids:
            self._ids = Draft(self._folder, self._scratch)
            ids.file.seek(size := tokens * self._id_type.itemsize)
            shutil.copyfileobj(ids.file, self._ids.file)
            ids.file.truncate(size)
            content = Content(ids.file, index, self._id_type, self._packing.tokenizer)
            for suffix, write in LAYOUTS[self._packing.layout].files.items():
                if write is None:
                    files[name + suffix] = self._store(ids, name + suffix)
                    continue
                with contextlib.closing(Draft(self._folder, self._scratch)) as draft:
                    write(content, draft.file)
                    files[name + suffix] = self._store(draft, name + suffix)
        self.shards.append(TokenShard(name, self._source, index.documents, tokens, files))
        self._tokens, self._index = self._tokens - tokens, Index(self._spill_store)

    def close(self) -> None:
        self._ids.close()

    def _append(self, run: Run) -> None:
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


@dataclass(frozen=True, eq=False)
class Task(SplitTask):
    name: str  # the split's number, padded so that names sort
    source: str
    fingerprint: str  # of all that its shards depend on


class Outcome(NamedTuple):
    receipt: Receipt
    stored_files: int  # those that were missing or damaged


class TokenizingWorker:
    def __init__(
        self, rules: Rules, packing: Packing, folder: Leased, allowance: Allowance
    ) -> None:
        self._packing, self._folder, self._allowance = packing, folder, allowance
        self._encoder = DocumentEncoder(rules, allowance)

    def make(self, task: Task) -> Outcome:
        (root := self._folder).check()
        if receipt := read_receipt(root, task.name, task.fingerprint):
            files = (file for shard in receipt.shards for file in shard.files.items())
            if all(is_stored(root / name, checksum) for name, checksum in files):
                return Outcome(receipt, 0)
        try:
            outcome = self._write(task)
        except RayBpeError:
            raise
        except OSError as error:
            where = root if root.is_local else self._allowance.scratch or tempfile.gettempdir()
            raise StorageError(
                f"cannot write a shard in {where} ({error.strerror or error}): make room there, "
                "and run again to resume"
            ) from None
        write_receipt(root, task.name, outcome.receipt)
        return outcome

    def _write(self, task: Task) -> Outcome:
        writer = ShardWriter(self._folder, self._packing, task.name, task.source, self._allowance)
        totals = Totals()
        with contextlib.closing(writer):
            for segment in task.split.segments:
                for run in self._encoder.runs(segment, task.split.reading, totals):
                    writer.add(run, segment.file.location)
            writer.store_shard()
        return Outcome(Receipt(task.fingerprint, writer.shards, totals), writer.stored_files)
