"""Which texts SentencePiece's options allow as pieces, and so where training divides its words.

Here, as in all of training, its `▁` is spelled as a space.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ray_bpe.jit import Bytes, Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.kernels.utf8 import characters_of
from ray_bpe.pretokenize import shapes
from ray_bpe.pretokenize.classes import CODE_POINTS
from ray_bpe.pretokenize.scripts import script_ranges
from ray_bpe.settings.sentencepiece import SentencePiece

# One ends a sentence, and counts as no character. The other stands for a reserved spelling.
SENTENCE_END, BOUNDARY = 0x00, 0x1F
HOLE = 0x2585  # SentencePiece drops a sentence that has it
# The classes of characters. Each further script is one more.
_INHERITED, _DIGIT, _COMMON, _SPACE, _UNMERGED, _FIRST_SCRIPT = range(6)


@functools.cache
def piece_classes() -> Bytes:
    """Return the class of each code point."""
    classes = np.full(CODE_POINTS, _COMMON, np.uint8)
    for number, (name, ranges) in enumerate(script_ranges(), _FIRST_SCRIPT):
        for codes in ranges:
            classes[codes] = _INHERITED if name == "Inherited" else number
    classes[0x30:0x3A] = classes[0xFF10:0xFF1A] = _DIGIT
    classes[ord(" ")], classes[[SENTENCE_END, BOUNDARY, HOLE]] = _SPACE, _UNMERGED
    return classes


def class_shapes(options: SentencePiece) -> Int64s:
    scripts = np.arange(256)
    scripts[[_INHERITED, _SPACE]] = shapes.NO_SCRIPT
    scripts[_DIGIT] = _COMMON if options.split_by_number else shapes.ANY_SCRIPT
    flags = np.full(256, shapes.SOLID)
    if options.split_by_whitespace:
        flags[_SPACE] = shapes.TRAILS if options.treat_whitespace_as_suffix else shapes.LEADS
        flags[_SPACE] |= shapes.SOLID * (not options.allow_whitespace_only_pieces)
    found: Int64s = shapes.shape_of(scripts * options.split_by_unicode_script, flags)
    found[[_UNMERGED, _DIGIT] if options.split_digits else _UNMERGED] = shapes.BARRED
    return found


def shapes_of(texts: Sequence[bytes], options: SentencePiece) -> Int64s:
    """Each text is valid UTF-8, and none is empty."""
    joined = Strings.of(texts)
    codes, offsets = characters_of(joined.data.tobytes())
    each = class_shapes(options)[piece_classes()[codes]]
    edges = np.searchsorted(offsets, joined.offsets)
    found, lengths = each[edges[:-1]], np.diff(edges)
    for place in range(1, min(lengths.max(initial=0), options.max_sentencepiece_length + 1)):
        longer = np.flatnonzero(lengths > place)
        found[longer] = shapes.joined(found[longer], each[edges[longer] + place])
    return found


def has_stray_space(options: SentencePiece, token: bytes) -> bool:
    """Where pieces may span words, `a▁` is no piece though `a▁b` is. So this rule has no shape."""
    if options.allow_whitespace_only_pieces and not token.strip(b" "):
        return False
    return token[0 if options.treat_whitespace_as_suffix else -1] == ord(" ")
