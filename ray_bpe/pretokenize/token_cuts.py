"""This module decides where added tokens and a normaliser allow text to be cut.

Text after a cut must continue a document or start with a special token, so that documents can be
counted. Each rule sees only a few bytes, so it removes a cut wherever there might be harm.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Int64s
from ray_bpe.kernels.utf8 import characters_of
from ray_bpe.pretokenize.normalizer import Normalizer
from ray_bpe.pretokenize.pieces import AddedToken
from ray_bpe.pretokenize.specials import WHITESPACE, TokenFinder

_Marks = NDArray[np.bool_]  # one for each position in the data, and one for its end
_TWO_CHARACTERS = 8  # in bytes, at most


class TokenCuts:
    def __init__(
        self,
        tokens: tuple[AddedToken, ...],
        raw: TokenFinder,
        normal: TokenFinder | None,
        normal_spellings: Mapping[bytes, int],
        normalizer: Normalizer | None,
    ) -> None:
        self._raw, self._normal, self._normalizer = raw, normal, normalizer
        flags = np.array([(t.special, t.lstrip, t.rstrip, t.single_word) for t in tokens], np.bool_)
        self._special, self._lstrip, self._rstrip, self._single_word = flags.reshape(-1, 4).T
        self._strips = bool(self._lstrip.any() or self._rstrip.any())
        self._reach = (normal.longest if normal else 0) + _TWO_CHARACTERS
        self._joined = _joined_bytes(tokens, normal_spellings) if normal and normalizer else None
        self.margin = raw.longest
        if normalizer or not all(token.is_plain_special for token in tokens):
            self.margin += self._reach + _TWO_CHARACTERS

    def adjust(self, data: bytes, is_cut: _Marks) -> None:
        starts, ends, tokens = self._raw.occurrences(data)
        if not (len(starts) or self._strips or self._normal or self._normalizer):
            return
        after_space, before_space = self._beside_whitespace(data)
        # Whitespace may be swallowed from any distance.
        is_cut &= ~(after_space & (before_space | self._rstrip.any()))
        is_cut[ends[self._special[tokens] | self._rstrip[tokens]]] = False
        if self._normal:
            self._adjust_for_normalized(
                self._normal, data, is_cut, starts, after_space, before_space
            )
        if self._normalizer:
            is_cut &= ~self._disturbed_by(self._normalizer, data)
        # A raw token is found before all else, so only raw tokens can spoil the cut at its start.
        is_cut[starts[self._special[tokens]]] = True
        is_cut &= ~(after_space & before_space & self._rstrip.any())
        is_cut[ends[self._rstrip[tokens] & before_space[ends]]] = False
        self._keep_whole(is_cut, starts, ends, tokens, after_space)

    def _adjust_for_normalized(
        self,
        normal: TokenFinder,
        data: bytes,
        is_cut: _Marks,
        raw_starts: Int64s,
        after_space: _Marks,
        before_space: _Marks,
    ) -> None:
        starts, ends, tokens = normal.occurrences(data)
        is_cut[ends[self._special[tokens] | self._rstrip[tokens]]] = False
        # A raw token, or what it swallows, may take part of this one, and leave a shorter or none.
        is_whole = np.searchsorted(raw_starts, starts) == np.searchsorted(raw_starts, ends)
        is_whole &= ~(before_space[starts] | after_space[ends])
        is_cut[starts[self._special[tokens]]] = True
        is_cut[starts[~is_whole]] = False
        self._keep_whole(is_cut, starts, ends, tokens, after_space)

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

    def _disturbed_by(self, normalizer: Normalizer, data: bytes) -> _Marks:
        """Mark the places beside a character that may change, or in a token that it may make."""
        codes, offsets = characters_of(data)
        changing = np.flatnonzero(normalizer.may_change(codes))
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
