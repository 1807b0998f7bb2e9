"""Finds cuts: the places where text can be divided without changing its pretokens.

The start of a special token is a cut under any recipe, and a place that one spans, or might span,
never is. Other cuts lie between two characters, where the recipe's first scanner allows them.

Text after a cut must continue a document or start with a special token, so that documents can be
counted. Each rule sees only a few bytes, so it removes a cut wherever there might be harm.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import characters_of
from ray_bpe.pretokenize.pieces import TEXT, AddedToken
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.pretokenize.separator import Separator
from ray_bpe.pretokenize.specials import WHITESPACE
from ray_bpe.pretokenize.stages import SlowStep

_Marks = NDArray[np.bool_]  # one for each position in the data, and one for its end
_TWO_CHARACTERS = 8  # in bytes, at most
_BYTE_ORDER_MARK = 0xFEFF
_FIRST_SEARCH_BYTES, _LONGEST_SEARCH_BYTES = 256, 1 << 20


class TextCuts:
    """Whether a place is a cut depends only on the `margin` bytes on each side of it.

    `separator` is the setting of that name. For cuts, its text is one more special token.
    """

    def __init__(
        self,
        pretokenizer: Pretokenizer,
        separator: str | None = "none",
        *,
        at_specials_only: bool = False,
    ) -> None:
        tokens, self._divider = pretokenizer.separator, None
        if text := pretokenizer.further_separator(separator):
            tokens = Separator(pretokenizer.recipe, [*tokens.tokens, text])
            self._divider = Separator(Recipe(), [text])
        self._tokens = TokenCuts(tokens)
        self.margin = max(4, self._tokens.margin)
        first = pretokenizer.cutter
        self._scanner = None if at_specials_only or isinstance(first, SlowStep) else first
        self.remedy = (
            "check that it is text"
            if self._scanner and pretokenizer.mask_scanner
            else "the pattern allows no cut there, so put a special token between documents"
        )
        if not pretokenizer.recipe.steps:
            self.remedy = "name what divides its documents with --separator"
        if options := pretokenizer.recipe.sentencepiece:
            by_lines = options.sentence == "line" and not pretokenizer.recipe.joins
            self.remedy = "break it into lines" if by_lines else "divide it into documents"

    def find(self, data: bytes) -> Int64s:
        """Return ascending positions. `data` may be invalid, or start and end in a character."""
        is_cut = np.zeros(len(data) + 1, np.bool_)
        if self._scanner:
            codes, offsets = characters_of(data)
            valid = codes >> 11 != 0xD800 >> 11
            # A file's byte order mark is dropped, so no text would come before a cut after it.
            is_text = valid & (codes != _BYTE_ORDER_MARK)
            is_cut[offsets[1:-1]] = self._scanner.cuts_between(codes) & is_text[:-1] & valid[1:]
        self._tokens.adjust(data, is_cut)
        return np.flatnonzero(is_cut)

    def documents_of(self, texts: Strings, continues: bool) -> tuple[Strings, bool]:
        """Divide text that follows a cut at its separators, and say whether it still continues."""
        pieces = self._divider.separate(texts) if self._divider else None
        if pieces is None or (is_text := pieces.kinds == TEXT).all():
            return texts, continues
        documents = pieces.strings.take(np.flatnonzero(is_text).astype(np.int32))
        return documents, continues and bool(is_text[0])


def last_cut(
    data: Bytes | bytearray, searched: int, find: Callable[[bytes], Int64s], margin: int
) -> int:
    """Return the last cut after `searched` that no later text can undo, or 0.

    `find` lists the cuts of some bytes, and `margin` bytes on each side decide what is one.
    """
    end, span = len(data) - margin, _FIRST_SEARCH_BYTES
    while end > searched:
        start = max(searched, end - span)
        origin = max(0, start - margin)
        found = origin + find(bytes(data[origin : end + margin]))
        found = found[(found > start) & (found <= end)]
        if len(found):
            return int(found[-1])
        end, span = start, min(4 * span, _LONGEST_SEARCH_BYTES)
    return 0


class TokenCuts:
    """Where added tokens and a normaliser add cuts, or forbid them."""

    def __init__(self, separator: Separator) -> None:
        tokens, raw, normal = separator.tokens, separator.raw, separator.normal
        normalizer = separator.normalizer
        self._raw, self._normal, self._normalizer = raw, normal, normalizer
        flags = np.array([(t.special, t.lstrip, t.rstrip, t.single_word) for t in tokens], np.bool_)
        self._special, self._lstrip, self._rstrip, self._single_word = flags.reshape(-1, 4).T
        self._strips = bool(self._lstrip.any() or self._rstrip.any())
        self._reach = (normal.longest if normal else 0) + _TWO_CHARACTERS
        self._joined = _joined_bytes(tokens, normal.spellings) if normal and normalizer else None
        self._adds_spaces, self.margin = separator.adds_spaces, raw.longest
        if normalizer or self._adds_spaces or not all(token.is_plain_special for token in tokens):
            self.margin += self._reach + _TWO_CHARACTERS

    def adjust(self, data: bytes, is_cut: _Marks) -> None:
        """The outcome at a position depends only on the `margin` bytes on each side of it."""
        starts, ends, tokens = self._raw.occurrences(data)
        if not (len(starts) or self._strips or self._normal or self._normalizer):
            return
        after_space, before_space = self._beside_whitespace(data)
        # Whitespace may be swallowed from any distance.
        is_cut &= ~(after_space & (before_space | self._rstrip.any()))
        is_cut[ends[self._special[tokens] | self._rstrip[tokens]]] = False
        self._keep_apart(is_cut, starts, ends)
        if self._normal:
            self._adjust_for_normalized(data, is_cut, starts, after_space, before_space)
        if self._normalizer:
            is_cut &= ~self._disturbed(data)
        # A raw token is found before all else, so only raw tokens can spoil the cut at its start.
        is_cut[starts[self._special[tokens]]] = True
        is_cut &= ~(after_space & before_space & self._rstrip.any())
        is_cut[ends[self._rstrip[tokens] & before_space[ends]]] = False
        self._keep_whole(is_cut, starts, ends, tokens, after_space)

    def _adjust_for_normalized(
        self, data: bytes, is_cut: _Marks, raw_starts: Int64s, after: _Marks, before: _Marks
    ) -> None:
        """`after` and `before` are those of `_beside_whitespace`."""
        assert self._normal
        starts, ends, tokens = self._normal.occurrences(data)
        is_cut[ends[self._special[tokens] | self._rstrip[tokens]]] = False
        self._keep_apart(is_cut, starts, ends)
        # A raw token, or what it swallows, may take part of this one, and leave a shorter or none.
        is_whole = np.searchsorted(raw_starts, starts) == np.searchsorted(raw_starts, ends)
        is_whole &= ~(before[starts] | after[ends])
        is_cut[starts[self._special[tokens]]] = True
        is_cut[starts[~is_whole]] = False
        self._keep_whole(is_cut, starts, ends, tokens, after)

    def _keep_apart(self, is_cut: _Marks, starts: Int64s, ends: Int64s) -> None:
        """Text after a token may get a space, and a lone space before one may be removed."""
        if self._adds_spaces:
            is_cut[ends] = is_cut[starts[starts > 0] - 1] = False

    def _keep_whole(
        self, is_cut: _Marks, starts: Int64s, ends: Int64s, tokens: Int64s, after_space: _Marks
    ) -> None:
        """Remove the cuts within a token, and those that part it from what its rules look at."""
        sees_neighbours = self._single_word[tokens]
        sees_before = sees_neighbours | (self._lstrip[tokens] & after_space[starts])
        is_cut &= ~_covered(len(is_cut), starts + ~sees_before, ends + sees_neighbours)

    def _beside_whitespace(self, data: bytes) -> tuple[_Marks, _Marks]:
        """Mark the places after whitespace, and those before it, if any token may swallow it."""
        after, before = np.zeros((2, len(data) + 1), np.bool_)
        if self._strips:
            codes, offsets = characters_of(data)
            after[offsets[1:]] = before[offsets[:-1]] = self._raw.classes[codes] == WHITESPACE
        return after, before

    def _disturbed(self, data: bytes) -> _Marks:
        """Mark the places beside a character that may change, or in a token that it may make."""
        assert self._normalizer
        codes, offsets = characters_of(data)
        changing = np.flatnonzero(self._normalizer.may_change(codes))
        starts, ends = offsets[changing], offsets[changing + 1]
        size = len(data) + 1
        disturbed = _covered(size, offsets[np.maximum(changing - 1, 0)], ends + 1)
        if self._joined is not None:
            values = np.frombuffer(data, np.uint8)
            is_near = _covered(size, starts - self._reach, ends + self._reach)
            disturbed[1:-1] |= is_near[1:-1] & self._joined[values[:-1], values[1:]]
        return disturbed


def _covered(size: int, starts: Int64s, ends: Int64s) -> _Marks:
    """Mark the positions that lie in any range [start, end)."""
    opened, closed = (np.bincount(at.clip(0, size), minlength=size + 1) for at in (starts, ends))
    return np.cumsum(opened - closed)[:size] > 0


def _joined_bytes(tokens: tuple[AddedToken, ...], spellings: Mapping[bytes, int]) -> _Marks:
    """Mark the pairs of bytes between which one of these tokens could make or spoil a cut."""
    joined = np.zeros((256, 256), np.bool_)
    for spelling, i in spellings.items():
        joined[list(spelling[:-1]), list(spelling[1:])] = True
        if tokens[i].special or tokens[i].lstrip or tokens[i].rstrip or tokens[i].single_word:
            joined[:, spelling[0]] = joined[spelling[-1], :] = True
    return joined
