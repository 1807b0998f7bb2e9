"""The ids of the documents of a segment, each between its BOS and EOS tokens.

A document of plain text belongs to the segment in which it begins. So a segment passes over any
text that continues an earlier document, and reads past its own end to finish its last.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Batch, TextBatch, Totals
from ray_bpe.errors import InputError
from ray_bpe.formats.foreign import ForeignModel, check_document
from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, kernel
from ray_bpe.kernels.arrow import number_array, string_array
from ray_bpe.kernels.intrinsics import copy_bytes
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import SPECIAL, Pieces
from ray_bpe.runtime.host import stop_if_cancelled
from ray_bpe.runtime.memory import Allowance
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.tokenizing import FILE_COLUMN, ROW_COLUMN
from ray_bpe.storage.streams import check_unchanged
from ray_bpe.token_shards.encoding import ChatTemplate, CheckedEncoder, Encode
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.streaming import check_pretokens
from ray_bpe.tokenizer.words import SYMBOL_BYTES, Words

Batches = Callable[..., Iterator[Batch]]  # `Reader.batches`, with the options given


class Run(NamedTuple):
    """Ids that follow those of the run before. Any after the last end are of an open document."""

    ids: Int32s
    ends: Int64s  # of the documents that end in this run
    kept: Any = None  # a pyarrow record batch, with a row for each of `ends`
    digests: Any = None  # of the text of each of `ends`, if the rules ask for them


class Rules(NamedTuple):
    """What makes a document's ids."""

    model: Model
    eos_id: int | None
    match_specials: bool  # without it they are text, or divide plain text that has no separator
    keep: tuple[str, ...]
    bos_id: int | None = None
    chat: ChatTemplate | None = None
    has_provenance: bool = False  # then each document's file and row follow the kept fields
    has_digests: bool = False


