"""Turns pretokens into ids, a tile of them at a time.

Most pretokens find their ids in the first slot that they try. The first pass copies those, and
leaves a gap for any other pretoken. Later passes find the gaps' slots, merge all the new pretokens
together, and copy the ids with the gaps filled. A tile is small enough for all of this to stay in
the CPU's cache.

    pretokens   The   _quokka   _is   _a   _quokka
    found       464           | 318   257        |     two gaps, which will name one slot
    ids         464   627 482   318   257  627 482
"""

from typing import NamedTuple

import numpy as np

from ray_bpe.jit import Bytes, Int32s, Int64s, MutBytes, MutInt32s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import signed, unsigned
from ray_bpe.kernels.intrinsics import SPARE_INT32S, copy_int32s, prefetch
from ray_bpe.pretokenize.pieces import NO_TOKEN
from ray_bpe.tokenizer.merge_table import Group, MergeTable, Ranks, merge_words
from ray_bpe.tokenizer.slots import (
    SLOT_IDS,
    Table,
    append_ids,
    copy_slot,
    enter,
    has_room,
    held_ids_of,
    home,
    key_of,
    quick_key,
    set_ids,
)
from ray_bpe.tokenizer.words import MISSING, Alphabet, Merges, Words, spell_word

# A tile has at most so many pretokens, and so many bytes unless it is a single pretoken.
TILE_PRETOKENS, TILE_BYTES = 2048, 1 << 16
_KEYS_AT_ONCE = 128  # their slots are prefetched together

# A waiting key is the first three of these int64s, and a gap is all five. _PLACE is in `found`.
# Each piece opens with a gap that takes no ids, and has ~piece as its _PRETOKEN.
_LOW, _HIGH, _SLOT, _PRETOKEN, _PLACE = range(5)
_KEY, _GAP = 3, 5
_LEFT_OUT = -1


class Merger(NamedTuple):
    """What turns a pretoken into ids when no cache knows it: the alphabet and the merges.

    A byte without a token is left out or becomes the unknown token, as in Hugging Face.
    """

    alphabet: Alphabet  # in which byte b without a token is MISSING - b
    unknown_id: int  # or _LEFT_OUT
    lost: MutBytes  # by byte: 1 once it was met and had no token; empty if all bytes have one
    ranks: Ranks

    @staticmethod
    def of(
        alphabet: Alphabet,
        merges: Merges,
        unknown_id: int | None = None,
        ranks: Int64s | None = None,
    ) -> "Merger":
        is_missing = alphabet.of_byte == MISSING
        return Merger(
            alphabet._replace(of_byte=alphabet.of_byte - is_missing * np.arange(256, dtype="i4")),
            _LEFT_OUT if unknown_id is None else unknown_id,
            np.zeros(256 * is_missing.any(), np.uint8),
            MergeTable(merges, ranks).ranks,
        )


@inline
def _spell_pretoken(
    merger: Merger, data: Bytes, start: int, end: int, symbols: MutInt32s, count: int
) -> int:
    """Append the symbols that a pretoken starts as, and return the new count."""
    spelled = spell_word(merger.alphabet, data, start, end, symbols, count)
    if not len(merger.lost):
        return spelled
    for i in range(count, spelled):
        symbol = signed(symbols[unsigned(i)])
        if symbol <= MISSING:
            merger.lost[MISSING - symbol], symbol = 1, merger.unknown_id
        symbols[unsigned(count)] = symbol
        count += symbol != _LEFT_OUT
    return count


class _Lookups(NamedTuple):
    keys: MutInt64s  # those that wait for their slots
    gaps: MutInt64s
    found: MutInt32s  # the ids between the gaps


class _NewWords(NamedTuple):
    slots: MutInt64s
    symbols: MutInt32s
    offsets: MutInt64s  # of the words in `symbols`
    ids: MutInt32s  # what the merges make of those
    id_offsets: MutInt64s


