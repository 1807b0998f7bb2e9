"""Puts a space before text that lacks one, as Hugging Face's pre-tokenizers can."""

import numpy as np

from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import SPECIAL, TEXT, Pieces

_SPACE = ord(" ")


def with_prefix_spaces(pieces: Pieces, scheme: str, continues: bool) -> Pieces:
    """`scheme` is `Recipe.prefix_space`. With `continues`, the first piece follows a cut."""
    data, offsets = pieces.strings
    starts = offsets[:-1]
    lacks = (pieces.kinds == TEXT) & (data[starts] != _SPACE)
    if scheme == "first":
        begins = np.isin(starts, pieces.documents)
        begins[1:] |= pieces.kinds[:-1] == SPECIAL
        lacks &= begins
    lacks[: int(continues)] = False
    if not lacks.any():
        return pieces
    spaced = np.insert(pieces.strings.joined(), starts[lacks] - offsets[0], _SPACE)
    return pieces.with_strings(Strings(spaced, offsets - offsets[0] + np.append(0, lacks.cumsum())))
