"""This module supplies a `Learner` with stored merges, and then with new ones, which it stores."""

import functools
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.core.coordinator import Round, RoundStats
from ray_bpe.bpe.core.history import NO_LENGTH_CAP, Request
from ray_bpe.bpe.supervisor import ShardSupervisor
from ray_bpe.counts.store import read_if_sound
from ray_bpe.errors import PassingStorageError
from ray_bpe.jit import Int64s
from ray_bpe.logs import plural
from ray_bpe.runtime.pool import patiently
from ray_bpe.runtime.progress import Progress
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.words import NO_MERGES, Merges

log = logging.getLogger(__name__)

VERSION = 1


class _StoredMerges(msgspec.Struct, omit_defaults=True):
    rows: bytes  # left, right, result and count, as little-endian 64-bit integers
    sha256: str  # of the rows and then the turns
    turns: bytes = b""  # such integers too


class Ledger(NamedTuple):
    merges: Merges = NO_MERGES
    turns: Int64s = np.empty(0, np.int64)  # with parity, the log of whose turn each step was


class StoredRounds(NamedTuple):
    checkpoint: Location | None
    fingerprint: str  # of all that the sequence of merges depends on


class Rounds:
    def __init__(
        self,
        supervisor: ShardSupervisor,
        bounds: CoordinatorBounds,
        stored: StoredRounds,
        progress: Progress,
    ) -> None:
        self.stats: list[RoundStats] = []
        self._supervisor, self._bounds, self._progress = supervisor, bounds, progress
        self._checkpoint, self._fingerprint = stored
        self._known: dict[str, Ledger] = {}

    @functools.cached_property
    def characters(self) -> Mapping[int, int]:
        code_points, counts = self._supervisor.call(CoordinatorServer.character_counts)
        return dict(zip(code_points.tolist(), counts.tolist(), strict=True))

    def next_merges(self, request: Request) -> Merges:
        so_far = request.history.merges
        # After byte fallback bars some characters, the merges are another sequence.
        barred = np.flatnonzero(request.history.lengths > NO_LENGTH_CAP).tolist()
        key = versioned.fingerprint(self._fingerprint, barred)
        file = self._checkpoint and self._checkpoint / "merges" / f"{key}.json"
        if key not in self._known:
            self._known[key] = patiently(lambda: _read_ledger(file)) if file else Ledger()
            if (resumed := len(self._known[key].merges)) > len(so_far):
                log.info("Resuming: %s learned already.", plural(resumed, "merge"))
        known, turns = self._known[key]
        if len(known) <= len(so_far) or not np.array_equal(known[: len(so_far)], so_far):
            bounded = replace(request, rules=replace(request.rules, bounds=self._bounds))
            (merges, stats), turns = self._round(bounded, turns)
            self.stats.append(stats)
            known = np.concatenate([so_far, merges])
            self._known[key] = Ledger(known, turns)
            if file:
                _write_ledger(file, self._known[key])
        self._progress.update(len(request.spellings) + len(known) - len(so_far))
        return known[len(so_far) :]

    def _round(self, request: Request, turns: Int64s) -> tuple[Round, Int64s]:
        return self._supervisor.call(CoordinatorServer.round, request), turns


def read_merges(file: Location) -> Merges:
    return _read_ledger(file).merges


def _read_ledger(file: Location) -> Ledger:
    found = read_if_sound(file, "merges", VERSION, _StoredMerges)
    if found is None:
        return Ledger()
    if hashlib.sha256(found.rows + found.turns).hexdigest() != found.sha256:
        log.warning("%s is damaged: its merges are learned again.", file)
        return Ledger()
    return Ledger(
        np.frombuffer(found.rows, "<i8").reshape(-1, 4), np.frombuffer(found.turns, "<i8")
    )


def _write_ledger(file: Location, ledger: Ledger) -> None:
    rows, turns = (array.astype("<i8").tobytes() for array in ledger)
    body = _StoredMerges(rows, hashlib.sha256(rows + turns).hexdigest(), turns)
    try:
        file.write(versioned.dump("merges", VERSION, body))
    except PassingStorageError as error:
        log.warning("This round's merges are not stored, and the run goes on: %s.", error)
