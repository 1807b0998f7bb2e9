"""The ids of conversations, with a mark on each token that overlaps the assistant's text.

Only the template may make a special token. So a guard character goes into each spelling of one in
the data, and into each start of one that ends a string. It is taken out once the tokens are found.
"""

import functools
import re
from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ray_bpe.jit import Int32s, Int64s
from ray_bpe.kernels.strings import Strings, offsets_of
from ray_bpe.pretokenize.pieces import Pieces
from ray_bpe.pretokenize.separator import Separator
from ray_bpe.token_shards.chat_template import ChatError, Renderer
from ray_bpe.token_shards.encoding import ASSISTANT_BIT, ChatTemplate, Encode
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.piece_decoder import with_bytes

_GUARD = "\ud801"  # valid text has no surrogate
_PRIVATE_CHARACTERS = range(0xF0000, 0x110000)


class Chats(NamedTuple):
    ids: Int32s
    ends: Int64s
    texts: Strings
    owners: Int64s  # the index of each among the given documents


class ChatEncoder:
    def __init__(self, template: ChatTemplate, model: Model, match_specials: bool) -> None:
        self._renderer = Renderer(template)
        self._guard = None if match_specials or not model.specials else _Guard(model)
        # The mark of a byte that has no token follows the vocabulary.
        self._token_bytes = np.array([*map(len, with_bytes(model)), 1], np.int64)

    def encode(
        self,
        documents: Strings,
        encoder: Encoder,
        encode: Encode,
        on_fault: Callable[[int, str, str], object],
    ) -> Chats:
        """`documents` are those of `corpus.chats`, and `encoder` must match special tokens.

        For one that is left out, `on_fault` gets its index, the problem and the remedy.
        """
        chats = {}
        for index, document in enumerate(documents.to_list()):
            try:
                if document and any(parts := self._parts(document)):
                    chats[index] = parts
            except ChatError as error:
                on_fault(index, *error.args)
        while True:
            pieces, edges = _pieces(list(chats.values()), encoder.pretokenizer.separator)
            ids, offsets = encode(pieces)
            offsets = offsets[pieces.strings.offsets.searchsorted(pieces.documents)]
            places, owners = offsets_of(self._token_bytes[ids]), np.fromiter(chats, np.int64)
            is_spelled = np.diff(places[offsets]) == np.diff(pieces.documents)
            if is_spelled.all():
                texts = Strings(pieces.strings.data, pieces.documents)
                return Chats(ids | _marks(places, edges), offsets[1:], texts, owners)
            for index in owners[~is_spelled].tolist():
                on_fault(
                    index, "has a character for which the tokenizer has no token", "remove that"
                )
                del chats[index]

    def _parts(self, document: bytes) -> list[str]:
        chat = msgspec.json.decode(document)
        if not (self._guard and self._guard.may_apply(document)):
            return self._renderer.parts(*chat)
        chat, guarded = self._guard.normalized(chat), self._guard.guarded(chat)
        parts = self._renderer.parts(*guarded)
        unguarded = [part.replace(_GUARD, "") for part in parts]
        if guarded != chat and unguarded != self._renderer.parts(*chat):
            raise ChatError(
                "spells a special token that the chat template would act on",
                "pass --match-specials if you trust the data",
            )
        return parts


