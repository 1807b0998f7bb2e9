"""Encoding one split with one tokenizer, and keeping only what adds up over splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ray_bpe.corpus.reader import Reader, in_blocks
from ray_bpe.corpus.splits import Segment, Split, SplitTask, joined, naming_the_file
from ray_bpe.corpus.totals import Batch, Totals
from ray_bpe.evaluation.lines import LineCounter, Spellings
from ray_bpe.evaluation.usage import AnyTokenizer, Encoded, SparseUsage, Usage
from ray_bpe.formats.foreign import check_document
from ray_bpe.jit import Int32s, Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.cuts import TextCuts
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.separator import Separator
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.tokenizer.streaming import check_pretokens


class Meter:
    """It measures one tokenizer. `separators` end documents, and include its special tokens."""

    def __init__(
        self, tokenizer: AnyTokenizer, separators: Sequence[str], allowance: Allowance
    ) -> None:
        self._vocabulary = tokenizer.vocabulary()
        self.encode, recipe, added = tokenizer.start(allowance.cache_bytes())
        self._needs_whole_documents = recipe is None
        self._separator = Separator(Recipe(), separators)
        recipe = Recipe() if recipe is None else recipe  # which allows no cut within a document
        added = [token for token in added if token.content not in separators]
        tokens: list[Any] = [*separators, *added]
        self._pretokenizer = Pretokenizer(recipe, tokens)
        self._reader = Reader(self._pretokenizer, allowance.record_limit)
        self._allowance, self._cuts = allowance, TextCuts(self._pretokenizer)

    def measure(self, split: Split, min_lines: int = 0) -> Usage:
        """Other kinds of tokenizer may drop line ends, so they get no count of lines."""
        size = len(self._vocabulary.tokens)
        usage, losses = Usage.empty(size), Totals()
        lines = LineCounter(size, min_lines) if min_lines and self._vocabulary.model else None
        for batch in self.batches(split, losses):
            usage += Usage.of(batch, encoded := self.encoded(batch), size)
            if lines:
                lines.add_text(self._spellings, *self.with_line_ends(batch, encoded))
        usage.totals += losses
        usage.lines = lines.lines() if lines else None
        return usage

    def encoded(self, batch: Batch) -> Encoded:
        return (
            self.encode(batch.documents, True) if batch.continues else self.encode(batch.documents)
        )

    def with_line_ends(self, batch: Batch, encoded: Encoded) -> tuple[Int32s, Int64s, bool]:
        """Return ids in which each line ends, their documents, and whether the first continues.

        SentencePiece may turn a line end into a space. Then each line is encoded as a document.
        """
        if not self._keeps_line_ends:
            data, offsets = batch.documents
            starts = offsets[0] + np.flatnonzero(batch.documents.joined() == ord("\n"))
            continues = batch.continues and offsets[0] not in starts[:1]
            batch = Batch(Strings(data, np.union1d(offsets, starts)), continues)
            encoded = self.encoded(batch)
        return encoded.ids, encoded.offsets, batch.continues

    @cached_property
    def _keeps_line_ends(self) -> bool:
        return bool(self._spellings.breaks[self.encode(Strings.of_text("a\nb")).ids].any())

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings.of(self._vocabulary.texts())

    def batches(self, split: Split, totals: Totals) -> Iterator[Batch]:
        """Yield text in amounts that are fit to encode."""
        for segment in joined(split.segments):
            yield from naming_the_file(lambda s: self._blocks(s, split.reading, totals), segment)

    def texts(self, segment: Segment, reading: ReadOptions, totals: Totals) -> Iterator[Batch]:
        """Yield the documents without their separators. None is empty."""
        for documents, continues, *_ in self._reader.batches(segment, reading, totals):
            stop_if_cancelled()
            pieces = self._separator.separate(documents)
            chosen = np.flatnonzero(pieces.kinds == TEXT).astype(np.int32)
            if len(chosen):
                yield Batch(pieces.strings.take(chosen), continues and bool(chosen[0] == 0))

    def _blocks(self, segment: Segment, reading: ReadOptions, totals: Totals) -> Iterator[Batch]:
        """Encoding takes many times a text's size, so long records are cut as plain text is."""
        for batch in self.texts(segment, reading, totals):
            if self._needs_whole_documents:
                check_document(batch.documents.lengths().max(), self._allowance, segment.name)
            for some in in_blocks(batch, self._cuts):
                origin = segment.name
                check_pretokens(some.documents, self._pretokenizer, self._allowance, origin)
                yield some


@dataclass(frozen=True, eq=False)
class Task(SplitTask):
    tokenizer: int
    source: str
    min_lines: int


class EvaluationWorker:
    """It holds one encoder at a time, since each has a large cache."""

    def __init__(
        self, tokenizers: Sequence[AnyTokenizer], separators: Sequence[str], allowance: Allowance
    ) -> None:
        self._tokenizers, self._separators, self._allowance = tokenizers, separators, allowance
        self._meters: dict[int, Meter] = {}

    def measure(self, task: Task) -> SparseUsage:
        if (i := task.tokenizer) not in self._meters:
            self._meters.clear()  # before the next is made
            self._meters[i] = Meter(self._tokenizers[i], self._separators, self._allowance)
        return self._meters[i].measure(task.split, task.min_lines).sparse()
