"""This module plans how steps run: neighbours that compile share one table, where they fit."""

import contextlib
import functools
import pickle
import zlib
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from ray_bpe.kernels.cache import cached_bytes
from ray_bpe.kernels.jit import Int64s, MutInt64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.backtracking import SlowStep
from ray_bpe.pretokenize.compiler import scanner
from ray_bpe.pretokenize.compiler.choices import machine_of
from ray_bpe.pretokenize.compiler.folding import fold
from ray_bpe.pretokenize.compiler.machine import Machine
from ray_bpe.pretokenize.compiler.parser import UnsupportedError
from ray_bpe.pretokenize.scanner import NO_SPACE
from ray_bpe.pretokenize.syntax import compile_pattern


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
