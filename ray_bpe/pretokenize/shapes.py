"""SentencePiece's rules for which texts may be pieces, as arithmetic on one integer a text.

That integer is the text's shape, and the shape of two texts end to end follows from their own. A
text that breaks these rules breaks them within any longer text too. So two characters that break
them are a place to divide words, and a pair of symbols that breaks them need never be hot.

    bits   0 to 7         8 to 15       16 to 19     20 and up
           first script   last script   four flags   the number of characters
"""

from typing import Any

# In place of a script: one that leaves the current script as it is, and one that joins any.
NO_SCRIPT, ANY_SCRIPT = range(2)
# A space that must come first, or last; one that does not; anything that such a one may not join.
LEADS, TRAILS, _MISPLACED, SOLID, CHARACTER = (1 << bit for bit in range(16, 21))
_FLAGS = LEADS | TRAILS | _MISPLACED | SOLID
BARRED = CHARACTER << 16  # more characters than any limit


def shape_of(script: Any, flags: Any) -> Any:
    """Return the shape of one character, or of each in an array."""
    return CHARACTER | flags | script << 8 | script


def largest_shape(characters: int) -> int:
    return (characters + 1) * CHARACTER - 1


def joined(left: Any, right: Any) -> Any:
    """This serves integers, arrays and kernels alike, so it has no branch."""
    before, after = left >> 8 & 0xFF, right & 0xFF
    first = (left & 0xFF) + ((left & 0xFF) == NO_SCRIPT) * after
    last = (right >> 8 & 0xFF) + ((right >> 8 & 0xFF) == NO_SCRIPT) * before
    flags = (left | right) & _FLAGS | ((right & LEADS | left & TRAILS) != 0) * _MISPLACED
    clashes = (before > ANY_SCRIPT) & (after > ANY_SCRIPT) & (before != after)
    is_barred = clashes | ((flags & (_MISPLACED | SOLID)) == _MISPLACED | SOLID)
    characters = (left & -CHARACTER) + (right & -CHARACTER)
    return characters + is_barred * BARRED + flags + (last << 8) + first