class _Digests:
    """The CRC-32 of each document's text, which is the same wherever that was cut."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted, self._of_open = is_wanted, 0

    def of(self, data: Bytes, starts: Int64s, ends: Int64s, whole: int) -> Int64s | None:
        """The first range goes on with any open document, and one after `whole` stays open."""
        if not self._is_wanted:
            return None
        view, digests = data.data, list[int]()
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            digests.append(zlib.crc32(view[start:end], 0 if digests else self._of_open))
        self._of_open = sum(digests[whole:])
        return np.array(digests[:whole], np.int64)

    def of_each(self, texts: Strings) -> Int64s | None:
        return self.of(texts.data, texts.offsets[:-1], texts.offsets[1:], texts.size)


class DocumentEncoder:
    def __init__(self, rules: Rules, allowance: Allowance) -> None:
        self._rules, self._digests = rules, _Digests(False)
        self._bos, self._eos = (
            np.array([] if i is None else [i], np.int32) for i in (rules.bos_id, rules.eos_id)
        )
        self._allowance, cache_bytes = allowance, allowance.cache_bytes()
        model = rules.model
        self._chats = None
        if rules.chat:
            from ray_bpe.token_shards.chats import ChatEncoder  # which loads Jinja

            self._chats = ChatEncoder(rules.chat, model, rules.match_specials)
        if rules.match_specials or rules.chat:  # which then end no document
            model = replace(model, specials={}, added=model.named)
        # A corpus of one kind needs only one of the two.
        self._encoder = cache(lambda match: CheckedEncoder(model, match, cache_bytes))

    def runs(
        self, segment: Segment, reading: ReadOptions, totals: Totals, first_row: int = 0
    ) -> Iterator[Run]:
        """Yield the ids of all documents that are not empty. The last run leaves none open.

        `first_row` is the sum of `count_rows` over the earlier segments of the file.
        """
        rules, self._digests = self._rules, _Digests(self._rules.has_digests)
        of_text = self._encoder_of_text(segment, reading)
        batches, _ = self._batches(of_text.marking, reading, rules.keep)
        for (kind, file), own in itertools.groupby(batches(segment, totals), _kind_and_file):
            is_plain = kind is TextBatch
            checked = of_text if is_plain else self._encoder_of_records()
            encode = partial(checked.encode, segment.name, reading.on_invalid, totals)
            if is_plain:
                plain = self._plain_runs(checked.marking, encode, own, batches, segment, totals)
                runs = _counted(plain)
            elif self._chats:
                runs = self._chat_runs(checked.marking, encode, own, segment, reading, totals)
            else:
                runs = self._record_runs(checked.marking, encode, own, totals)
            for run, rows in runs:
                totals.documents += len(run.ends)
                yield _with_origin(run, file, first_row + rows) if rules.has_provenance else run

    def count_rows(self, segment: Segment, reading: ReadOptions) -> int:
        """Count its lines or records, or the documents of plain text, and encode nothing."""
        encoder, totals = self._encoder_of_text(segment, reading).marking, Totals()
        batches, reader = self._batches(encoder, reading, ())
        own = batches(segment, totals)
        if segment.file.format == "text":
            runs = self._plain_runs(encoder, _no_ids, own, batches, segment, totals)
            return sum(len(run.ends) for run in runs)
        for _ in own:
            stop_if_cancelled()
        return reader.cursor.rows

    def count_tokens(self, documents: Strings) -> int:
        """For an estimate. Nothing is checked."""
        encoder = self._encoder(True).marking
        if self._chats:
            chats = self._chats.encode(documents, encoder, encoder.encode_pieces, lambda *_: None)
            return len(chats.ids)
        return len(encoder.encode(documents))

    def _encoder_of_records(self) -> CheckedEncoder:
        return self._encoder(self._rules.match_specials or bool(self._chats))

    def _encoder_of_text(self, segment: Segment, reading: ReadOptions) -> CheckedEncoder:
        is_divided = segment.file.may_be_plain and not reading.separator
        return self._encoder(True) if is_divided else self._encoder_of_records()

    def _batches(
        self, encoder: Encoder, reading: ReadOptions, keep: tuple[str, ...]
    ) -> tuple[Batches, Reader]:
        pretokenizer, is_numbered = encoder.pretokenizer, self._rules.has_provenance
        reader = Reader(
            pretokenizer, self._allowance.record_limit, is_numbered or bool(self._chats)
        )

        def batches(some: Segment, totals: Totals) -> Iterator[Batch]:
            for batch in reader.batches(some, reading, totals, keep):
                if isinstance(self._rules.model, ForeignModel):
                    longest = pretokenizer.pretokenize(batch.documents).lengths().max(initial=0)
                    check_document(longest, self._allowance, some.name)
                check_pretokens(batch.documents, pretokenizer, self._allowance, some.name)
                yield batch

        return batches, reader

    def _record_runs(
        self, encoder: Encoder, encode: Encode, own: Iterator[Batch], totals: Totals
    ) -> Iterator[tuple[Run, Any]]:
        for batch in own:
            pieces = _separated(encoder, batch)
            ids, offsets = encode(pieces)
            offsets = offsets[np.searchsorted(pieces.strings.offsets, pieces.documents)]
            filled = np.flatnonzero(batch.documents.lengths())
            totals.bytes += pieces.strings.total_bytes
            run = self._run(ids, offsets[filled], offsets[filled + 1], len(filled))
            starts, ends = pieces.documents[filled], pieces.documents[filled + 1]
            digests = self._digests.of(pieces.strings.data, starts, ends, len(filled))
            yield _of_records(run._replace(digests=digests), batch, filled)

    def _chat_runs(
        self,
        encoder: Encoder,
        encode: Encode,
        own: Iterator[Batch],
        segment: Segment,
        reading: ReadOptions,
        totals: Totals,
    ) -> Iterator[tuple[Run, Any]]:
        def refuse(batch: Batch, index: int, problem: str, remedy: str) -> None:
            is_whole = segment.start == 0 or segment.file.format == "parquet"
            after = "" if is_whole else f" after byte {segment.start}"
            problem = f"{batch.file}, row {batch.rows[index]}{after}, {problem}"
            if reading.on_invalid == "error":
                raise InputError(f"{problem}: {remedy}, or pass --on-invalid skip")
            totals.first_problem = totals.first_problem or problem
            totals.skipped_records += 1

        assert self._chats
        for batch in own:
            stop_if_cancelled()
            on_fault = partial(refuse, batch)
            ids, ends, texts, owners = self._chats.encode(
                batch.documents, encoder, encode, on_fault
            )
            totals.bytes += texts.total_bytes
            yield _of_records(Run(ids, ends, None, self._digests.of_each(texts)), batch, owners)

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
        (strings, kinds, tokens, documents), firsts, ends, continues = texts
        totals.bytes += int((strings.offsets[ends] - strings.offsets[firsts]).sum())
        first, end, whole = firsts[0], ends[-1], len(firsts) - 1
        wanted = Pieces(strings.between(first, end), kinds[first:end], tokens[first:end], documents)
        ids, offsets = encode(wanted)
        run = self._run(ids, offsets[firsts - first], offsets[ends - first], whole, continues)
        in_text = strings.offsets[firsts], strings.offsets[ends]
        return run._replace(digests=self._digests.of(strings.data, *in_text, whole))

    def _ending(self) -> Run:
        digests = self._digests.of_each(Strings.of_text(""))
        return Run(self._eos, np.array([len(self._eos)]), None, digests)

    def _run(
        self, ids: Int32s, starts: Int64s, ends: Int64s, whole: int, continues: bool = False
    ) -> Run:
        """Join some ranges of the ids. The first `whole` of them each end a document.

        Each begins one too, but for the first if that `continues`.
        """
        bos, eos = self._bos, self._eos
        lengths = ends - starts + len(bos)
        lengths[: int(continues)] -= len(bos)
        document_ends = np.cumsum(lengths[:whole] + len(eos))
        # In most plain text the token between two documents is the EOS, so nothing has to move.
        is_one_apart = whole == len(starts) - 1 and (starts[1:] == ends[:-1] + 1).all()
        if is_one_apart and len(eos) and not len(bos) and (ids[ends[:-1]] == eos).all():
            return Run(ids[starts[0] : ends[-1]], document_ends)
        joined = np.empty(lengths.sum() + whole * len(eos), np.int32)
        around = _Around(bos.view(np.uint8), eos.view(np.uint8), int(continues), whole)
        _join(ids.view(np.uint8), starts, ends, around, joined.view(np.uint8))
        return Run(joined, document_ends)


def _kind_and_file(batch: Batch) -> tuple[type, str]:
    return type(batch), batch.file


def _no_ids(pieces: Pieces) -> Words:
    return Words(np.empty(0, np.int32), np.zeros_like(pieces.strings.offsets))


def _counted(runs: Iterator[Run]) -> Iterator[tuple[Run, Any]]:
    """In plain text, a document's row is its number among those that are not empty."""
    count = 0
    for run in runs:
        yield run, np.arange(count, count := count + len(run.ends))


