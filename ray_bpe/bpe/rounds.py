"""The merges that a `Learner` asks for: stored ones first, and then new ones, which are stored."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from ray_bpe.bpe.coordinator_server import CoordinatorServer
from ray_bpe.bpe.core.bounds import CoordinatorBounds
from ray_bpe.bpe.core.coordinator import RoundStats
from ray_bpe.bpe.core.history import NO_LENGTH_CAP, NO_TURNS, Request
from ray_bpe.bpe.supervisor import ShardSupervisor
from ray_bpe.jit import Int64s
from ray_bpe.logs import log, plural
from ray_bpe.runtime.progress import Progress
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.words import NO_MERGES, Merges

VERSION = 1


class _StoredMerges(msgspec.Struct, omit_defaults=True):
    rows: bytes  # left, right, result and count, as little-endian 64-bit integers
    sha256: str  # of the rows and then the turns
    turns: bytes = b""  # such integers too


class Known(NamedTuple):
    merges: Merges = NO_MERGES
    turns: Int64s = NO_TURNS  # with parity, the log of whose turn each step was


class Rounds:
    def __init__(
        self,
        supervisor: ShardSupervisor,
        bounds: CoordinatorBounds,
        checkpoint: Location | None,
        fingerprint: str,
        progress: Progress,
    ) -> None:
        """`fingerprint` is of all that the sequence of merges depends on."""
        self.stats: list[RoundStats] = []
        self._supervisor, self._bounds, self._progress = supervisor, bounds, progress
        self._checkpoint, self._fingerprint = checkpoint, fingerprint
        self._known: dict[str, Known] = {}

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
            self._known[key] = read_merges(file) if file else Known()
            if (resumed := len(self._known[key].merges)) > len(so_far):
                log.info("Resuming: %s learned already.", plural(resumed, "merge"))
        known, turns = self._known[key]
        if len(known) <= len(so_far) or not np.array_equal(known[: len(so_far)], so_far):
            rules = replace(request.rules, bounds=self._bounds)
            request = replace(request, rules=rules, turns=turns)
            merges, stats, turns = self._supervisor.call(CoordinatorServer.round, request)
            self.stats.append(stats)
            known = np.concatenate([so_far, merges])
            self._known[key] = Known(known, turns)
            if file:
                consequence = "This round's merges are not stored, and the run goes on"
                self._progress.writer.write(file, _rendered(self._known[key]), consequence)
        self._progress.update(request.spellings.size + len(known) - len(so_far))
        return known[len(so_far) :]

    def turns(self) -> Int64s:
        return np.concatenate([NO_TURNS, *(known.turns for known in self._known.values())])


def read_merges(file: Location) -> Known:
    found = versioned.read_if_sound(file, "merges", VERSION, _StoredMerges)
    if found is None:
        return Known()
    if hashlib.sha256(found.rows + found.turns).hexdigest() != found.sha256:
        log.warning("%s is damaged: its merges are learned again.", file)
        return Known()
    rows, turns = (np.frombuffer(data, "<i8") for data in (found.rows, found.turns))
    return Known(rows.reshape(-1, 4), turns)


def _rendered(learned: Known) -> bytes:
    rows, turns = (np.ascontiguousarray(array, "<i8").ravel().view(np.uint8) for array in learned)
    (digest := hashlib.sha256(rows.data)).update(turns.data)
    # `dump` would copy the rows four times, and a million merges take 32 MB.
    body = {"rows": rows.data, "sha256": digest.hexdigest(), "turns": turns.data}
    return msgspec.json.encode(msgspec.json.decode(versioned.dump("merges", VERSION, {})) | body)
