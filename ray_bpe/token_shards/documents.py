"""The ids of the documents of a segment, each ended by the EOS token.

A document of plain text belongs to the segment in which it begins. So a segment passes over any
text that continues an earlier document, and reads past its own end to finish its last.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ray_bpe.corpus.files import File
from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Batch, TextBatch, Totals
from ray_bpe.errors import InputError
from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, kernel
from ray_bpe.kernels.arrow import int64_array
from ray_bpe.kernels.intrinsics import copy_bytes
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.pretokenize.pieces import SPECIAL, Pieces
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import OnInvalid, ReadOptions
from ray_bpe.storage.streams import check_unchanged
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.streaming import check_pretokens
from ray_bpe.tokenizer.words import SYMBOL_BYTES, Words

Batches = Callable[..., Iterator[Batch]]  # `Reader.batches`, with the options given
Encode = Callable[[Pieces], Words]


class Run(NamedTuple):
    """Ids that follow those of the run before. Any after the last end are of an open document."""

    ids: Int32s
    ends: Int64s  # of the documents that end in this run
    kept: Any = None  # a pyarrow record batch, with a row for each of `ends`


class Rules(NamedTuple):
    """What makes a document's ids."""

    model: Model
    eos_id: int | None
    match_specials: bool  # without it they are text, or divide plain text that has no separator
    keep: tuple[str, ...]


class _CheckedEncoder:
    """A byte that has no token is bad text, and follows `on_invalid`.

    Such a byte first gets an id past the vocabulary, which marks it whatever the cache remembers.
    """

    def __init__(self, model: Model, match_specials: bool, cache_bytes: int) -> None:
        self._unknown_id, self._lacks_bytes = model.unknown_id, bool(model.missing_bytes())
        self._mark = len(model.tokens) if self._lacks_bytes else model.unknown_id
        self._with_unknown_id = functools.cache(
            lambda i: Encoder(
                replace(model, unknown_id=i),
                match_specials,
                warns=False,
                cache_bytes=cache_bytes if i == self._mark else cache_bytes // 8,
            )
        )
        self.marking = self._with_unknown_id(self._mark)

    def encode(self, file: File, on_invalid: OnInvalid, totals: Totals, pieces: Pieces) -> Words:
        ids, offsets = words = self.marking.encode_pieces(pieces)
        if not self._lacks_bytes or not (lost := int((is_lost := ids == self._mark).sum())):
            return words
        byte = next(b for b in self.marking.lost_bytes() if b in pieces.strings.joined())
        problem = f"{file.location} has the byte {byte:#04x}, for which the tokenizer has no token"
        if on_invalid == "error":
            raise InputError(
                f"{problem}: pass --on-invalid skip or replace, or extend it with train --from"
            )
        totals.first_problem = totals.first_problem or problem
        if on_invalid == "skip":  # as Hugging Face does, which merges across the gap
            totals.skipped_bytes += lost
            return self._with_unknown_id(None).encode_pieces(pieces)
        totals.replaced_bytes += lost
        lengths = np.where(is_lost, len(self._replacement), 1)
        ids = np.repeat(ids, lengths)
        ids[ids == self._mark] = np.tile(self._replacement, lost)
        return Words(ids, offsets_of(lengths)[offsets])

    @functools.cached_property
    def _replacement(self) -> Int32s:
        if self._unknown_id is None:
            return self._with_unknown_id(None).encode(Strings.of_text("\ufffd"))
        return np.array([self._unknown_id], np.int32)


