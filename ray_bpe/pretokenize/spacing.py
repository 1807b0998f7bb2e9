"""SentencePiece's normaliser: a map of characters, extra spaces removed, and a dummy space added.

Its `▁` comes out as a space, which is one byte. Training has it work on each sentence of a text:

    " a  b▁c\nd\n"   ─ encoding ─▶   " a b c d"    ─ training ─▶   " a b c\0 d\0"

It goes by units: a user-defined symbol, else the longest key of the map, else one character. Most
text needs none of that, and is copied in runs.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int64s, MutBytes, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import STRIDE, signed, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import copy_bytes, range_mask
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import code_point_at
from ray_bpe.pretokenize.character_map import NO_RULE, CharacterMap, longest_rule
from ray_bpe.pretokenize.piece_rules import HOLE, SENTENCE_END
from ray_bpe.pretokenize.pieces import NO_TOKEN, TEXT, Pieces
from ray_bpe.pretokenize.specials import Trie, candidates_at, longest_match, make_trie
from ray_bpe.settings.sentencepiece import SentencePiece

_SPACE, _LF, _CR = b" \n\r"
_MARK_LEAD, _MARK_MIDDLE, _MARK_LAST = "▁".encode()
_NO_DUMMY, _PREFIX, _SUFFIX = range(3)
_WHOLE, _LINE, _DOCUMENT = range(3)  # what a sentence is; encoding has none
_NO_ROOM = -1
_SPARE = 4  # bytes of room, for the dummy space and a sentence's end


class _Rules(NamedTuple):
    map: CharacterMap
    lowest_key: int  # these span `CharacterMap.ascii_in_keys`
    highest_key: int
    symbols: Trie  # of the user-defined symbols, which are copied as they are
    squeezes: int
    dummy: int
    sentence: int
    longest_sentence: int  # in bytes


class Spacing:
    def __init__(self, options: SentencePiece, symbols: Collection[str], trains: bool) -> None:
        table = CharacterMap.of(options.precompiled_charsmap)
        keys = table.ascii_in_keys() or [0x7F]
        could_change = len(table.units) or options.remove_extra_whitespaces
        dummy = _SUFFIX if options.treat_whitespace_as_suffix else _PREFIX
        self._rules = _Rules(
            table,
            min(keys),
            max(keys),
            make_trie({symbol.encode(): 0 for symbol in symbols if could_change}),
            int(options.remove_extra_whitespaces),
            dummy if options.add_dummy_prefix else _NO_DUMMY,
            (_LINE if options.sentence == "line" else _DOCUMENT) if trains else _WHOLE,
            (trains and options.max_sentence_length) or 1 << 62,
        )

    def apply(self, pieces: Pieces, continues: bool) -> Pieces:
        """Normalise each piece of text, and leave out those of which nothing is left."""
        strings, kinds = pieces.strings, pieces.kinds
        offsets, room = np.empty_like(strings.offsets), strings.total_bytes * 9 // 8 + 4 * STRIDE
        while True:
            data = np.empty(room, np.uint8)
            if _normalize(*strings, kinds, int(continues), self._rules, data, offsets) != _NO_ROOM:
                break
            room *= 2
        spaced = pieces.with_strings(Strings(data, offsets))
        if (stays := offsets[1:] > offsets[:-1]).all():
            return spaced
        strings = Strings(data, offsets[np.append(True, stays)])
        return Pieces(strings, kinds[stays], pieces.tokens[stays], spaced.documents)


@inline
def _run_end(data: Bytes, position: int, end: int, rules: _Rules) -> int:
    """Pass over text that is sure to stay as it is. That may stop within a character."""
    while position < end and position + STRIDE < len(data):
        stops = range_mask(data, position, _MARK_LEAD, _MARK_LEAD)
        if rules.sentence == _LINE:
            stops |= range_mask(data, position, _LF, _LF)
        if rules.squeezes:
            spaces = range_mask(data, position, _SPACE, _SPACE)
            stops |= spaces & range_mask(data, position + 1, _SPACE, _SPACE)
        if len(rules.map.units):
            stops |= ~range_mask(data, position, 0x20, 0x7E)
            stops |= range_mask(data, position + 1, 0x80, 0xFF)
            stops |= range_mask(data, position, rules.lowest_key, rules.highest_key)
        if len(rules.symbols.prefixes):
            stops |= candidates_at(data, position, rules.symbols.prefixes)
        position += trailing_zeros(stops)
        if stops:
            break
    return min(position, end)


@inline
def _unit_at(data: Bytes, position: int, end: int, rules: _Rules) -> tuple[int, int]:
    """Return where the unit's replacement starts, or NO_RULE, and the unit's end."""
    if len(rules.symbols.prefixes):
        symbol, after = longest_match(data, position, end, rules.symbols)
        if symbol != NO_TOKEN:
            return NO_RULE, after
    if len(rules.map.units):
        rule, after = longest_rule(rules.map, data, position, end)
        if rule != NO_RULE:
            return rule, after
    is_within = data[unsigned(position)] & 0xC0 == 0x80
    return NO_RULE, position + 1 if is_within else code_point_at(data, position)[1]


@inline
def _put_unit(text: Bytes, at: int, end: int, out: MutBytes, size: int) -> int:
    """Append text with a space for each `▁`, and return the new size."""
    while at < end:
        byte = text[unsigned(at)]
        if byte == _MARK_LEAD and text[at + 1] == _MARK_MIDDLE and text[at + 2] == _MARK_LAST:
            out[unsigned(size)], at = _SPACE, at + 3
        else:
            out[unsigned(size)], at = byte, at + 1
        size += 1
    return size


@inline
def _put_text(
    data: Bytes, position: int, end: int, skips: bool, rules: _Rules, out: MutBytes, size: int
) -> tuple[int, int, bool, bool]:
    """Append a text or its first line. With `skips`, its leading spaces go.

    Return where it ended, the new size, whether it was only such spaces, and whether it has a HOLE.
    """
    is_blank, has_hole = skips, False
    while position < end:
        byte = data[unsigned(position)]
        if byte == _LF and rules.sentence == _LINE:
            break
        is_slow = (skips and byte == _SPACE) or (byte >= 0x80 and len(rules.map.units) > 0)
        after = position if is_slow else _run_end(data, position, end, rules)
        if after > position:
            if size + after - position + _SPARE > len(out):
                return end, _NO_ROOM, False, False
            size = copy_bytes(out, size, data, position, after - position)
            is_blank, skips = False, rules.squeezes != 0 and data[after - 1] == _SPACE
        else:
            has_hole |= byte == _MARK_LEAD and code_point_at(data, position)[0] == HOLE
            rule, after = _unit_at(data, position, end, rules)
            text = data if rule == NO_RULE else rules.map.replacements
            first, last = (position, after) if rule == NO_RULE else (rule, rule)
            while rule != NO_RULE and text[unsigned(last)]:
                last += 1
            is_blank &= last == first + 1 and text[unsigned(first)] == _SPACE
            while skips and first < last and text[unsigned(first)] == _SPACE:
                first += 1
            if size + last - first + _SPARE > len(out):
                return end, _NO_ROOM, False, False
            if first < last:
                size = _put_unit(text, first, last, out, size)
                skips = rules.squeezes != 0 and text[unsigned(last - 1)] == _SPACE
        position = after
    return position, size, is_blank, has_hole


@inline
def _put_sentence(
    data: Bytes, start: int, end: int, continues: bool, rules: _Rules, out: MutBytes, first: int
) -> tuple[int, int]:
    """Return where it ended, and the new size."""
    skips = rules.squeezes != 0 and not continues
    out[first], size = _SPACE, first + (rules.dummy == _PREFIX and not continues)
    if continues and rules.dummy == _SUFFIX:  # the text before the cut got this space as its dummy
        start += 1
    end, size, is_blank, has_hole = _put_text(data, start, end, skips, rules, out, size)
    if size == _NO_ROOM:
        return end, size
    is_dropped = rules.sentence != _WHOLE and (has_hole or end - start > rules.longest_sentence)
    if is_blank or is_dropped or end == start:
        return end, first
    while rules.squeezes and size > first and out[size - 1] == _SPACE:
        size -= 1
    out[size] = _SPACE
    size += rules.dummy == _SUFFIX
    out[size] = SENTENCE_END
    return end, size + (rules.sentence != _WHOLE and size > first)


@kernel
def _normalize(
    data: Bytes,
    offsets: Int64s,
    kinds: Int64s,
    continues: int,
    rules: _Rules,
    out: MutBytes,
    new_offsets: MutInt64s,
) -> int:
    """Return the size of the result, or _NO_ROOM."""
    new_offsets[0] = size = signed(0)
    for piece in range(len(kinds)):
        start, end = offsets[piece], offsets[piece + 1]
        if size + end - start + _SPARE > len(out):
            return _NO_ROOM
        if kinds[piece] != TEXT:
            size, start = copy_bytes(out, size, data, start, end - start), end
        while rules.sentence == _DOCUMENT and end > start and data[end - 1] in (_LF, _CR):
            end -= 1
        while start < end:
            is_rest = continues != 0 and piece == 0 and rules.sentence == _WHOLE
            start, size = _put_sentence(data, start, end, is_rest, rules, out, size)
            if size == _NO_ROOM or size + _SPARE > len(out):
                return _NO_ROOM
            start += 1
        new_offsets[piece + 1] = size
    return int(size)
