"""Encodes and decodes streams of any length, for `ray-bpe encode` and `decode`.

Ids are written as decimal numbers, with a space between two.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat

import numpy as np

from ray_bpe import limits
from ray_bpe.errors import InputError
from ray_bpe.jit import Bytes, Int32s, Int64s, MutInt64s, kernel
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.cuts import TextCuts, last_cut
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.memory import Allowance
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import packed
from ray_bpe.tokenizer.piece_decoder import PieceDecoder
from ray_bpe.tokenizer.tokenizer import Tokenizer, checked_ids

_LONGEST_ID = 18  # in digits
_ZERO, _NINE = b"09"
_SPACE = re.compile(r"\s")
_IS_SPACE = np.array([chr(byte).isspace() and byte < 0x80 for byte in range(256)])
_DECODED_BYTES = 4 << 20  # at a time
_HELD_ID_BYTES = 16 << 20
# Merging a pretoken takes about 30 times its size. The least limit is more than an ordinary block.
_PRETOKENS_A_BOUND, _LEAST_PRETOKEN_LIMIT = 100, 6 << 20
_UNBOUNDED = Allowance(None)


def check_pretokens(
    texts: Strings, pretokenizer: Pretokenizer, allowance: Allowance, source: object
) -> None:
    """Refuse one that is too long to encode. Only a text past the limit is scanned for it."""
    limit = allowance.share(_PRETOKENS_A_BOUND, _LEAST_PRETOKEN_LIMIT, limits.MAX_PRETOKEN_BYTES)
    if texts.total_bytes <= limit or texts.lengths().max() <= limit:
        return
    if (longest := pretokenizer.pretokenize(texts).lengths().max(initial=0)) > limit:
        more = ", or raise --worker-memory" * (limit < limits.MAX_PRETOKEN_BYTES)
        raise InputError(
            f"{source} has a pretoken of {longest:,} bytes, over the limit of "
            f"{limit / 2**20:.3g} MiB: break it into lines or documents{more}"
        )


def texts_of(reads: Iterable[bytes], source: object) -> Iterator[str]:
    """Decode UTF-8, without its byte order mark. `source` names the stream in errors."""
    held, offset = b"", 0
    for data in chain(reads, [b""]):
        try:
            text, used = codecs.utf_8_decode(held + data, "strict", not data)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{source} is not valid UTF-8 at byte {offset + error.start}: convert it to UTF-8"
            ) from None
        yield text if offset else text.removeprefix("\ufeff")
        held, offset = (held + data)[used:], offset + used


def encoded(
    model: Model,
    texts: Iterable[str],
    specials_as_text: bool,
    add_special_tokens: bool,
    allowance: Allowance = _UNBOUNDED,
) -> Iterator[bytes]:
    """Yield one line: the ids that `Tokenizer.encode` gives for the texts joined."""
    encoder = Encoder.of_texts(model, specials_as_text, allowance.cache_bytes())
    numbers = packed([b" %d" % i for i in range(len(model.tokens))])
    blocks = from_cut_to_cut(map(str.encode, texts), encoder.pretokenizer, allowance)
    runs: Iterable[Int32s] = map(encoder.encode, blocks, chain([False], repeat(True)))
    if add_special_tokens:
        runs = _in_template(model, runs)
    is_first = True
    for ids in filter(len, runs):
        yield numbers.concatenate(ids)[int(is_first) :].tobytes()
        is_first = False
    yield b"\n"


def decoded(model: Model, texts: Iterable[str]) -> Iterator[bytes]:
    """Yield the text of the ids in UTF-8, as `Tokenizer.decode` gives it."""
    step = _DECODED_BYTES // max(map(len, model.tokens)) + 1
    parts = (ids[i : i + step] for ids in ids_of(texts) for i in range(0, len(ids), step))
    if model.recipe.sentencepiece:
        return PieceDecoder(model).decode(map(checked_ids, parts, repeat(packed(model.tokens))))
    runs = map(Tokenizer(model).decode_bytes, parts)
    return map(str.encode, codecs.iterdecode(runs, "utf-8", "replace"))


def _in_template(model: Model, runs: Iterable[Int32s]) -> Iterator[Int32s]:
    slots = model.template_ids()
    store, kept = SpillStore(_HELD_ID_BYTES), []
    if slots.count(None) > 1:
        kept = [store.keep([ids.copy()]) for ids in runs]
    for slot in slots:
        if slot is None:
            yield from (ids.load()[0] for ids in kept) if kept else runs
        else:
            yield np.array([slot], np.int32)


def from_cut_to_cut(
    reads: Iterable[bytes], pretokenizer: Pretokenizer, allowance: Allowance
) -> Iterator[Strings]:
    def checked(data: bytearray) -> Strings:
        block = Strings(np.frombuffer(data, np.uint8), np.array([0, len(data)]))
        check_pretokens(block, pretokenizer, allowance, "the text")
        return block

    cuts, held = TextCuts(pretokenizer), bytearray()
    limit = min(allowance.record_limit or limits.MAX_RECORD_BYTES, limits.MAX_RECORD_BYTES)
    for data in reads:
        if len(held) - cuts.margin > limit:
            more = ", or raise --worker-memory" * (limit < limits.MAX_RECORD_BYTES)
            raise InputError(
                f"the text cannot be cut for more than the limit of {limit / 2**20:.3g} MiB: "
                f"{cuts.remedy}{more}"
            )
        searched = max(0, len(held) - cuts.margin)
        held += data
        if cut := last_cut(held, searched, cuts.find, cuts.margin):
            block, held = held, held[cut:]
            del block[cut:]
            yield checked(block)
    yield checked(held)


def ids_of(texts: Iterable[str]) -> Iterator[Int64s]:
    held = b""  # the digits that the next text may continue
    for text in chain(texts, " "):
        data = held + (text if text.isascii() else _SPACE.sub(" ", text)).encode()
        ids = np.empty(len(data) // 2, np.int64)
        count, end = _parse_ids(np.frombuffer(data, np.uint8), ids)
        if (held := data[end:]) and not (held.isdigit() and len(held) <= _LONGEST_ID):
            wrong = held.decode().split(maxsplit=1)[0]
            raise InputError(f"{wrong[:40]!r} is not an id: give whole numbers separated by spaces")
        yield ids[:count]


@kernel
def _parse_ids(data: Bytes, ids: MutInt64s) -> tuple[int, int]:
    """Return their number, and the start of the first word that is no id or has no end yet."""
    count = start = value = 0
    for at in range(len(data)):
        if _ZERO <= data[at] <= _NINE and at - start < _LONGEST_ID:
            value = 10 * value + data[at] - _ZERO
        elif _IS_SPACE[data[at]]:
            if at > start:
                ids[count], count = value, count + 1
            start, value = at + 1, 0
        else:
            break
    return count, start
