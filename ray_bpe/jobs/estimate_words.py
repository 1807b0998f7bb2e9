"""The estimate of `count` and `train`, whose costs follow the distinct pretokens.

Those grow as a power of the text (Heaps' law), and the sample shows which.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from ray_bpe.bpe.core.bounds import STORE_FRACTION
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.sample import Sample, take_sample
from ray_bpe.corpus.sources import Listed
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.sources import demand_of
from ray_bpe.counts.store import Stored
from ray_bpe.counts.worker import TABLE_FRACTION
from ray_bpe.jobs.estimate import Costs, Estimate, estimate_of
from ray_bpe.kernels.buckets import bucket_count
from ray_bpe.pretokenize.counter import PretokenCounter
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.engines import allowance_of
from ray_bpe.settings.specs import CountSpec
from ray_bpe.storage.spill_store import COLD_FRACTION

# Bytes for each distinct pretoken, beside its text.
_IN_A_TABLE, _IN_A_FILE, _IN_A_SHARD = 50, 5, 16
# For each byte of all distinct pretokens.
_MERGING_SECONDS, _MERGING_MEMORY, _CHUNK_BYTES = 55e-9, 9, 3
# For each token of the vocabulary.
_SECONDS_A_TOKEN, _MEMORY_A_TOKEN, _FILE_BYTES_A_TOKEN = 7e-6, 2500, 115
_USUAL_VOCABULARY, _USUAL_GROWTH = 50_000, 0.7
_SAVING_SECONDS = 0.1e-6  # for each row of a part


class Words(NamedTuple):
    """The distinct pretokens of some text."""

    text_bytes: float
    distinct: float
    growth: float  # the power of the text that they follow
    length: float  # in bytes, on average
    counting_seconds: float

    def within(self, part: float) -> float:
        return float(self.distinct * part**self.growth)


def estimate_words(
    spec: CountSpec,
    stages: Sequence[tuple[Sequence[Corpus], Pretokenizer]],
    stored: Sequence[Stored] = (),
    sizes: Sequence[int] = (),
    saves_counts: bool = True,
) -> Estimate:
    """Each stage counts the corpus anew. With no `sizes` of vocabulary, nothing is merged."""
    corpora, pretokenizer = stages[0]
    sources = [Listed(corpus.source, corpus.files, corpus.reading) for corpus in corpora]
    sample, limit = Sample([], 0, 0, 0), allowance_of(spec).record_limit
    sample = take_sample(sources, pretokenizer, limit) if sources else sample
    each = [_words_of(sample, pretokenizer) for _, pretokenizer in stages]
    merged = [_with_stored(each[0], stored), *each[1:]]
    memory = allowance_of(spec).bytes_here()

    def costs_with(workers: int) -> Costs:
        costs = Costs(stored=sum(sizes) * _FILE_BYTES_A_TOKEN * bool(spec.output))
        for counted, words in zip(each, merged, strict=True):
            parts = _parts(counted, workers, memory, spec.checkpoint_interval)
            counting = _counting(counted, workers, *parts)
            costs = costs.then(counting if saves_counts else counting._replace(stored=0, files=0))
            if sizes:
                costs = costs.then(_merging(words, workers, memory, max(sizes), *parts))
        return costs

    tasks, distinct = demand_of(corpora, stored).tasks, merged[0].distinct
    sample = sample._replace(text_bytes=merged[0].text_bytes)
    return estimate_of(spec, sources, sample, tasks, costs_with, len(stages), distinct)


def _words_of(sample: Sample, pretokenizer: Pretokenizer) -> Words:
    """The growth is that from a quarter of the sample to the whole."""
    reader, counter = Reader(pretokenizer), PretokenCounter(pretokenizer.specials)
    points: list[tuple[int, int, float]] = []  # text, distinct pretokens and time, so far
    size = 0
    for batch in sample.batches:
        for pretokens in reader.pretokens_of([batch], Totals(), "the sample"):
            counter.add(pretokens)
        size += batch.documents.total_bytes
        points.append((size, len(counter.tally), time.process_time()))
    strings = counter.counts().strings
    if not strings.size:
        return Words(0, 0, _USUAL_GROWTH, 0, 0)
    early, distinct, began = next(point for point in points if 4 * point[0] >= size)
    growth, seconds = _USUAL_GROWTH, 0.0
    if early < size:
        growth = min(math.log(points[-1][1] / max(distinct, 1)) / math.log(size / early), 1)
        seconds = (points[-1][2] - began) * sample.text_bytes / (size - early)
    distinct_in_all = strings.size * (sample.text_bytes / size) ** growth
    late = strings.between(strings.size // 2, strings.size)
    return Words(sample.text_bytes, distinct_in_all, growth, late.total_bytes / late.size, seconds)


def _with_stored(words: Words, stored: Sequence[Stored]) -> Words:
    if not (files := [file for source in stored for file in source.counted.files if file.rows]):
        return words
    rows, text = sum(file.rows for file in files), sum(s.counted.totals.bytes for s in stored)
    more, length = rows * len(files) ** (_USUAL_GROWTH - 1), sum(f.bytes for f in files) / rows
    distinct = words.distinct + more
    length = (words.distinct * words.length + more * length) / distinct
    return words._replace(text_bytes=words.text_bytes + text, distinct=distinct, length=length)


def _parts(words: Words, workers: int, memory: int, interval: float) -> tuple[float, float]:
    """Return their number, and the rows of each.

    A worker saves a part when its table is full, when that is due, and at its end.
    """
    row = words.length + _IN_A_TABLE
    fitting = min(memory * TABLE_FRACTION / row / max(words.distinct, 1), 1)
    for_memory = 1 / fitting ** (1 / max(words.growth, 0.1))
    parts = max(workers, for_memory, words.counting_seconds / max(interval, 0.1))
    return parts, words.within(1 / parts)


def _counting(words: Words, workers: int, parts: float, rows: float) -> Costs:
    row = words.length + _IN_A_TABLE
    seconds = words.counting_seconds + parts * rows * _SAVING_SECONDS
    stored = parts * rows * (words.length + _IN_A_FILE)
    return Costs(seconds, seconds / workers, 1.5 * workers * rows * row, 0, stored, 2 * parts)


def _merging(
    words: Words, workers: int, memory: int, size: int, parts: float, rows: float
) -> Costs:
    """The number of rounds follows the logarithm of the vocabulary.

    Copies of the parts take memory from the words that load. Parts that do not fit are read back.
    """
    text, alone = words.distinct * words.length, size * _SECONDS_A_TOKEN
    shared = text * _MERGING_SECONDS * math.log(size / 128) / math.log(_USUAL_VOCABULARY / 128)
    room, inventory = workers * memory * STORE_FRACTION, text + words.distinct * _IN_A_SHARD
    copies, cold = parts * rows * (words.length + _IN_A_SHARD), room * COLD_FRACTION
    held = min(inventory, max(cold - copies, 0))
    reads = 2 * parts * bucket_count(int(rows), workers) * (copies > cold)  # of two columns
    scratch = inventory - held + max(text * _CHUNK_BYTES + held - room, 0)
    in_memory = text * _MERGING_MEMORY + size * _MEMORY_A_TOKEN
    return Costs(shared + alone, shared / workers + alone, in_memory, scratch, reads=reads)
