"""The folder of a checkpoint, or of `ray-bpe count`.

    _status.json                          the run's phase and progress
    _counts.json                          `count` writes it last: the files of each source
    counts/NAME-SETTINGS/_source.json     the files and settings of the latest run
    counts/NAME-SETTINGS/_part-*.json     which bytes of which files some counts cover
    counts/NAME-SETTINGS/part-*.parquet   the counts
    merges/FINGERPRINT.json               the merges so far
    sums/part-*.parquet                   the shards' words, from a worker's loss to the run's end

SETTINGS is a digest of all that decides the pretokens of clean text, so counts with other settings
never mix in. Tools that read a folder of Parquet pass over names with "_".
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ray_bpe.corpus.splits import Segment
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.parts import RECORD_PREFIX, FileVersion, Part
from ray_bpe.errors import FormatError, MissingFileError
from ray_bpe.logs import log, plural, size_text
from ray_bpe.storage import versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import COUNTS
from ray_bpe.storage.requests import side_by_side

VERSION = 2
SOURCE_FILE, INDEX_FILE = "_source.json", "_counts.json"
_SOURCE_FOLDER = r"[^/]+-[0-9a-f]{16}"
# Parts record what these settings did to them, so runs that differ in these share a folder.
_SETTINGS_IN_PARTS = ("on_invalid", "max_bytes", "seed", "sample_version", "sentencepiece")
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
    def urls(self) -> set[str]:
        return {url for url, _, _ in self.files}

    @property
    def folder_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in _SETTINGS_IN_PARTS}

    def is_within(self, other: "SourceRecord | None") -> bool:
        return other is not None and other.settings == self.settings and other.urls >= self.urls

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


def read_source(folder: Location) -> SourceRecord | None:
    return versioned.read_if_sound(folder / SOURCE_FILE, "source", VERSION, SourceRecord)


class Store:
    def __init__(self, root: Location) -> None:
        self.root = root

    def folder_of(self, record: SourceRecord) -> Location:
        digest = versioned.fingerprint(record.folder_settings, record.cut_at_specials)
        return self.root / "counts" / f"{record.name}-{digest}"

    def records(self, name: str | None = None) -> dict[Location, SourceRecord]:
        """Return the records of one source or of all, by folder."""
        return {
            folder: old
            for folder in (self.root / "counts").children()
            if re.fullmatch(_SOURCE_FOLDER, folder.name)
            and name in (None, folder.name.rpartition("-")[0])
            and (old := read_source(folder))
        }

    def tell_of_changes(self, record: SourceRecord, earlier: dict[Location, SourceRecord]) -> None:
        if earlier and record.fingerprint not in (old.fingerprint for old in earlier.values()):
            changes = min((record.changes_from(old) for old in earlier.values()), key=len)
            hidden = len(changes) - _CHANGES_SHOWN
            log.warning(
                "The source %r has changed since it was counted in %s: %s%s.",
                *(record.name, self.root, "; ".join(changes[:_CHANGES_SHOWN])),
                f", and {hidden:,} more changes" if hidden > 0 else "",
            )

    def begin(self, record: SourceRecord, folder: Location | None = None) -> Location:
        folder = folder or self.folder_of(record)
        (folder / SOURCE_FILE).write(versioned.dump("source", VERSION, record))
        return folder

    def delete_counts(self) -> None:
        files = (file for folder in self.records() for file in folder.children())
        # A folder's record goes last, so that a rerun still finds the folder.
        for file in sorted(files, key=lambda file: file.name == SOURCE_FILE):
            file.delete()

    def parts(self, record: SourceRecord) -> list[Part]:
        """Return the sound parts in a source's folder, the largest first. They may overlap."""
        files = self.folder_of(record).children()
        names = {file.name for file in files}
        found = side_by_side(_sound_part, (f for f in files if f.name.startswith(RECORD_PREFIX)))
        whole = [part for part in found if part and names.issuperset(f.name for f in part.files)]
        return sorted(whole, key=lambda part: -part.stored_bytes)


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

    def file_paths(self) -> list[str]:
        names = SOURCE_FILE, *self.parts, *(file.name for file in self.files)
        return [f"{self.folder}/{name}" for name in names]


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
    data = (file := root / INDEX_FILE).read_if_present()
    return None if data is None else versioned.parse("counts", VERSION, data, _Index, file).sources


class CountFolder(Output):
    """The output of `count`. Its workers write the count files, and the index is its record."""

    kind, rival = COUNTS, "model.json"

    def __init__(self, folder: Location, overwrite: bool, records: Sequence[SourceRecord]) -> None:
        super().__init__(folder, overwrite)
        self._records = records

    def other_result(self) -> str | None:
        """A checkpoint has no index, so its sources' records show what would be lost."""
        store, ours = Store(self.folder), {(r.name, r.fingerprint) for r in self._records}
        indexed = read_index(self.folder) or ()
        lost = [s.name for s in indexed if (s.name, s.fingerprint) not in ours]
        now = {store.folder_of(record): record for record in self._records}
        lost += [old.name for at, old in store.records().items() if not old.is_within(now.get(at))]
        return f"counts of {min(lost)!r} from other inputs or settings" if lost else None

    def publish(
        self, folder: Leased, sources: list[CountedSource], others: Iterable[str] = ()
    ) -> None:
        """Write the index, and delete the files that neither it nor `others` names."""
        kept = {*others, *(path for source in sources for path in source.file_paths())}
        self.commit(folder, {INDEX_FILE: versioned.dump("counts", VERSION, _Index(sources))}, kept)
        for source in sources:
            size, documents = size_text(source.totals.bytes), source.totals.documents
            amounts = f"{size}, {plural(documents, 'document')}"
            log.info("Stored the counts of %r (%s) in %s.", source.name, amounts, self.folder)
