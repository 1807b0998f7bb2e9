"""A stage divides pieces by one or more steps. Here is what all share, and the slowest kind.

A stage's `scan` takes valid UTF-8 in pieces that are not empty, and divides those of the kind TEXT.
It may write the new offsets in `space`, since new pages cost as much as the scan. The fast kinds,
in `masks` and `compiler.scanner`, are imported only by a recipe that runs on them.
"""

import time
from array import array
from itertools import chain

import numpy as np

from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s, MutInt64s, inline
from ray_bpe.kernels.bits import STRIDE, Mask, count_ones, signed, unsigned
from ray_bpe.kernels.intrinsics import put_eight
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.syntax import compile_pattern

SPARE_OFFSETS = 8  # how many `append_starts` may write past the true ones
NO_SPACE = np.empty(0, np.int64)
# Eight places for each byte, of which the first name its set bits.
_SET_BITS = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8
).ravel()

# A `SlowStep` may take this much of its thread's time for a batch, and more for each character that
# is done. A sound pattern needs a fiftieth of that. A search may also read all that is left.
TIMEOUT_SECONDS = 5.0
_SECONDS_PER_CHARACTER_DONE = 50e-6
_SECONDS_PER_CHARACTER_LEFT = 0.2e-6


def room_for_offsets(strings: Strings, space: MutInt64s) -> MutInt64s:
    """Return `space` if a scanner's offsets are sure to fit it, and else a new array."""
    needed = strings.total_bytes + 1 + SPARE_OFFSETS
    return space if needed <= len(space) else np.empty(needed, np.int64)


@inline
def append_starts(offsets: MutInt64s, count: int, origin: int, starts: Mask) -> int:
    """Append a stride's starts. Writing a few too many takes no branch."""
    for first in range(0, STRIDE, 8):
        byte = signed(starts >> unsigned(first)) & 0xFF
        put_eight(offsets, count, _SET_BITS, 8 * byte, origin + first)
        count += count_ones(unsigned(byte))
    return count


class SlowStep:
    """A step that does not compile runs through `regex`, within a time limit."""

    def __init__(self, step: str, reason: str) -> None:
        self.step, self.reason = step, reason  # the reason completes "the pattern has ..."
        self._pattern = compile_pattern(step)

    def scan(self, strings: Strings, kinds: Int64s, _space: object) -> Strings:
        deadline = time.thread_time() + TIMEOUT_SECONDS
        # Edges are found in characters. The end of the text counts as the start of one more.
        starts = np.flatnonzero(np.append(strings.joined() & 0xC0 != 0x80, True))
        is_edge, done = np.zeros(len(starts), np.bool_), 0
        for piece, kind in zip(strings.to_list(), kinds.tolist(), strict=True):
            text = piece.decode()
            is_edge[done:][self._edges(text, deadline) if kind == TEXT else 0] = True
            done += len(text)
            deadline += _SECONDS_PER_CHARACTER_DONE * len(text)
        is_edge[done] = True
        return Strings(strings.data, strings.offsets[0] + starts[is_edge])

    def _edges(self, text: str, deadline: float) -> Int64s:
        """Return where matches start and end, in characters.

        The library's timeout counts the time of all threads, so it only prompts a look at our own.
        """
        edges, timeout = array("q", [0]), TIMEOUT_SECONDS
        deadline += _SECONDS_PER_CHARACTER_LEFT * len(text)
        while time.thread_time() < deadline + _SECONDS_PER_CHARACTER_DONE * edges[-1]:
            matches = self._pattern.finditer(text, edges[-1], timeout=timeout)
            try:
                edges.extend(chain.from_iterable(match.span() for match in matches))
            except TimeoutError:
                timeout *= 1.5
            else:
                return np.frombuffer(edges, np.int64)
        raise ConfigError(
            f"the pattern {self.step!r} backtracks too much to finish, at the text "
            f"{text[edges[-1] : edges[-1] + 40]!r}: make its repeats possessive, as in `x++`, or "
            f"rewrite it so that it compiles (it has {self.reason})"
        )