class DocumentEncoder:
    def __init__(self, rules: Rules, allowance: Allowance) -> None:
        self._rules = rules
        self._eos = np.array([] if rules.eos_id is None else [rules.eos_id], np.int32)
        self._allowance, cache_bytes = allowance, allowance.cache_bytes()
        model = rules.model
        if rules.match_specials:  # which then end no document
            model = replace(model, specials={}, added=model.named)
        # A corpus of one kind needs only one of the two.
        self._encoder = functools.cache(lambda match: _CheckedEncoder(model, match, cache_bytes))

    def runs(self, segment: Segment, reading: ReadOptions, totals: Totals) -> Iterator[Run]:
        """Yield the ids of all documents that are not empty. The last run leaves none open."""
        of_records = self._rules.match_specials
        of_text = of_records or (segment.file.may_be_plain and not reading.separator)
        pretokenizer = self._encoder(of_text).marking.pretokenizer
        reader = Reader(pretokenizer, self._allowance.record_limit)

        def batches(some: Segment, totals: Totals) -> Iterator[Batch]:
            for batch in reader.batches(some, reading, totals, self._rules.keep):
                check_pretokens(batch.documents, pretokenizer, self._allowance, some.file.location)
                yield batch

        for kind, own in itertools.groupby(batches(segment, totals), type):
            checked = self._encoder(of_text if kind is TextBatch else of_records)
            encode = functools.partial(checked.encode, segment.file, reading.on_invalid, totals)
            if kind is TextBatch:
                runs = self._plain_runs(checked.marking, encode, own, batches, segment, totals)
            else:
                runs = self._record_runs(checked.marking, encode, own, totals)
            for run in runs:
                totals.documents += len(run.ends)
                yield run

    def _record_runs(
        self, encoder: Encoder, encode: Encode, own: Iterator[Batch], totals: Totals
    ) -> Iterator[Run]:
        for batch in own:
            pieces = _separated(encoder, batch)
            ids, offsets = encode(pieces)
            offsets = offsets[np.searchsorted(pieces.strings.offsets, pieces.documents)]
            filled = np.flatnonzero(batch.documents.lengths())
            totals.bytes += pieces.strings.total_bytes
            run = self._run(ids, offsets[filled], offsets[filled + 1], len(filled))
            yield run._replace(kept=batch.kept and batch.kept.take(int64_array(filled)))

    def _plain_runs(
        self,
        encoder: Encoder,
        encode: Encode,
        own: Iterator[Batch],
        batches: Batches,
        segment: Segment,
        totals: Totals,
    ) -> Iterator[Run]:
        """A document is ended when the next begins, since only then its end is certain."""
        is_open = False
        for batch in own:
            texts = _Texts.of(_separated(encoder, batch), batch.continues)
            if texts.continues and not is_open:
                texts = _Texts(texts.pieces, texts.firsts[1:], texts.ends[1:], continues=False)
            if len(texts.firsts):
                if is_open and not texts.continues:
                    yield self._ending()
                yield self._open_run(encode, texts, totals)
                is_open = True
        if not is_open:
            return
        if segment.end < segment.file.size:
            for texts in _rest_of_document(encoder, batches, segment):
                yield self._open_run(encode, texts, totals)
        yield self._ending()

    def _open_run(self, encode: Encode, texts: "_Texts", totals: Totals) -> Run:
        (strings, kinds, tokens, documents), firsts, ends, _ = texts
        totals.bytes += int((strings.offsets[ends] - strings.offsets[firsts]).sum())
        first, end = firsts[0], ends[-1]
        wanted = Pieces(strings.between(first, end), kinds[first:end], tokens[first:end], documents)
        ids, offsets = encode(wanted)
        return self._run(ids, offsets[firsts - first], offsets[ends - first], len(firsts) - 1)

    def _ending(self) -> Run:
        return Run(self._eos, np.array([len(self._eos)]))

    def _run(self, ids: Int32s, starts: Int64s, ends: Int64s, whole: int) -> Run:
        """Join some ranges of the ids. The first `whole` of them each end a document."""
        lengths, eos = ends - starts, self._eos
        document_ends = np.cumsum(lengths[:whole] + len(eos))
        # In most plain text the token between two documents is the EOS, so nothing has to move.
        is_one_apart = whole == len(starts) - 1 and (starts[1:] == ends[:-1] + 1).all()
        if is_one_apart and len(eos) and (ids[ends[:-1]] == eos).all():
            return Run(ids[starts[0] : ends[-1]], document_ends)
        joined = np.empty(lengths.sum() + whole * len(eos), np.int32)
        _join(ids.view(np.uint8), starts, ends, whole, eos.view(np.uint8), joined.view(np.uint8))
        return Run(joined, document_ends)


class _Texts(NamedTuple):
    """The documents within a batch of plain text. Each is a range of its pieces."""

    pieces: Pieces
    firsts: Int64s
    ends: Int64s
    continues: bool  # whether the first began in an earlier batch

    @staticmethod
    def of(pieces: Pieces, continues: bool) -> "_Texts":
        is_text = pieces.kinds != SPECIAL
        is_joint = np.zeros(len(is_text) + 1, np.bool_)  # by the place before each piece
        is_joint[1:-1] = is_text[:-1] & is_text[1:]
        is_joint[np.searchsorted(pieces.strings.offsets, pieces.documents)] = False
        firsts, lasts = (np.flatnonzero(is_text & ~side) for side in (is_joint[:-1], is_joint[1:]))
        return _Texts(pieces, firsts, lasts + 1, continues and bool(is_text[:1].any()))


def _rest_of_document(encoder: Encoder, batches: Batches, segment: Segment) -> Iterator[_Texts]:
    """Yield the text past a segment that continues its last document.

    The next segments read that text too, and they count what is invalid in it.
    """
    file = segment.file
    beyond = segment._replace(start=segment.end, end=file.size)
    with contextlib.closing(batch for batch in batches(beyond, totals=Totals())) as rest:
        for batch in rest:
            texts = _Texts.of(_separated(encoder, batch), batch.continues)
            if texts.continues:
                yield texts._replace(firsts=texts.firsts[:1], ends=texts.ends[:1])
            if not texts.continues or texts.ends[0] < len(texts.pieces.kinds):
                break
    check_unchanged(file.location, file.size, file.stamp)  # a reader does so only at its end


def _separated(encoder: Encoder, batch: Batch) -> Pieces:
    stop_if_cancelled()
    return encoder.pretokenizer.separator.separate(batch.documents, batch.continues)


@kernel
def _join(
    ids: Bytes, starts: Int64s, ends: Int64s, whole: int, eos: Bytes, joined: MutBytes
) -> None:
    written = 0
    for i in range(len(starts)):
        start, length = SYMBOL_BYTES * starts[i], SYMBOL_BYTES * (ends[i] - starts[i])
        written = copy_bytes(joined, written, ids, start, length)
        if i < whole:
            written = copy_bytes(joined, written, eos, 0, len(eos))
