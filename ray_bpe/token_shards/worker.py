"""Making the shards of one split, unless they are stored and intact."""

import contextlib
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

from ray_bpe.corpus.splits import SplitTask
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import RayBpeError, StorageError
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.lease import Leased
from ray_bpe.token_shards.documents import DocumentEncoder, Rules
from ray_bpe.token_shards.folder import Receipt, read_receipt, write_receipt
from ray_bpe.token_shards.writer import Packing, ShardWriter, is_stored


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
        self._packing, self._folder, self._scratch = packing, folder, allowance.scratch
        self._encoder = DocumentEncoder(rules, allowance.cache_bytes(), allowance.record_limit)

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
            where = root if root.is_local else self._scratch or tempfile.gettempdir()
            raise StorageError(
                f"cannot write a shard in {where} ({error.strerror or error}): make room there, "
                "and run again to resume"
            ) from None
        write_receipt(root, task.name, outcome.receipt)
        return outcome

    def _write(self, task: Task) -> Outcome:
        writer = ShardWriter(self._folder, self._packing, task.name, task.source, self._scratch)
        totals = Totals()
        with contextlib.closing(writer):
            for segment in task.split.segments:
                for run in self._encoder.runs(segment, task.split.reading, totals):
                    writer.add(run)
            writer.store_shard()
        return Outcome(Receipt(task.fingerprint, writer.shards, totals), writer.stored_files)