class Scratch(NamedTuple):
    size: int  # the most bytes of a tile
    lookups: _Lookups
    new: _NewWords
    group: Group

    @staticmethod
    def of(size: int) -> "Scratch":
        lookups = _Lookups(
            keys=np.empty(_KEY * _KEYS_AT_ONCE, np.int64),
            gaps=np.empty(_GAP * 2 * TILE_PRETOKENS, np.int64),
            found=np.empty(SLOT_IDS * TILE_PRETOKENS + SPARE_INT32S, np.int32),
        )
        slots, offsets, id_offsets = np.zeros((3, TILE_PRETOKENS + 1), np.int64)
        symbols, ids = np.empty((2, size + SPARE_INT32S), np.int32)
        new = _NewWords(slots, symbols, offsets, ids, id_offsets)
        return Scratch(size, lookups, new, Group.of(size))


class Text(NamedTuple):
    """Pieces that are divided into pretokens, and the room for their ids."""

    data: Bytes
    offsets: Int64s  # of the pretokens
    bounds: Int64s  # of the pieces
    tokens: Int64s  # by piece: an index into `token_ids`, or NO_TOKEN
    token_ids: Int32s
    ids: MutInt32s  # an item for each byte, and SPARE_INT32S more
    starts: MutInt64s  # where the ids of each piece start, and where the last ones end


@inline
def _tile_end(offsets: Int64s, first: int, total: int) -> int:
    count = min(total - first, TILE_PRETOKENS)
    while count > 1 and offsets[first + count] - offsets[first] > TILE_BYTES:
        count >>= 1
    return first + count


@inline
def _make_keys(slots: Int64s, text: Text, first: int, end: int, keys: MutInt64s) -> int:
    """Prepare the next pretokens before the byte `end`, and return their number."""
    start, count = text.offsets[unsigned(first)], 0
    while count < _KEYS_AT_ONCE and start < end:
        after = text.offsets[unsigned(first + count + 1)]
        low, high = quick_key(text.data, start, after)
        slot = home(slots, low, high)
        prefetch(slots, slot)
        keys[unsigned(_KEY * count + _LOW)], keys[unsigned(_KEY * count + _HIGH)] = low, high
        keys[unsigned(_KEY * count + _SLOT)] = slot
        count, start = count + 1, after
    return count


@inline
def _write_gap(gaps: MutInt64s, gap: int, pretoken: int, place: int) -> None:
    gaps[unsigned(gap + _PRETOKEN)], gaps[unsigned(gap + _PLACE)] = pretoken, place


@inline
def _copy_hits(
    table: Table, lookups: _Lookups, first: int, waiting: int, place: int, gap: int
) -> tuple[int, int]:
    """Each key writes both ids and a gap, and keeps one of the two. This loop is the hot one."""
    keys = lookups.keys
    for i in range(waiting):
        low, high = keys[unsigned(_KEY * i + _LOW)], keys[unsigned(_KEY * i + _HIGH)]
        slot = keys[unsigned(_KEY * i + _SLOT)]
        held = held_ids_of(table.slots, slot, low, high)
        copy_slot(table.fields, slot, lookups.found, place)
        _write_gap(lookups.gaps, gap, first + i, place)
        place, gap = place + held, gap + _GAP * (held == 0)
    return place, gap


@inline
def _look_up(
    table: Table, lookups: _Lookups, text: Text, first: int, end: int, piece: int
) -> tuple[int, int, int]:
    """Return the ends of the found ids and of the gaps, and the next piece to open."""
    place = gap = 0
    while first < end:
        if text.offsets[first] == text.bounds[piece]:
            _write_gap(lookups.gaps, gap, ~piece, place)
            token, piece, gap = text.tokens[piece], piece + 1, gap + _GAP
            if token != NO_TOKEN:
                lookups.found[place] = text.token_ids[token]
                first, place = first + 1, place + 1
                continue
        last_byte = min(text.bounds[piece], text.offsets[end])
        waiting = _make_keys(table.slots, text, first, last_byte, lookups.keys)
        place, gap = _copy_hits(table, lookups, first, waiting, place, gap)
        first += waiting
    return place, gap, piece


