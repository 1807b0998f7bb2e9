"""Normalises text to NFC or NFKC, as Unicode 9.0 and so Hugging Face define them.

Nearly all text is normal already. A kernel finds the few stretches that may not be, each a
character and those that join it, and `unicodedata` normalises each distinct stretch.

Python's Unicode grows with each release, but an assigned character's normalisation never changes.
So any Python gives the result of 9.0 as long as it is shown only characters of 9.0. All others stay
as they are, and nothing combines or changes places across one.
"""

import functools
import unicodedata
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ray_bpe.jit import Bytes, Int64s, MutInt64s, inline, kernel
from ray_bpe.kernels.bits import STRIDE, trailing_zeros, unsigned
from ray_bpe.kernels.intrinsics import range_mask
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.tally import Tally
from ray_bpe.kernels.utf8 import code_point_at, previous_start
from ray_bpe.pretokenize.pieces import TEXT, Pieces

# These hold every character of 9.0 that decomposes, composes or has a combining class. To be fewer,
# they also bridge some assigned characters that do none of these.
_RANGES = """
3C-374 37A-37E 384-38A 38C 38E-3A1 3A5-4F9 587 591-5C7 5D0-5EA 5F2 610-6ED 711-74A 7EB-7F3 816-82D
859-85B 8D4-95F 9A1-9A2 9AF 9BC-9BE 9C7 9CB-9CD 9D7 9DC-9DD 9DF A16-A1C A2B A32-A33 A36 A38 A3C A4D
A59-A5B A5E ABC ACD B21-B22 B3C-B3E B47-B48 B4B-B4D B56-B57 B5C-B5D B92-B94 BBE BC6-BC7 BCA-BCD BD7
C46-C48 C4D C55-C56 CBC-CC2 CC6-CC8 CCA-CCD CD5-CD6 D3E D46-D47 D4A-D4D D57 DCA DCF DD9-DDF E33-E3A
E48-E4B EB3-EB9 EC8-ECB EDC-EDD F0C-F43 F4C-F69 F71-F93 F9C-FB9 FC6 1025-108D 10FC-11C2 135D-135F
1714 1734 17D2-17DD 18A9 1939-193B 1A17-1A18 1A60-1A7C 1A7F 1AB0-1ABD 1B05-1B44 1B6B-1B73 1BAA-1BF3
1C37 1CD0-1CF9 1D2C-1DF5 1DFB-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D
1F80-1FB4 1FB6-1FC4 1FC6-1FD3 1FD6-1FDB 1FDD-1FEF 1FF2-1FF4 1FF6-1FFE 2000-205F 2070-2071 2074-208E
2090-209C 20A8 20D0-20F0 2100-2189 2190-232A 2460-2ADD 2C7C-2CF1 2D6F 2D7F 2DE0-2DFF 2E9F-2EF3
2F00-2FD5 3000-303A 3046-3094 3099-30FF 3131-318E 3192-319F 3200-321E 3220-32FE 3300-33FF A66F-A6F1
A770 A7F8-A806 A8C4 A8E0-A953 A9B3-A9C0 AAB0-AAC1 AAF6 AB5C-AB5F ABED AC00-D7A3 F900-FA6D FA70-FAD9
FB00-FB06 FB13-FB17 FB1D-FB36 FB38-FB3C FB3E FB40-FB41 FB43-FB44 FB46-FBB1 FBD3-FD8F FD92-FDC7
FDF0-FE19 FE20-FE52 FE54-FE66 FE68-FE6B FE70-FE74 FE76-FEFC FF01-FFBE FFC2-FFC7 FFCA-FFCF FFD2-FFD7
FFDA-FFDC FFE0-FFE6 FFE8-FFEE 101FD 102E0 10376-1037A 10A0D-10A0F 10A38-10A3A 10A3F 10AE5-10AE6
11046 1107F-110BA 11100-11134 11173 111C0-111CA 11235-11236 112E9-112EA 1133C-1133E 11347
1134B-1134D 11357 11366-1136C 11370-11374 11442-11446 114B0-114C3 115AF 115B8-115C0 1163F
116B6-116B7 1172B 11C3F 16AF0-16AF4 16B30-16B36 1BC9E 1D157-1D1C0 1D242-1D244 1D400-1D454
1D456-1D49C 1D49E-1D49F 1D4A2 1D4A5-1D4A6 1D4A9-1D4AC 1D4AE-1D4B9 1D4BB 1D4BD-1D4C3 1D4C5-1D505
1D507-1D50A 1D50D-1D514 1D516-1D51C 1D51E-1D539 1D53B-1D53E 1D540-1D544 1D546 1D54A-1D550
1D552-1D6A5 1D6A8-1D7CB 1D7CE-1D7FF 1E000-1E006 1E008-1E018 1E01B-1E021 1E023-1E024 1E026-1E02A
1E8D0-1E8D6 1E944-1E94A 1EE00-1EE03 1EE05-1EE1F 1EE21-1EE22 1EE24 1EE27 1EE29-1EE32 1EE34-1EE37
1EE39 1EE3B 1EE42 1EE47 1EE49 1EE4B 1EE4D-1EE4F 1EE51-1EE52 1EE54 1EE57 1EE59 1EE5B 1EE5D 1EE5F
1EE61-1EE62 1EE64 1EE67-1EE6A 1EE6C-1EE72 1EE74-1EE77 1EE79-1EE7C 1EE7E 1EE80-1EE89 1EE8B-1EE9B
1EEA1-1EEA3 1EEA5-1EEA9 1EEAB-1EEBB 1F100-1F16B 1F190 1F200-1F202 1F210-1F23B 1F240-1F248
1F250-1F251 2F800-2FA1D
"""


