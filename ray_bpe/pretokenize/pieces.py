"""Pieces: the added tokens of some documents, and the text between them.

An added token is found in text before any step, and is kept whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Int64s, MutInt64s, kernel
from ray_bpe.kernels.strings import Strings

# A piece's kind. A SPECIAL token ends a document and counts as no text. An ADDED token is text, but
# it is never merged, and training does not count it.
TEXT, SPECIAL, ADDED = range(3)
NO_TOKEN = -1
END_OF_TEXT = "<|endoftext|>"
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
_SWAP = str.maketrans(" ▁", "▁ ")  # much slower than `replace`, which nearly always serves


def token_of(piece: str) -> bytes:
    """Return our spelling of a piece of SentencePiece's, with a space for each `▁`.

    A space in a piece matches no text. It becomes `▁`, of which normalised text has none.
    """
    return (piece.translate(_SWAP) if " " in piece else piece.replace("▁", " ")).encode()


def piece_of(token: bytes) -> str:
    text = token.decode()
    return text.translate(_SWAP) if "▁" in text else text.replace(" ", "▁")


def pieces_of(tokens: Sequence[bytes]) -> list[str]:
    """Do as `piece_of` does, with one token or more. UTF-8 has neither 0xFE nor 0xFF."""
    data, mark = b"\xff".join(tokens), "▁".encode()
    data = data.replace(mark, b"\xfe").replace(b" ", mark).replace(b"\xfe", b" ")
    return data.decode(errors="surrogateescape").split("\udcff")


class AddedToken(NamedTuple):
    """The fields have the names and meanings that they have in Hugging Face's `tokenizer.json`."""

    content: str
    special: bool = True  # it ends a document, and counts as no text
    lstrip: bool = False  # it swallows the whitespace before it
    rstrip: bool = False  # it swallows the whitespace after it
    single_word: bool = False  # it does not match beside a word character
    normalized: bool = False  # it is looked for in the normalised text, after all other tokens

    @staticmethod
    def of(token: "str | AddedToken") -> "AddedToken":
        """A bare string stands for a plain special token."""
        return AddedToken(token) if isinstance(token, str) else token

    @property
    def is_plain_special(self) -> bool:
        return self == AddedToken(self.content)


class Pieces(NamedTuple):
    """The pieces need not lie in the documents' buffer, nor be as long as the documents."""

    strings: Strings  # none is empty; text is normalised, and a token is spelled as its content
    kinds: Int64s
    tokens: Int64s  # each piece's index in `Separator.tokens`, or NO_TOKEN
    documents: Int64s  # the documents' offsets in `strings.data`; each is a piece's offset too

    @staticmethod
    def of_text(text: str) -> "Pieces":
        strings = Strings.of_text(text)
        return Pieces(strings, np.array([TEXT]), np.array([NO_TOKEN]), strings.offsets)

    def with_strings(self, strings: Strings) -> "Pieces":
        """Give each piece a new spelling, and move the documents' offsets to suit."""
        first_pieces = np.searchsorted(self.strings.offsets, self.documents)
        return Pieces(strings, self.kinds, self.tokens, strings.offsets[first_pieces])

    def tokens_among(self, pretokens: Strings) -> tuple[Int64s, Int64s]:
        """Return which of these pieces' pretokens are added tokens, and which token each is.

        An encoder must ask this when `Separator.has_lookalikes`: spelling does not tell it then.
        """
        starts = self.strings.offsets[:-1]
        is_among = (starts >= pretokens.offsets[0]) & (starts < pretokens.offsets[-1])
        matched = np.flatnonzero((self.kinds != TEXT) & is_among)
        return np.searchsorted(pretokens.offsets, starts[matched]), self.tokens[matched]

    def text_only(self, pretokens: Strings) -> Strings:
        """Leave the added tokens out of these pieces' pretokens."""
        positions, _ = self.tokens_among(pretokens)
        if not len(positions):
            return pretokens
        # Even runs are text and odd ones are tokens.
        edges = np.concatenate(([0], np.add.outer(positions, [0, 1]).ravel(), [pretokens.size]))
        runs = Strings(pretokens.data, pretokens.offsets[edges])
        offsets = np.empty(pretokens.size - len(positions) + 1, np.int64)
        _close_gaps(pretokens.offsets, edges, offsets)
        return Strings(runs.concatenate(np.arange(0, runs.size, 2, dtype=np.int32)), offsets)


@kernel
def _close_gaps(offsets: Int64s, edges: Int64s, closed: MutInt64s) -> None:
    """Write the offsets that the strings of the even runs have when they lie end to end."""
    closed[0] = count = 0
    for run in range(len(edges) // 2):
        ends = offsets[edges[2 * run] + 1 : edges[2 * run + 1] + 1]
        move, target = closed[count] - offsets[edges[2 * run]], closed[count + 1 :]
        for i in range(len(ends)):
            target[i] = ends[i] + move
        count += len(ends)