@inline
def _bytes_of(text: Text, pretoken: int) -> tuple[int, int]:
    return text.offsets[unsigned(pretoken)], text.offsets[unsigned(pretoken + 1)]


@inline
def _key_gaps(slots: Int64s, text: Text, gaps: MutInt64s, gaps_end: int) -> None:
    for gap in range(0, gaps_end, _GAP):
        pretoken = gaps[unsigned(gap + _PRETOKEN)]
        if pretoken >= 0:
            start, end = _bytes_of(text, pretoken)
            low, high = key_of(text.data, start, end)
            gaps[unsigned(gap + _LOW)], gaps[unsigned(gap + _HIGH)] = low, high
            prefetch(slots, home(slots, low, high))


@inline
def _enter_gaps(
    table: Table, merger: Merger, text: Text, gaps: MutInt64s, gaps_end: int, new: _NewWords
) -> int:
    """Give each gap its slot. Spell the pretokens that are new, and return their number."""
    words = symbols = 0
    for gap in range(0, gaps_end, _GAP):
        pretoken = gaps[unsigned(gap + _PRETOKEN)]
        if pretoken >= 0:
            start, end = _bytes_of(text, pretoken)
            low, high = gaps[unsigned(gap + _LOW)], gaps[unsigned(gap + _HIGH)]
            slot, is_new = enter(table, low, high, text.data, start, end)
            gaps[unsigned(gap + _SLOT)] = slot
            if is_new:
                symbols = _spell_pretoken(merger, text.data, start, end, new.symbols, symbols)
                new.slots[unsigned(words)], new.offsets[unsigned(words + 1)] = slot, symbols
                words += 1
    return words


@inline
def _store_ids(table: Table, new: _NewWords, words: int) -> None:
    for word in range(words):
        start, end = new.id_offsets[word], new.id_offsets[word + 1]
        set_ids(table, new.slots[word], new.ids, start, end - start)


@inline
def _fill_gaps(
    table: Table, lookups: _Lookups, text: Text, found_end: int, gaps_end: int, count: int
) -> int:
    gaps, ids, copied = lookups.gaps, text.ids, signed(0)
    for gap in range(0, gaps_end, _GAP):
        place, pretoken = gaps[unsigned(gap + _PLACE)], gaps[unsigned(gap + _PRETOKEN)]
        count, copied = copy_int32s(ids, count, lookups.found, copied, place - copied), place
        if pretoken >= 0:
            count = append_ids(table, gaps[unsigned(gap + _SLOT)], ids, count)
        else:
            text.starts[~pretoken] = count
    return copy_int32s(ids, count, lookups.found, copied, found_end - copied)


@kernel
def encode_tiles(
    table: Table,
    merger: Merger,
    scratch: Scratch,
    text: Text,
    total: int,
    first: int,
    piece: int,
    count: int,
) -> tuple[int, int, int]:
    """Go on from the pretoken `first` to the pretoken `total`, or to a tile that lacks room.

    Return the last three arguments for the next call.
    """
    offsets, lookups, new = text.offsets, scratch.lookups, scratch.new
    while first < total:
        end = _tile_end(offsets, first, total)
        size = offsets[end] - offsets[first]
        if size > scratch.size or not has_room(table, end - first, size):
            break
        found_end, gaps_end, piece = _look_up(table, lookups, text, first, end, piece)
        _key_gaps(table.slots, text, lookups.gaps, gaps_end)
        words = _enter_gaps(table, merger, text, lookups.gaps, gaps_end, new)
        spelled = Words(new.symbols, new.offsets[: words + 1])
        merge_words(merger.ranks, scratch.group, spelled, new.ids, new.id_offsets)
        _store_ids(table, new, words)
        first, count = end, _fill_gaps(table, lookups, text, found_end, gaps_end, count)
    text.starts[piece] = count
    return first, piece, count
