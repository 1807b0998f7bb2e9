"""This module runs a step that does not compile through `regex`, within a time limit."""

import time
from array import array
from itertools import chain

import numpy as np

from ray_bpe.errors import ConfigError
from ray_bpe.kernels.jit import Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.syntax import compile_pattern

# A batch may take this much of its thread's time, and more for each character that is done. A sound
# pattern needs a fiftieth of that. A search for the next match may also read all that is left.
PATIENCE_SECONDS = 5.0
_SECONDS_PER_CHARACTER_DONE = 50e-6
_SECONDS_PER_CHARACTER_LEFT = 0.2e-6


class SlowStep:
    def __init__(self, step: str, reason: str) -> None:
        self.step, self.reason = step, reason  # the reason completes "the pattern has ..."
        self._pattern = compile_pattern(step)

    def scan(self, strings: Strings, kinds: Int64s, _space: object = None) -> Strings:
        deadline = time.thread_time() + PATIENCE_SECONDS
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
        edges, timeout = array("q", [0]), PATIENCE_SECONDS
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
