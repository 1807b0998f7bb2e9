"""The driver's side of the work: each split makes its own shards, or two passes make even ones.

    splits ─encode→ parts ─measure→ the tokens before each hash ─cut→ shards
                      └──────────────── the exchange ─────────────────┘

A *series* is the documents that are ordered together: those of one side, and of one source or all.
Its shards are equal ranges of its tokens. Those depend only on the documents' keys and lengths, and
not on how documents fell into parts, so any workers with any memory make the same shards.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.corpus.splits import Split, SplitTask
from ray_bpe.corpus.totals import Totals, check_totals
from ray_bpe.counts.mix import exact_shares
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.jit import Int64s
from ray_bpe.kernels.hash_range import ALL_HASHES, HashRange
from ray_bpe.kernels.strings import offsets_of
from ray_bpe.logs import log
from ray_bpe.runtime import exchange
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.progress import Progress
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.storage import versioned
from ray_bpe.token_shards.content import joined_tables
from ray_bpe.token_shards.cutting import Cut, Shuffled
from ray_bpe.token_shards.folder import (
    TRAIN,
    VALIDATION,
    Part,
    Receipt,
    ShardFolder,
    SourceTotals,
)
from ray_bpe.token_shards.parts import PartRef, schema_of
from ray_bpe.token_shards.plan import Plan
from ray_bpe.token_shards.scatter import Epochs
from ray_bpe.token_shards.series import Series, cuts_of
from ray_bpe.token_shards.worker import Measure, Outcome, Stored, Task, TokenizingWorker

_BUCKETS_FOR_SAMPLES = 1 << 16  # so that two steps reach a single hash


class Made(NamedTuple):
    outcomes: dict[str, Outcome]  # by the receipt's name, in the order of the shards
    sources: dict[str, SourceTotals]


class Passes:
    def __init__(
        self, plan: Plan, output: ShardFolder, pool: Pool[TokenizingWorker], progress: Progress
    ) -> None:
        self._plan, self._output, self._pool, self._progress = plan, output, pool, progress

    def run(self) -> Made:
        return self._even() if self._plan.is_even else self._by_split()

    def _by_split(self) -> Made:
        tasks = self._with_first_rows(self._plan.tasks)
        self._progress.begin("tokenizing", sum(task.stored_bytes for task in tasks))
        replies = run_tasks(self._pool, TokenizingWorker.make, tasks, self._progress)
        found = {reply.task.name: reply.result for reply in replies}
        receipts = [found[task.name].receipt for task in tasks]
        return Made({task.name: found[task.name] for task in tasks}, _totals(tasks, receipts))

    def _even(self) -> Made:
        made = self._intact_shards()
        return self._finished(made) or self._cut(made, *self._scattered())

    def _finished(self, made: dict[str, Outcome]) -> Made | None:
        """Return an earlier run's result, if all shards of its manifest are intact."""
        names = {s.name: name for name, (receipt, _) in made.items() for s in receipt.shards}
        for manifest in self._output.manifests():
            if all(shard.name in names for shard in manifest.shards):
                receipts = (names[shard.name] for shard in manifest.shards)
                return Made({name: made[name] for name in receipts}, manifest.sources)
        return None

    def _scattered(self) -> tuple[list[Series], dict[str, SourceTotals]]:
        spec = self._plan.spec
        tasks = [replace(task, epochs=Epochs()) for task in self._with_first_rows(self._plan.tasks)]
        if spec.total_tokens:
            tasks, sizes = self._with_epochs(tasks, spec.total_tokens)
        sources = _totals(tasks, receipts := self._parts("tokenizing", tasks))
        training = {name: s.tokens - s.validation_tokens for name, s in sources.items()}
        sizes = sizes if spec.total_tokens else training
        if spec.is_mixed or spec.total_tokens:
            for name, share in self._shares(sizes).items():
                sources[name].share = float(share)
                if spec.total_tokens:
                    sources[name].epochs = training[name] / sizes[name]
        return self._series(tasks, receipts), sources

    def _cut(
        self, made: dict[str, Outcome], all_series: list[Series], sources: dict[str, SourceTotals]
    ) -> Made:
        cuts = self._cuts(all_series)
        missing = [[cut for cut in some if cut.name not in made] for some in cuts]
        if self._plan.order.is_shuffled:
            self._progress.begin("exchanging")
            missing = list(map(self._with_exchange, all_series, missing))
        wanted = [cut for some in missing for cut in some]
        self._progress.begin("writing", sum(cut.stored_bytes for cut in wanted))
        replies = run_tasks(self._pool, TokenizingWorker.make_even, wanted, self._progress)
        made |= {reply.task.name: reply.result for reply in replies}
        in_order = (cut.name for some in cuts for cut in some)
        return Made({name: made[name] for name in in_order if made[name].receipt.shards}, sources)

    def _intact_shards(self) -> dict[str, Outcome]:
        stored = [Stored(name, self._plan.fingerprint) for name in self._output.even_receipts()]
        replies = run_tasks(self._pool, TokenizingWorker.find_intact, stored)
        return {task.name: Outcome(receipt, 0) for _, task, receipt, _ in replies if receipt}

    def _with_first_rows(self, tasks: list[Task]) -> list[Task]:
        """Only reading tells at which row a segment begins, unless its file is Parquet."""
        if not self._plan.rules.has_provenance:
            return tasks
        lasts = {task: task.split.segments[-1] for task in tasks}
        counting = {
            task: SplitTask(Split((last,), task.split.reading))
            for task, last in lasts.items()
            if last.end < last.file.size and last.file.format != "parquet"
        }
        self._progress.begin("numbering", sum(task.stored_bytes for task in counting.values()))
        replies = run_tasks(
            self._pool, TokenizingWorker.count_rows, counting.values(), self._progress
        )
        rows, row, numbered = {reply.task: reply.result for reply in replies}, 0, []
        for task in tasks:
            numbered.append(replace(task, first_row=row))
            row = row + rows[counting[task]] if task in counting else 0
        return numbered

    def _parts(self, phase: str, tasks: Sequence[Task]) -> list[Receipt]:
        self._progress.begin(phase, sum(task.stored_bytes for task in tasks))
        replies = run_tasks(self._pool, TokenizingWorker.make_parts, tasks, self._progress)
        receipts = {reply.task: reply.result for reply in replies}
        return [receipts[task] for task in tasks]

    def _shares(self, sizes: dict[str, int]) -> dict[str, Fraction]:
        for name in (name for name, size in sizes.items() if not size):
            raise InputError(f"all of the source {name!r} is held out: lower --validation")
        spec = self._plan.spec
        if spec.is_mixed:
            return exact_shares(self._plan.sources, sizes, spec.temperature)
        return exact_shares((), sizes, None)

    def _with_epochs(self, tasks: list[Task], total: int) -> tuple[list[Task], dict[str, int]]:
        """Also return the tokens that each source has to train on. That takes a pass of its own."""
        counting = [replace(t, name=f"lengths{t.name}", first_row=0, epochs=None) for t in tasks]
        receipts, parts = self._parts("sampling", counting), defaultdict[str, list[Part]](list)
        sizes = {name: source.tokens for name, source in _totals(tasks, receipts).items()}
        for task, receipt in zip(tasks, receipts, strict=True):
            parts[task.source] += receipt.parts
        wanted = {name: round(share * total) for name, share in self._shares(sizes).items()}
        rests = [wanted[name] % sizes[name] for name in sizes]
        limits = self._hashes_after([parts[name] for name in sizes], rests)
        epochs = {n: Epochs(wanted[n] // sizes[n], h) for n, h in zip(sizes, limits, strict=True)}
        for name, size in sizes.items():
            log.info(
                "Mix: %s has %.3g epochs of %s tokens.", name, wanted[name] / size, f"{size:,}"
            )
        fingerprint = partial(versioned.fingerprint, self._plan.fingerprint)
        return [
            replace(task, fingerprint=fingerprint(task.number), epochs=epochs[task.source])
            for task in tasks
        ], sizes

    def _hashes_after(self, groups: list[list[Part]], tokens: list[int]) -> list[int]:
        """For each group of parts, find the least hash that has so many tokens below it."""
        ranges, rests = [ALL_HASHES] * len(groups), list(tokens)
        while ranges[0].size > 1:
            buckets = [_BUCKETS_FOR_SAMPLES] * len(groups)
            for i, before in enumerate(self._measured(groups, ranges, buckets)):
                bucket = max(int(before.searchsorted(rests[i])) - 1, 0)
                step = ranges[i].size // buckets[i]
                rests[i] -= int(before[bucket])
                ranges[i] = HashRange(first := ranges[i].first + bucket * step, first + step)
        return [hashes.end if some else 0 for hashes, some in zip(ranges, tokens, strict=True)]

    def _measured(
        self, groups: Sequence[Sequence[Part]], ranges: Sequence[HashRange], buckets: Sequence[int]
    ) -> list[Int64s]:
        """For each group, return the tokens before each bucket of its range, and their total."""
        workers = max(self._pool.at_once, 1)
        tasks = (
            Measure(key, parts[first::workers], ranges[key], buckets[key])
            for key, parts in enumerate(groups)
            for first in range(min(workers, len(parts)))
        )
        totals = [np.zeros(count, np.int64) for count in buckets]
        for _, task, tokens, _ in run_tasks(self._pool, TokenizingWorker.measure, tasks):
            totals[task.key] += tokens
        return list(map(offsets_of, totals))

    def _series(self, tasks: Sequence[Task], receipts: Sequence[Receipt]) -> list[Series]:
        """Sources stay apart in a blend, or if nothing mixes their documents."""
        plan, spec = self._plan, self._plan.spec
        found = defaultdict[tuple[bool, str | None], list[Part]](list)
        for task, receipt in zip(tasks, receipts, strict=True):
            for part in receipt.parts:
                is_blended = spec.is_mixed and (part.is_held_out or not spec.total_tokens)
                is_apart = is_blended or not plan.order.is_shuffled
                is_named = len(plan.sources) == 1 or (is_apart and not plan.packing.cuts_documents)
                found[part.is_held_out, task.source if is_named else None].append(part)
        sides = Counter(is_held_out for is_held_out, _ in found)
        if not sides[False]:
            raise ConfigError("no document is left to train on: check --validation")
        if spec.validation and not sides[True]:
            raise ConfigError("no document of so few is held out: raise --validation")
        series = []
        for number, key in enumerate(sorted(found, key=lambda key: key[0])):
            split = (VALIDATION if key[0] else TRAIN) if spec.validation else None
            ending = "" if split else self._output.name_ending
            series.append(Series(number, split, key[1], ending, found[key], plan.packing))
        return series

    def _cuts(self, all_series: Sequence[Series]) -> list[list[Cut]]:
        schemas = {part.schema for series in all_series for part in series.parts}
        no_rows = joined_tables(pa.Table.from_batches([], schema_of(s)) for s in sorted(schemas))
        about = self._plan.fingerprint, no_rows.schema.serialize().to_pybytes()
        if not self._plan.order.is_shuffled:
            return [list(cuts_of(series, None, *about)) for series in all_series]
        groups, buckets = [s.parts for s in all_series], [s.buckets() for s in all_series]
        measured = self._measured(groups, [ALL_HASHES] * len(groups), buckets)
        return [list(cuts_of(*each, *about)) for each in zip(all_series, measured, strict=True)]

    def _with_exchange(self, series: Series, cuts: list[Cut]) -> list[Cut]:
        pool = self._pool
        documents = [cut.documents for cut in cuts if isinstance(cut.documents, Shuffled)]
        wanted = list(_apart([each.hashes for each in documents]))
        inputs = [PartRef(part.name, part.checksum.bytes, part) for part in series.parts]
        # Between threads of one process, a cell would only be another copy on the same disk.
        is_near = self._output.folder.is_local and pool.engine.name == "threads"
        size, workers = sum(ref.size for ref in inputs), max(pool.at_once, 1)
        levels = [] if is_near or not cuts else exchange.plan(len(inputs), size, wanted, workers)
        made = exchange.make_cells(
            pool, inputs, levels, TokenizingWorker.hold_cell, PartRef.held_by
        )
        shared = pool.engine.share(made)
        return [
            replace(cut, documents=each._replace(exchange=shared))
            for cut, each in zip(cuts, documents, strict=True)
        ]


def _apart(ranges: Sequence[HashRange]) -> Iterator[HashRange]:
    """Neighbours share the bucket in which one ends and the next begins."""
    for before, (first, end) in pairwise([HashRange(0, 0), *ranges]):
        if before.end < end:
            yield HashRange(max(first, before.end), end)


def _totals(tasks: Sequence[Task], receipts: Sequence[Receipt]) -> dict[str, SourceTotals]:
    """The shards are yet to be counted. A source with no text is refused."""
    sources = {task.source: SourceTotals(0, 0, 0, Totals()) for task in tasks}
    for task, receipt in zip(tasks, receipts, strict=True):
        source = sources[task.source]
        source.text += receipt.totals
        for shard in receipt.shards:
            source.documents += shard.documents
            source.tokens += shard.tokens
        for part in receipt.parts:
            source.documents += part.documents
            source.tokens += part.tokens
            source.validation_documents += part.documents * part.is_held_out
            source.validation_tokens += part.tokens * part.is_held_out
    for name, source in sources.items():
        check_totals(name, source.text)
    return sources
