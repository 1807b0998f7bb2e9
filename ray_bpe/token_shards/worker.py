"""The worker of `tokenize`. It makes a task's files, unless those are stored and intact."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ray_bpe.corpus.splits import SplitTask, joined, naming_the_file
from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import RayBpeError, StorageError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import HashRange
from ray_bpe.runtime.exchange import CellTask
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.lease import Leased
from ray_bpe.token_shards.cutting import Cut, Cutter
from ray_bpe.token_shards.documents import DocumentEncoder, Rules, Run
from ray_bpe.token_shards.drafts import is_stored
from ray_bpe.token_shards.folder import Part, Receipt, read_receipt, write_receipt
from ray_bpe.token_shards.layouts import Packing
from ray_bpe.token_shards.parts import Gathered, PartCache, PartRef, hashes_and_lengths, store_part
from ray_bpe.token_shards.scatter import Epochs, Order, scatter, whole_documents
from ray_bpe.token_shards.writer import ShardWriter


@dataclass(frozen=True, eq=False)
class Task(SplitTask):
    number: int
    name: str  # of its receipt. It is padded, so that names sort
    source: str
    fingerprint: str  # of all that its files depend on
    first_row: int = 0  # for provenance. Only its first segment can begin within a file
    epochs: Epochs | None = None  # see `scatter`


class Stored(NamedTuple):
    """A receipt whose files are to be checked."""

    name: str
    fingerprint: str
    stored_bytes: int = 0

    @property
    def description(self) -> str:
        return f"the receipt {self.name}"


@dataclass(frozen=True, eq=False)
class Measure:
    """The task of counting the tokens in each of some equal ranges of hashes."""

    key: int  # of the total that it belongs to
    parts: Sequence[Part]
    hashes: HashRange
    buckets: int
    stored_bytes: int = 0

    @property
    def description(self) -> str:
        return f"the lengths in {self.parts[0].name} and others"


class Outcome(NamedTuple):
    receipt: Receipt
    stored_files: int  # of shards: those that were missing or damaged


class TokenizingWorker:
    def __init__(
        self,
        rules: Rules,
        packing: Packing,
        order: Order,
        folder: Leased,
        name_ending: str,
        allowance: Allowance,
    ) -> None:
        self.cache = PartCache(folder, allowance)
        self._packing, self._order, self._name_ending = packing, order, name_ending
        self._folder, self._allowance = folder, allowance
        self._encoder = DocumentEncoder(rules, allowance)

    def count_rows(self, task: SplitTask) -> int:
        return self._encoder.count_rows(task.split.segments[0], task.split.reading)

    def find_intact(self, task: Stored | Task) -> Receipt | None:
        (root := self._folder).check()
        receipt = read_receipt(root, task.name, task.fingerprint)
        files = receipt.files().items() if receipt else ()
        return receipt if all(is_stored(root / name, file) for name, file in files) else None

    def make(self, task: Task) -> Outcome:
        """Make the shards of a split."""
        receipt = self.find_intact(task)
        return Outcome(receipt, 0) if receipt else self._made(task.name, partial(self._write, task))

    def make_parts(self, task: Task) -> Receipt:
        return self.find_intact(task) or self._made(task.name, partial(self._scatter, task)).receipt

    def measure(self, task: Measure) -> Int64s:
        tokens, (first, end) = np.zeros(task.buckets, np.int64), task.hashes
        for part in task.parts:
            stop_if_cancelled()
            hashes, lengths = hashes_and_lengths(self._folder, part)
            own = slice(*hashes.searchsorted([first, end]))
            np.add.at(tokens, (hashes[own] - first) * task.buckets // (end - first), lengths[own])
        return tokens

    def hold_cell(self, task: CellTask) -> PartRef:
        return self.cache.hold(task.exchange.get().reads(task.cell.hashes, task.cell))

    def make_even(self, cut: Cut) -> Outcome:
        return self._made(cut.name, partial(self._cut, cut))

    def _made(self, name: str, write: Callable[[], Outcome]) -> Outcome:
        root = self._folder
        try:
            outcome = write()
        except RayBpeError:
            raise
        except OSError as error:
            where = root if root.is_local else self._allowance.scratch or tempfile.gettempdir()
            raise StorageError(
                f"cannot write a shard in {where} ({error.strerror or error}): make room there, "
                "and run again to resume"
            ) from None
        write_receipt(root, name, outcome.receipt)
        return outcome

    def _runs(self, task: Task, totals: Totals) -> Iterator[tuple[str, Iterator[Run]]]:
        """Yield the runs of each segment, after its name."""
        for segment in joined(task.split.segments):
            row = task.first_row if segment.start else 0
            runs = partial(self._encoder.runs, reading=task.split.reading, totals=totals)
            yield segment.name, naming_the_file(partial(runs, first_row=row), segment)

    def _write(self, task: Task) -> Outcome:
        name, totals = f"shard-{task.name}-{{:05}}{self._name_ending}".format, Totals()
        writer = ShardWriter(self._folder, self._packing, name, task.source, self._allowance)
        with contextlib.closing(writer):
            for origin, runs in self._runs(task, totals):
                for run in runs:
                    writer.add(run, origin)
            writer.finish()
        return Outcome(Receipt(task.fingerprint, writer.shards, totals), writer.stored_files)

    def _scatter(self, task: Task) -> Outcome:
        receipt, allowance = Receipt(task.fingerprint), self._allowance

        def runs() -> Iterator[Run]:
            check = partial(self._packing.check_length, allowance=allowance, is_held=True)
            for origin, some in self._runs(task, receipt.totals):
                yield from whole_documents(some, partial(check, origin=origin))

        def gather(is_held_out: bool) -> Gathered:
            def store(table: Any) -> None:
                part = store_part(table, self._folder, task.name, is_held_out, allowance.scratch)
                receipt.parts.append(part)

            return Gathered(self.cache.part_bytes, store, self._order.is_shuffled)

        scatter(runs(), self._order, task.number, task.epochs, gather)
        return Outcome(receipt, 0)

    def _cut(self, cut: Cut) -> Outcome:
        folder, packing = self._folder, self._packing._replace(most_tokens=1 << 62)
        cutter = Cutter(cut, packing, self._order.id_type, self.cache, folder)
        writer = ShardWriter(folder, packing, lambda _: cut.shard, cut.source, self._allowance)
        with contextlib.closing(writer):
            for run in cutter:
                stop_if_cancelled()
                writer.add(run, "the corpus")
            writer.finish()
        known = {"documents": cutter.documents, "padding": cutter.padding, "split": cut.split}
        shards = [
            msgspec.structs.replace(shard, tokens=shard.tokens - cutter.padding, **known)
            for shard in writer.shards
        ]
        return Outcome(Receipt(cut.fingerprint, shards), writer.stored_files)