_Form = Literal["NFC", "NFKC"]
_FORMS: dict[str, _Form] = {"nfc": "NFC", "nfkc": "NFKC"}

# Each character has one of these roles, or else it is a mark that stays as it is when marks are in
# order. Such a mark's role is its combining class, from 1 to 240.
_INERT = 0  # it takes no part in normalising
_BASE = 253  # it stays as it is, unless what follows joins it
_CHANGES = 254  # it is replaced, whatever came before
_JOINS = 255  # it may combine with what came before, or is replaced by something that may

_HANGUL_VOWELS_AND_FINALS = (*range(0x1161, 0x1176), *range(0x11A8, 0x11C3))


class Normalizer:
    unicode_version = "9.0"

    def __init__(self, name: str) -> None:
        self._form = _FORMS[name]
        self._roles = _roles(self._form)

    def normalize(self, pieces: Pieces) -> Pieces:
        """Normalise each piece of text. If all are normal, the result is `pieces` itself."""
        data, offsets = pieces.strings
        edges = np.empty(pieces.strings.total_bytes + 2, np.int64)
        edges = edges[: _find_stretches(data, offsets, pieces.kinds, self._roles, edges)]
        if len(edges) == 2:
            return pieces
        distinct = Tally()
        entries = distinct.enter(data, edges[1:-1:2].copy(), edges[2::2].copy())
        before = distinct.strings().to_list()
        after = [unicodedata.normalize(self._form, text.decode()).encode() for text in before]
        if after == before:
            return pieces
        stretches = np.arange(1, len(edges) - 1, 2)
        normal = Strings(data, edges).replace(stretches, Strings.of(after), entries.astype(int))
        # No piece ends within a stretch, so its end moves as far as the last edge before it.
        moves = (normal.offsets - edges)[np.searchsorted(edges, offsets, "right") - 1]
        return pieces.with_strings(Strings(normal.data, offsets + moves))

    def normalize_text(self, text: str) -> str:
        return self.normalize(Pieces.of_text(text)).strings.joined().tobytes().decode()

    def may_change(self, codes: Int64s) -> NDArray[np.bool_]:
        """Tell which characters may be replaced or moved, or may change the one before them."""
        return np.isin(self._roles[codes], (_INERT, _BASE), invert=True)

    @property
    def products(self) -> frozenset[str]:
        """Normalising can bring these characters into a text that lacked them."""
        return _products(self._form)


