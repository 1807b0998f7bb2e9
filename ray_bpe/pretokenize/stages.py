"""This module plans how steps run: neighbours that compile share one table, where they fit.

This module runs a step that does not compile through `regex`, within a time limit.
"""

import contextlib
import functools
import pickle
import time
import zlib
from array import array
from itertools import chain
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from ray_bpe.errors import ConfigError
from ray_bpe.jit import Int64s, MutInt64s
from ray_bpe.jit.cache import cached_bytes
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.compiler import scanner
from ray_bpe.pretokenize.compiler.choices import machine_of
from ray_bpe.pretokenize.compiler.machine import Machine, fold
from ray_bpe.pretokenize.compiler.parser import UnsupportedError
from ray_bpe.pretokenize.pieces import TEXT
from ray_bpe.pretokenize.scanner import NO_SPACE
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


class CompiledSteps(NamedTuple):
    tables: scanner.Tables
    cuts: NDArray[np.bool_]  # see `Machine.cuts`

    @staticmethod
    def of(machine: Machine) -> "CompiledSteps":
        return CompiledSteps(scanner.pack(machine), machine.cuts())

    def scan(self, strings: Strings, kinds: Int64s, space: MutInt64s = NO_SPACE) -> Strings:
        return scanner.scan(strings, kinds, self.tables, space)


Stage = CompiledSteps | SlowStep


@functools.lru_cache(maxsize=16)
def stages_of(steps: tuple[str, ...]) -> list[Stage]:
    """Building takes longer than training on a small corpus, so it is kept beside the kernels."""
    for step in steps:
        compile_pattern(step)
    name = f"steps-{regex.__version__}-{np.__version__}"
    stored = cached_bytes(name, lambda: zlib.compress(pickle.dumps(build_stages(steps)), 1))
    stages: list[Stage] = pickle.loads(zlib.decompress(stored))
    return stages


def build_stages(steps: tuple[str, ...]) -> list[Stage]:
    stages: list[Stage] = []
    last: Machine | None = None
    for step in steps:
        try:
            machine = machine_of(step)
            stages.append(CompiledSteps.of(machine))
        except UnsupportedError as reason:
            stages.append(SlowStep(step, str(reason)))
            last = None
            continue
        if last is not None:
            with contextlib.suppress(UnsupportedError):
                both = fold(last, machine)
                stages[-2:], machine = [CompiledSteps.of(both)], both
        last = machine
    return stages


def run_stages(
    stages: list[Stage], strings: Strings, kinds: Int64s, space: MutInt64s = NO_SPACE
) -> Strings:
    for stage in stages[:-1]:
        bounds, strings = strings.offsets, stage.scan(strings, kinds)
        kinds = np.repeat(kinds, np.diff(np.searchsorted(strings.offsets, bounds)))
    return stages[-1].scan(strings, kinds, space) if stages else strings
