"""Encodes and decodes streams of any length, for `ray-bpe encode` and `decode`.

Ids are written as decimal numbers, with a space between two.
"""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from ray_bpe.errors import InputError
from ray_bpe.jit import Int32s
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.cuts import TextCuts, last_cut
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.tokenizer import Tokenizer

_LONGEST_ID = 18  # in digits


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
    model: Model, texts: Iterable[str], specials_as_text: bool, add_special_tokens: bool
) -> Iterator[bytes]:
    """Yield one line: the ids that `Tokenizer.encode` gives for the texts joined."""
    encoder = Encoder(model, match_specials=not specials_as_text)
    numbers = Strings.of(b" %d" % i for i in range(len(model.tokens)))
    blocks = _from_cut_to_cut(map(str.encode, texts), TextCuts(encoder.pretokenizer))
    runs: Iterable[Int32s] = (encoder.encode(Strings.of([block])) for block in blocks)
    if add_special_tokens:
        runs = _in_template(model, runs)
    is_first = True
    for ids in filter(len, runs):
        yield numbers.concatenate(ids)[int(is_first) :].tobytes()
        is_first = False
    yield b"\n"


def decoded(model: Model, texts: Iterable[str]) -> Iterator[bytes]:
    """Yield the text of the ids in UTF-8, as `Tokenizer.decode` gives it."""
    runs = map(Tokenizer(model).decode_bytes, _ids_of(texts))
    return map(str.encode, codecs.iterdecode(runs, "utf-8", "replace"))


def _in_template(model: Model, runs: Iterable[Int32s]) -> Iterator[Int32s]:
    slots = model.template_ids()
    if slots.count(None) > 1:
        runs = list(runs)
    for slot in slots:
        yield from runs if slot is None else [np.array([slot], np.int32)]


def _from_cut_to_cut(reads: Iterable[bytes], cuts: TextCuts) -> Iterator[bytes]:
    held = bytearray()
    for data in reads:
        searched = max(0, len(held) - cuts.margin)
        held += data
        if cut := last_cut(held, searched, cuts.find, cuts.margin):
            yield bytes(held[:cut])
            del held[:cut]
    yield bytes(held)


def _ids_of(texts: Iterable[str]) -> Iterator[list[int]]:
    held = ""  # the digits that the next text may continue
    for text in chain(filter(None, texts), " "):
        words = (held + text).split()
        if wrong := [word for word in words if len(word) > _LONGEST_ID or not word.isdecimal()]:
            raise InputError(
                f"{wrong[0][:40]!r} is not an id: give whole numbers separated by spaces"
            )
        held = "" if text[-1].isspace() else words.pop()
        yield list(map(int, words))
