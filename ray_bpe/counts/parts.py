"""Parts: records of which bytes of which files some count files cover, and the gaps between them.

Text is divided at the first cut after each offset, and a Parquet file at the first row group. So
byte ranges that tile a file count it exactly once, whichever plans they came from.
"""

import bisect
import functools
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.files import CountFile
from ray_bpe.errors import FormatError
from ray_bpe.settings.inputs import OnInvalid
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location

VERSION = 2
RECORD_PREFIX = "_part-"

FileVersion = tuple[str, int, str]  # URL, size and stamp


class Covered(NamedTuple):
    """A segment as a part names it, with no reference to the plan that it came from."""

    file: FileVersion
    start: int
    end: int
    excerpt: tuple[int, int] | None

    @staticmethod
    def of(segment: Segment) -> "Covered":
        return Covered(segment.file.version, segment.start, segment.end, segment.excerpt)


class Part(msgspec.Struct, frozen=True):
    """The counts of whole splits. It exists once its record does, which is written last.

    The record is named by a digest of itself, which guards it against damage.
    """

    segments: tuple[Covered, ...]
    totals: Totals
    on_invalid: OnInvalid
    files: tuple[CountFile, ...]
    nonce: str = msgspec.field(default_factory=lambda: os.urandom(8).hex())

    @property
    def name(self) -> str:
        return f"{RECORD_PREFIX}{versioned.fingerprint(self)}.json"

    @property
    def stored_bytes(self) -> int:
        return sum(segment.end - segment.start for segment in self.segments)

    def serves(self, on_invalid: OnInvalid) -> bool:
        """Clean text gives the same counts, whatever was to be done about bad text."""
        return self.totals.first_problem is None or self.on_invalid == on_invalid

    def write(self, folder: Location) -> None:
        (folder / self.name).write(versioned.dump("part", VERSION, self))

    @staticmethod
    def read(location: Location) -> "Part":
        part = versioned.parse("part", VERSION, location.read(), Part, location)
        if part.name != location.name:
            raise FormatError(f"{location} is damaged: it does not match its name")
        return part


class Coverage:
    """The gaps that no part covers yet. A file that is listed twice has each gap twice."""

    def __init__(self, wanted: list[Segment]) -> None:
        self._wanted, self._is_bare = wanted, True  # which it is until a part is claimed

    @functools.cached_property
    def _gaps(self) -> dict[Hashable, list[Segment]]:
        gaps = defaultdict[Hashable, list[Segment]](list)
        for segment in self._wanted:
            bisect.insort(gaps[_key(Covered.of(segment))], segment, key=_start)
        return gaps

    def claim(self, segments: Sequence[Covered]) -> bool:
        """Take a part's segments out of the gaps, if every one of them lies within a gap."""
        changed = {key: self._gaps.get(key, []).copy() for key in set(map(_key, segments))}
        if fits := all(_take_out(changed[_key(segment)], segment) for segment in segments):
            self._gaps.update(changed)
            self._is_bare = False
        return fits

    def gaps(self) -> list[Segment]:
        if self._is_bare:
            return self._wanted
        return [gap for gaps in self._gaps.values() for gap in gaps]


def _key(segment: Covered) -> Hashable:
    """An excerpt is measured from its segment's start, so only the very same one stands for it."""
    return segment if segment.excerpt else segment.file


def _start(segment: Segment) -> int:
    return segment.start


def _take_out(gaps: list[Segment], taken: Covered) -> bool:
    for index in reversed(range(bisect.bisect_right(gaps, taken.start, key=_start))):
        if taken.end <= gaps[index].end:
            gap = gaps.pop(index)
            for rest in (gap._replace(end=taken.start), gap._replace(start=taken.end)):
                if rest.start < rest.end:
                    bisect.insort(gaps, rest, key=_start)
            return True
    return False
