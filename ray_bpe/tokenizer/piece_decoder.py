"""Decodes the ids of a model of pieces, as the library that it comes from does.

The two libraries differ. SentencePiece drops control symbols, and gives U+FFFD for each bad byte.
Hugging Face keeps special tokens, and gives U+FFFD for each byte of a run that has a bad one.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from ray_bpe.jit import Int32s
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.kernels.utf8 import is_utf8
from ray_bpe.tokenizer.model import Model

_BAD_BYTE = re.compile("[\udc80-\udcff]")
_MARK, _REPLACEMENT = "▁".encode(), "\ufffd".encode()


def with_bytes(model: Model) -> list[bytes]:
    """Return the model's tokens, with each byte piece as its byte."""
    tokens = list(model.tokens)
    for byte, i in enumerate(model.byte_ids):
        if i >= 0:
            tokens[i] = bytes([byte])
    return tokens


class PieceDecoder:
    def __init__(self, model: Model) -> None:
        assert model.recipe.sentencepiece
        self._options = options = model.recipe.sentencepiece
        self._is_huggingface = options.library == "huggingface"
        self._texts = [token.replace(_MARK, b" ") for token in with_bytes(model)]
        self._is_byte = np.isin(np.arange(len(model.tokens)), model.byte_ids)
        self._keeps_space = {*model.byte_ids}
        if not self._is_huggingface:
            for i in model.specials.values():
                self._texts[i] = options.unk_surface.encode() * (i == model.unknown_id)
            self._keeps_space.update(model.specials.values())
        elif options.add_dummy_prefix:  # such a token is found, and decoded, as it is normalised
            named = model.named
            for text in (text for text, flags in model.flags.items() if "normalized" in flags):
                self._texts[named[text]] = b" " + self._texts[named[text]]
        self._packed = Strings.of(self._texts)

    def decode(self, runs: Iterable[Int32s], mends: bool = True) -> Iterator[bytes]:
        """The runs are of one text, and their ids are in use. With `mends`, the result is UTF-8."""
        held, is_start = np.empty(0, np.int32), True  # byte pieces that the next run may continue
        for run in chain(runs, [None]):
            ids = held if run is None else np.concatenate((held, run))
            end = len(ids)
            if run is not None:
                end = int(np.flatnonzero(~self._is_byte[ids]).max(initial=-1)) + 1
            ids, held = ids[:end], ids[end:]
            text = self._text_of(ids, mends)
            if is_start and len(ids):
                text, is_start = self._stripped(text, ids)
            yield text

    def _text_of(self, ids: Int32s, mends: bool) -> bytes:
        data, is_byte = self._packed.concatenate(ids), self._is_byte[ids]
        if not (mends and is_byte.any()):
            return data.tobytes()
        ends = self._packed.offsets
        edges = np.flatnonzero(np.diff(is_byte, prepend=~is_byte[0], append=~is_byte[-1]))
        stretches = Strings(data, offsets_of(ends[ids + 1] - ends[ids])[edges])
        if is_utf8(stretches):
            return data.tobytes()
        return b"".join(map(self._mended, stretches.to_list()))

    def _mended(self, stretch: bytes) -> bytes:
        text, bad = _BAD_BYTE.subn("\ufffd", stretch.decode(errors="surrogateescape"))
        return _REPLACEMENT * len(stretch) if bad and self._is_huggingface else text.encode()

    def _stripped(self, text: bytes, ids: Int32s) -> tuple[bytes, bool]:
        """Take off the dummy space. Say also whether the ids that follow may still hold one."""
        options = self._options
        if self._is_huggingface:
            first = b"" if self._is_byte[ids[0]] else self._texts[ids[0]]
            if options.strip == "token":
                return first.replace(b" ", b"") + text[len(first) :], False
            return text.removeprefix(b" ") if options.strip else text, False
        if not (options.add_dummy_prefix or options.remove_extra_whitespaces):
            return text, False
        dropped = 0
        for i in ids.data:
            has_space = i not in self._keeps_space and self._texts[i].startswith(b" ")
            dropped += has_space
            is_the_dummy = has_space and not options.remove_extra_whitespaces
            if is_the_dummy or len(self._texts[i]) > has_space:
                return text[dropped:], False
        return b"", True