class _Guard:
    def __init__(self, model: Model) -> None:
        self._spellings = spellings = list(model.specials)
        # A token that is looked for in the normalised text has other spellings too.
        is_hidden = any(token.special and token.normalized for token in model.added_tokens())
        self._normalizer = Separator(model.recipe, ()).normalizer if is_hidden else None
        starts = {_in_json(spelling[:2]) for spelling in spellings}
        starts |= {_in_json(s[0]) + rb'(?:[ \x80-\xff]|\\[nrtf]|\\u00..)*"' for s in spellings}
        self._start = re.compile(b"|".join(sorted(starts)))

    def may_apply(self, document: bytes) -> bool:
        return bool(self._normalizer or self._start.search(document))

    def normalized(self, chat: Any) -> Any:
        return _mapped(self._normalizer.normalize_text, chat) if self._normalizer else chat

    def guarded(self, chat: Any) -> Any:
        return _mapped(functools.partial(self._spelling.sub, self._broken), self.normalized(chat))

    @functools.cached_property
    def _spelling(self) -> re.Pattern[str]:
        """It matches only the first character, so that spellings which overlap are all found."""
        initials = "".join({re.escape(s[0]) for s in self._spellings})
        starts = {re.escape(s[:end]) for s in self._spellings for end in range(1, len(s))}
        whole, begun = "|".join(map(re.escape, self._spellings)), "|".join(starts) or "(?!)"
        return re.compile(rf"(?=[{initials}])(?={whole}|(?:{begun})\s*\Z).", re.DOTALL)

    def _broken(self, match: re.Match[str]) -> str:
        if match[0] in self._spellings:
            raise ChatError(f"has the special token {match[0]!r}", "remove that character")
        return match[0] + _GUARD


def _in_json(text: str) -> bytes:
    return re.escape(msgspec.json.encode(text)[1:-1])


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _mapped(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mapped(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _pieces(chats: list[list[str]], separator: Separator) -> tuple[Pieces, Int64s]:
    """Return the pieces, with no guards, and the edges of all parts, from the first piece on."""
    listed, guard = list(chain.from_iterable(chats)), ""
    if any(_GUARD in part for part in listed):
        unused = (c for c in map(chr, _PRIVATE_CHARACTERS) if not any(c in p for p in listed))
        guard = next(unused)
        listed = [part.replace(_GUARD, guard) for part in listed]
    parts = Strings.of(map(str.encode, listed))
    firsts = offsets_of(np.fromiter(map(len, chats), np.int64))
    pieces = separator.separate(Strings(parts.data, parts.offsets[firsts]))
    is_same = pieces.strings.data is parts.data
    edges = parts.offsets if is_same else _moved_edges(parts, firsts, pieces, separator)
    if guard:
        pieces, edges = _without(guard.encode(), pieces, edges)
    return pieces, edges - pieces.documents[0]


def _moved_edges(parts: Strings, firsts: Int64s, pieces: Pieces, separator: Separator) -> Int64s:
    """Where separating has changed the text, each part mostly changes as it would alone."""
    lengths = np.diff(separator.separate(parts).documents)
    wanted = np.diff(pieces.documents)
    for chat in np.flatnonzero(np.diff(offsets_of(lengths)[firsts]) != wanted):
        own = slice(firsts[chat], firsts[chat + 1])
        starts = accumulate(parts.between(own.start, own.stop).to_list())
        ends = np.diff(separator.separate(Strings.of(starts)).documents)
        lengths[own] = np.diff(np.maximum.accumulate(ends).clip(max=wanted[chat]), prepend=0)
    return offsets_of(lengths) + int(pieces.documents[0])


def _without(guard: bytes, pieces: Pieces, edges: Int64s) -> tuple[Pieces, Int64s]:
    (data, offsets), kinds, tokens, documents = pieces
    text = data[: offsets[-1]].tobytes()
    places = np.array([match.start() for match in re.finditer(guard, text)], np.int64)
    offsets, documents, edges = (
        some - len(guard) * places.searchsorted(some) for some in (offsets, documents, edges)
    )
    filled = np.flatnonzero(np.diff(offsets))
    strings = Strings(np.frombuffer(text.replace(guard, b""), np.uint8), np.unique(offsets))
    return Pieces(strings, kinds[filled], tokens[filled], documents), edges


def _marks(places: Int64s, edges: Int64s) -> Int32s:
    """`places` are the edges of the tokens, and `edges` those of the parts."""
    bounds = np.full(len(edges) + 1, len(places) - 1)
    bounds[0] = 0
    bounds[1:-1:2] = places[1:].searchsorted(edges[1::2], "right")
    bounds[2:-1:2] = places[:-1].searchsorted(edges[2::2])
    marks = np.resize(np.array([0, ASSISTANT_BIT], np.int32), len(edges))
    return marks.repeat(np.diff(np.maximum.accumulate(bounds)))