def _of_records(run: Run, batch: Batch, owners: Int64s) -> tuple[Run, Any]:
    kept = batch.kept and batch.kept.take(number_array(owners))
    return run._replace(kept=kept), None if batch.rows is None else batch.rows[owners]


def _with_origin(run: Run, file: str, rows: Int64s) -> Run:
    kept = dict(zip(run.kept.schema.names, run.kept.columns, strict=True)) if run.kept else {}
    files = string_array(Strings.of_text(file)).take(number_array(np.zeros_like(rows)))
    columns = kept | {FILE_COLUMN: files.cast(pa.string()), ROW_COLUMN: number_array(rows)}
    return run._replace(kept=pa.record_batch(columns))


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


class _Around(NamedTuple):
    bos: Bytes
    eos: Bytes
    first_begun: int  # the ranges from this one on get the BOS
    whole: int  # and so many get the EOS


@kernel
def _join(ids: Bytes, starts: Int64s, ends: Int64s, around: _Around, joined: MutBytes) -> None:
    written = 0
    for i in range(len(starts)):
        if i >= around.first_begun:
            written = copy_bytes(joined, written, around.bos, 0, len(around.bos))
        start, length = SYMBOL_BYTES * starts[i], SYMBOL_BYTES * (ends[i] - starts[i])
        written = copy_bytes(joined, written, ids, start, length)
        if i < around.whole:
            written = copy_bytes(joined, written, around.eos, 0, len(around.eos))
