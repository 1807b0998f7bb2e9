"""Counting texts that no file holds into count files, in bounded memory.

Such texts have no name or stamp, so their counts are known by a digest. It is a sum over all
pretokens, which makes it the same however the texts were divided among threads, tasks and files.
"""

import contextlib
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.corpus.context import ReadContext
from ray_bpe.corpus.objects import Objects
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.totals import Batch, Totals
from ray_bpe.counts.files import CountFile, NewFile
from ray_bpe.counts.store import SOURCE_FILE
from ray_bpe.counts.worker import added_spellings
from ray_bpe.errors import ClusterError, ConfigError, PassingStorageError, RayBpeError, StorageError
from ray_bpe.kernels.buckets import bucket_count, hashes_of, into_buckets
from ray_bpe.kernels.strings import Counts
from ray_bpe.kernels.tally import Tally
from ray_bpe.logs import log, size_text
from ray_bpe.pretokenize.counter import PretokenCounter
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.base import Actor, R
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.pool import Demand, Pool
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.runtime.threads import ThreadEngine
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import waiting_out_outages

NAME = "texts"  # of the argument, and of the source
_TABLES_IN_MEMORY = 4  # a full table is copied thrice on its way out
_REPORT_SECONDS = 5.0


def is_ray_dataset(value: object) -> bool:
    """A program that has one has imported Ray Data, so this need not."""
    return "ray.data" in sys.modules and isinstance(value, sys.modules["ray.data"].Dataset)


def map_blocks(dataset: Any, function: Callable[[Any], R]) -> Iterator[R]:
    """Yield the result for each block's Arrow table, in any order. No block reaches the driver.

    Ray Data runs a lost task again, and passes on the result of only one try.
    """
    reply_to = partial(_reply, function)
    replies = dataset.map_batches(reply_to, batch_size=None, batch_format="pyarrow")
    for row in replies.iter_rows():
        if isinstance(reply := pickle.loads(row["reply"]), RayBpeError):
            raise reply
        yield reply


def _reply(function: Callable[[Any], Any], block: Any) -> Any:
    """Our own errors travel as results, since Ray Data would print them with a traceback."""
    try:
        replies = [function(block)] if len(block) else []
    except RayBpeError as error:
        replies = [error]
    return pa.table({"reply": pa.array(map(pickle.dumps, replies), pa.large_binary())})


@dataclass
class Counted:
    files: list[CountFile] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    digest: int = 0

    def __add__(self, other: "Counted") -> "Counted":
        digest = (self.digest + other.digest) % 2**64
        return Counted(self.files + other.files, self.totals + other.totals, digest)


class _Texts(NamedTuple):
    batch: Batch
    description: str = NAME
    stored_bytes: int = 0  # since the table that a batch is added to cannot take it back


class TextCounting(NamedTuple):
    """It says how to count, and where the files go. It can be sent to a task."""

    pretokenizer: Pretokenizer
    reading: ReadOptions
    allowance: Allowance
    folder: Location
    readers: int  # about how many workers will load the files

    def count_block(self, table: Any) -> Counted:
        """Count one block of a Ray Dataset, on the node that holds it."""
        if self.folder.is_local and not (self.folder / SOURCE_FILE).exists():
            raise ConfigError(
                f"{self.folder} is only on the driver's disk, and Ray's tasks must write there: "
                "set checkpoint to a folder in object storage or on a shared disk"
            )
        counter = _Counter(self)
        for batch in self._batches(table, counter.counted.totals):
            counter.add(_Texts(batch))
        return counter.finish()

    def count_here(self, texts: Any, threads: int) -> Counted:
        """The caller's own thread iterates, since an iterable may be tied to it. Others count."""
        read = Counted()
        with contextlib.closing(ThreadEngine()) as engine:
            pool = Pool(
                engine, lambda: _Counter(self), RunOptions(workers=threads), Demand(threads)
            )
            pool.on_loss.append(_give_up)
            tasks = map(_Texts, _reported(self._batches(texts, read.totals)))
            deque(run_tasks(pool, _Counter.add, tasks), maxlen=0)
            return engine.group(pool.ready).reduce(lambda each: sum(each, read), _Counter.finish)

    def _batches(self, texts: Any, totals: Totals) -> Iterable[Batch]:
        return Objects(ReadContext(NAME, self.reading, totals, None, ())).batches(texts)


class _Counter:
    """It fills one table after another, and writes each as a count file."""

    def __init__(self, counting: TextCounting) -> None:
        self.counted = Counted()
        self._counting, self._reader = counting, Reader(counting.pretokenizer)
        self._table_bytes = counting.allowance.bytes_here() // _TABLES_IN_MEMORY
        self._counter = self._new_counter()

    def add(self, texts: _Texts) -> None:
        for pretokens in self._reader.pretokens_of([texts.batch], self.counted.totals, NAME):
            self._counter.add(pretokens)
            if self._counter.tally.is_full:
                self._write()

    def finish(self) -> Counted:
        self._write()
        return self.counted

    def _new_counter(self) -> PretokenCounter:
        counter = PretokenCounter()
        counter.tally = Tally(added_spellings(self._counting.pretokenizer), self._table_bytes)
        return counter

    def _write(self) -> None:
        counts, self._counter = self._counter.counts(), self._new_counter()
        if rows := counts.strings.size:
            new = NewFile(into_buckets(counts, bucket_count(rows, self._counting.readers)))
            try:
                with waiting_out_outages():
                    new.write(self._counting.folder)
            except PassingStorageError as error:  # another try would count half a batch twice
                raise StorageError(*error.args) from None
            self.counted.files.append(new.file)
            self.counted.digest += _digest(counts)


def _give_up(worker: Actor[_Counter]) -> None:
    raise ClusterError(
        f"a thread that counts the texts was lost ({worker.loss}), and they cannot be read twice: "
        "set worker_memory, and run again"
    )


def _digest(counts: Counts) -> int:
    """Cubing spreads a hash over 64 bits, so that two changes hardly ever cancel."""
    keys = (hashes_of(counts.strings) | counts.strings.lengths() << 32).astype(np.uint64)
    return int(((2 * keys + 1) ** 3 * counts.counts.astype(np.uint64)).sum())


def _reported(batches: Iterable[Batch]) -> Iterable[Batch]:
    done, reported = 0, time.monotonic()
    for batch in batches:
        yield batch
        done += batch.documents.total_bytes
        if time.monotonic() - reported >= _REPORT_SECONDS:
            log.info("Counting: %s of texts so far.", size_text(done))
            reported = time.monotonic()
