"""Where text may be cut for a model of pieces, whose normaliser treats a text's ends specially.

Training cuts between sentences. Encoding cuts where no token spans the place, and where the text
before it neither ends in a space, which might be removed, nor misses a dummy one.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Int64s
from ray_bpe.pretokenize.character_map import CharacterMap
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.sentencepiece import MAP_NAMES

WORDS_AT_SPACES = " [^ ]*|[^ ]+"  # the step of Hugging Face's Metaspace, when it splits
_SPACE, _LF, _MARK = map(ord, " \n▁")
_Marks = NDArray[np.bool_]


class PieceCuts:
    def __init__(self, recipe: Recipe) -> None:
        assert recipe.sentencepiece
        self._recipe, self._options = recipe, recipe.sentencepiece

    def cuts_between(self, codes: Int64s) -> _Marks:
        """Say of each character but the last whether a cut may follow it."""
        recipe, options = self._recipe, self._options
        cuts = np.zeros(max(len(codes) - 1, 0), np.bool_)
        if not recipe.joins:
            cuts[:] = (options.sentence == "line") & (codes[:-1] == _LF)
            return cuts
        # In the usual maps no longer key holds a space, which another map's might.
        is_usual = options.normalization_rule_name in MAP_NAMES or not len(self._map.units)
        if not is_usual or recipe.steps not in ((), (WORDS_AT_SPACES,)):
            return cuts
        is_space, is_solid = self._kinds(codes)
        is_gap = is_solid[:-2] & is_space[1:-1] & is_solid[2:]
        if len(self._map.units) or self._has_suffix:
            cuts[:-1] = is_gap & self._cuts_at_any_space
            return cuts
        cuts[:-1] = is_gap
        if options.byte_fallback:  # or else a run of unknown characters is one token
            cuts |= is_solid[:-1] & is_solid[1:]
        lasts = np.where(codes < 0x80, codes, 0x80 | codes & 0x3F)
        limits = codes < 0x80, codes < 0x800, codes < 0x10000
        leads = codes, 0xC0 | codes >> 6, 0xE0 | codes >> 12
        firsts = np.select(limits, leads, 0xF0 | codes >> 18)
        is_apart: _Marks = self._joins[lasts[:-1], firsts[1:]] == 0
        return cuts & is_apart

    def _kinds(self, codes: Int64s) -> tuple[_Marks, _Marks]:
        """Mark the characters that become one space, and those that stay and are none."""
        is_space, is_solid = codes == _SPACE, (codes != _SPACE) & (codes != _MARK)
        if len(self._map.units):
            distinct, places = np.unique(codes, return_inverse=True)
            keys = (chr(code).encode(errors="replace") for code in distinct.tolist())
            is_solid &= np.array([self._map.replacement(key) is None for key in keys], bool)[places]
            is_space |= (codes == _LF) & (self._map.replacement(b"\n") == b" ")
        return is_space, is_solid

    @property
    def _has_suffix(self) -> bool:
        return self._options.add_dummy_prefix and self._options.treat_whitespace_as_suffix

    @functools.cached_property
    def _cuts_at_any_space(self) -> bool:
        """In effect the cut falls before the space, or after it if that is the dummy suffix."""
        neighbours = self._joins[_SPACE] if self._has_suffix else self._joins[:, _SPACE]
        return not np.delete(neighbours, _SPACE).any()

    @functools.cached_property
    def _joins(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._recipe.joins, np.uint8).reshape(256, 256)

    @functools.cached_property
    def _map(self) -> CharacterMap:
        return CharacterMap.of(self._options.precompiled_charsmap)
