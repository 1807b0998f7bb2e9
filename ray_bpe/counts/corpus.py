"""What a run knows of a source that it counts: its files, plan and parts."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Segment, Split, plan_splits, sampling_order, whole_files
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.parts import Part
from ray_bpe.counts.store import CountedSource, SourceRecord, Stored
from ray_bpe.settings.inputs import ReadOptions, Source
from ray_bpe.storage.location import Location


@dataclass
class Corpus:
    source: Source
    files: list[File]
    reading: ReadOptions
    record: SourceRecord
    paths: list[str]  # as they were given
    split_size: int
    earlier: dict[Location, SourceRecord]  # the records of this source in the checkpoint, by folder
    folder: Location | None = None
    parts: dict[str, Part] = field(default_factory=dict)  # by name

    def wanted(self) -> list[Segment]:
        """All that is to be counted. A capped source needs its sample first."""
        sample = self.record.sample
        return sample.of(self.sampling_order()) if sample else whole_files(self.files)

    def splits_of(self, segments: Iterable[Segment]) -> list[Split]:
        return plan_splits(self._cut_as_recorded(segments), self.reading, self.split_size)

    def sampling_order(self) -> list[Segment]:
        settings = self.record.settings
        order = sampling_order(self.files, self.reading, settings["max_bytes"], settings["seed"])
        return list(self._cut_as_recorded(order))

    def forget(self, part: Part) -> list[Split]:
        """Drop a part, and return the splits that make it again."""
        del self.parts[part.name]
        files = {file.version: file for file in self.files}
        segments = (Segment(files[s.file], s.start, s.end, s.excerpt) for s in part.segments)
        return self.splits_of(segments)

    def stored(self) -> Stored:
        record, parts = self.record, self.parts.values()
        totals = sum((part.totals for part in parts), Totals())
        files = [file for part in parts for file in part.files]
        folder = f"counts/{self.folder.name}" if self.folder else ""
        counted = CountedSource(
            *(record.name, record.fingerprint, self.paths, record.settings),
            *(totals, folder, files, list(self.parts)),
        )
        return Stored(counted, self.folder)

    def _cut_as_recorded(self, segments: Iterable[Segment]) -> Iterable[Segment]:
        if not self.record.cut_at_specials:
            return segments
        return (segment._replace(cut_at_specials=True) for segment in segments)
