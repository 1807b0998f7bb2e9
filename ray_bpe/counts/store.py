"""This module reads and writes `_counts.json`, the list of count files that `count` writes last.

This module keeps the counts in the folder of a checkpoint, or of `ray-bpe count`.

    _status.json                          the run's phase and progress
    _counts.json                          `count` writes it last: the files of each source
    counts/NAME-SETTINGS/_source.json     the files and settings of the latest run
    counts/NAME-SETTINGS/_part-*.json     which bytes of which files some counts cover
    counts/NAME-SETTINGS/part-*.parquet   the counts
    merges/FINGERPRINT.json               the merges so far

SETTINGS is a digest of all that decides the pretokens of clean text, so counts with other settings
never mix in. Tools that read a folder of Parquet pass over names with "_".
"""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec

from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.parts import RECORD_PREFIX, FileVersion, Part
from ray_bpe.errors import FormatError, MissingFileError
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location

log = logging.getLogger(__name__)

T = TypeVar("T")

VERSION = 2
SOURCE_FILE, INDEX_FILE = "_source.json", "_counts.json"
_SOURCE_FOLDER = r"[^/]+-[0-9a-f]{16}"
# Parts record what these settings did to them, so runs that differ in these share a folder.
_SETTINGS_IN_PARTS = ("on_invalid", "max_bytes", "seed")
_CHANGES_SHOWN = 3


class Sample(msgspec.Struct, frozen=True):
    """The first `whole` segments of the sampling order, and an excerpt of the next."""

    whole: int
    excerpt: tuple[int, int] | None = msgspec.field(name="window")

    def of(self, order: list[Segment]) -> list[Segment]:
        last = [order[self.whole]._replace(excerpt=self.excerpt)] if self.excerpt else []
        return [*order[: self.whole], *last]


class SourceRecord(msgspec.Struct, frozen=True):
    name: str
    settings: dict[str, Any]  # all that the counts depend on, other than the files
    files: list[FileVersion]
    split_size: int | None = None  # only in version 1, whose parts name their splits by number
    sample: Sample | None = None
    cut_at_specials: bool = False  # see `Segment`; ranges that were cut in two ways do not tile

    @property
    def fingerprint(self) -> str:
        return versioned.fingerprint(self.settings, self.files)

    @property
    def folder_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in _SETTINGS_IN_PARTS}

    def changes_from(self, old: "SourceRecord") -> list[str]:
        changes = [
            f"{key} was {old.settings.get(key)!r} and is {self.settings.get(key)!r}"
            for key in self.settings | old.settings
            if old.settings.get(key) != self.settings.get(key)
        ]
        before, now = ({url: rest for url, *rest in record.files} for record in (old, self))
        changes += [f"{url} is gone" for url in before if url not in now]
        changes += [f"{url} is new" for url in now if url not in before]
        changes += [f"{url} changed" for url in now if before.get(url, now[url]) != now[url]]
        return changes or ["files are listed another number of times"]


def read_if_sound(location: Location, name: str, version: int, kind: type[T]) -> T | None:
    """Return None for a file that is absent or damaged, since its work can be done again."""
    try:
        return versioned.parse(name, version, location.read(), kind, location)
    except MissingFileError:
        return None
    except versioned.NewerFormatError:
        raise
    except FormatError as error:
        log.warning("%s. Its work is done again.", error)
        return None


def read_source(folder: Location) -> SourceRecord | None:
    return read_if_sound(folder / SOURCE_FILE, "source", VERSION, SourceRecord)


class Store:
    def __init__(self, root: Location) -> None:
        self.root = root

    @property
    def own_files(self) -> str:
        """A regular expression for the URLs that a store holds."""
        names = rf"_\w+\.json|counts/{_SOURCE_FOLDER}/[^/]+|merges/\w+\.json"
        return f"{re.escape(str(self.root / ''))}(?:{names})"

    def folder_of(self, record: SourceRecord) -> Location:
        digest = versioned.fingerprint(record.folder_settings, record.cut_at_specials)
        return self.root / "counts" / f"{record.name}-{digest}"

    def earlier_records(self, record: SourceRecord) -> dict[Location, SourceRecord]:
        """Return the records of this source, by folder. If none is the same, say what changed."""
        earlier = {
            folder: old
            for folder in (self.root / "counts").children()
            if folder.name.rpartition("-")[0] == record.name and (old := read_source(folder))
        }
        if earlier and record.fingerprint not in (old.fingerprint for old in earlier.values()):
            changes = min((record.changes_from(old) for old in earlier.values()), key=len)
            hidden = len(changes) - _CHANGES_SHOWN
            log.warning(
                "The source %r has changed since it was counted in %s: %s%s.",
                *(record.name, self.root, "; ".join(changes[:_CHANGES_SHOWN])),
                f", and {hidden:,} more changes" if hidden > 0 else "",
            )
        return earlier

    def begin(self, record: SourceRecord) -> None:
        (self.folder_of(record) / SOURCE_FILE).write(versioned.dump("source", VERSION, record))

    def parts(self, record: SourceRecord) -> list[Part]:
        """Return the sound parts in a source's folder, the largest first. They may overlap."""
        files = self.folder_of(record).children()
        names = {file.name for file in files}
        with ThreadPoolExecutor(16) as threads:
            found = threads.map(_sound_part, [f for f in files if f.name.startswith(RECORD_PREFIX)])
            whole = [
                part for part in found if part and names.issuperset(f.name for f in part.files)
            ]
        return sorted(whole, key=lambda part: -part.stored_bytes)

    def names_by_folder(self) -> dict[str, set[str]]:
        """List the sources' folders. A name with a dot in front is still being written."""
        return {
            f"counts/{folder.name}": {f.name for f in folder.children() if f.name[0] != "."}
            for folder in (self.root / "counts").children()
            if re.fullmatch(_SOURCE_FOLDER, folder.name)
        }


def _sound_part(location: Location) -> Part | None:
    try:
        return Part.read(location)
    except versioned.NewerFormatError:
        raise
    except FormatError as error:
        log.warning("%s. Its splits are counted again.", error)
        location.delete()
    except MissingFileError:
        pass
    return None


class CountedSource(msgspec.Struct, frozen=True):
    name: str
    fingerprint: str
    paths: list[str]  # as they were given
    settings: dict[str, Any]
    totals: Totals
    folder: str  # relative to the index
    files: list[CountFile]
    parts: list[str] = []  # the names of their records, which let a later `count` reuse them

    def file_names(self) -> list[str]:
        return [*self.parts, *(file.name for file in self.files)]


class UsersTable(NamedTuple):
    encoding: str
    stamp: str


class Stored(NamedTuple):
    """The finished counts of one source."""

    counted: CountedSource
    folder: Location | None
    table: UsersTable | None = None


class _Index(msgspec.Struct):
    sources: list[CountedSource]


def read_index(root: Location) -> list[CountedSource] | None:
    location = root / INDEX_FILE
    try:
        return versioned.parse("counts", VERSION, location.read(), _Index, location).sources
    except MissingFileError:
        return None


def write_index(root: Location, sources: list[CountedSource]) -> None:
    (root / INDEX_FILE).write(versioned.dump("counts", VERSION, _Index(sources)))