def normalizable_codes() -> list[int]:
    ranges = ([int(edge, 16) for edge in item.split("-")] for item in _RANGES.split())
    return [code for edges in ranges for code in range(edges[0], edges[-1] + 1)]


@functools.cache
def _roles(form: _Form) -> Bytes:
    characters = list(map(chr, normalizable_codes()))
    composing = set(map(chr, _HANGUL_VOWELS_AND_FINALS))
    for character in characters:
        parts = unicodedata.decomposition(character).split()
        if len(parts) == 2 and "<" not in parts[0] and unicodedata.is_normalized("NFC", character):
            composing.add(chr(int(parts[1], 16)))

    def role(character: str) -> int:
        if character in composing:
            return _JOINS
        if unicodedata.is_normalized(form, character):
            return unicodedata.combining(character) or _BASE
        first = unicodedata.normalize("NFD" if form == "NFC" else "NFKD", character)[0]
        return _JOINS if first in composing or unicodedata.combining(first) else _CHANGES

    roles = np.full(0x110000, _INERT, np.uint8)
    roles[normalizable_codes()] = list(map(role, characters))
    return roles


@functools.cache
def _products(form: _Form) -> frozenset[str]:
    characters = list(map(chr, normalizable_codes()))
    changed = (c for c in characters if not unicodedata.is_normalized(form, c))
    replacements = "".join(unicodedata.normalize(form, c) for c in changed)
    # Reordering and composing involve no ASCII result, so all else is simply taken to be possible.
    return frozenset(replacements).union(c for c in characters if not c.isascii())


@inline
def _skip_ascii(data: Bytes, position: int, end: int) -> int:
    """Pass over ASCII a stride at a time. The result may be past the end."""
    while position < end and position + STRIDE <= len(data):
        beyond_ascii = range_mask(data, position, 0x80, 0xFF)
        if beyond_ascii:
            position += trailing_zeros(beyond_ascii)
            break
        position += STRIDE
    return position


@inline
def _role_at(data: Bytes, position: int, roles: Bytes) -> tuple[int, int]:
    """Return a character's role and its end."""
    code, end = code_point_at(data, position)
    return roles[unsigned(code)], end


@inline
def _joins(role: int) -> bool:
    return role == _JOINS or _INERT < role < _BASE


@inline
def _next_suspect(data: Bytes, position: int, end: int, roles: Bytes) -> int:
    """This is Unicode's quick check: find a character that fails it, or return at least `end`."""
    last_class = 0
    while position < end:
        if data[unsigned(position)] < 0x80:
            position, last_class = _skip_ascii(data, position + 1, end), 0
            continue
        role, after = _role_at(data, position, roles)
        if role > _BASE or _INERT < role < last_class:
            break
        position, last_class = after, 0 if role == _BASE else role
    return position


@inline
def _stretch_around(
    data: Bytes, suspect: int, start: int, end: int, roles: Bytes
) -> tuple[int, int]:
    """Widen a character to a stretch that normalises alone as it does within the text."""
    role, last = _role_at(data, suspect, roles)
    first = suspect
    while first > start and _joins(role):
        before = previous_start(data, first)
        role = _role_at(data, before, roles)[0]
        if role != _INERT:
            first = before
    while last < end:
        role, after = _role_at(data, last, roles)
        if not _joins(role):
            break
        last = after
    return first, last


@kernel
def _find_stretches(
    data: Bytes, offsets: Int64s, kinds: Int64s, roles: Bytes, edges: MutInt64s
) -> int:
    """Write the text's start, each stretch's start and end, and the text's end. Count them.

    A stretch has at least two bytes, so there is no more than one edge for each byte.
    """
    edges[0], count = offsets[0], 1
    for piece in range(len(kinds)):
        position, end = offsets[piece], offsets[piece + 1]
        while kinds[piece] == TEXT and position < end:
            suspect = _next_suspect(data, position, end, roles)
            if suspect >= end:
                break
            edges[count], position = _stretch_around(data, suspect, position, end, roles)
            edges[count + 1] = position
            count += 2
    edges[count] = offsets[-1]
    return count + 1
