"""Splits, the units of work that files are divided into. All text belongs to exactly one."""

import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

from ray_bpe.corpus.files import ARCHIVES, COLUMNAR, File
from ray_bpe.errors import InputError
from ray_bpe.settings.inputs import ReadOptions

T = TypeVar("T")
SMALL_FILE_BYTES = 2 << 20  # such a file, or member of an archive, is read at once
_LARGEST_DEFAULT_SPLIT = 64_000_000
_SMALLEST_DEFAULT_SPLIT = 1_000_000
_SMALLEST_REMOTE_SPLIT = 32_000_000  # finding its ends takes as long as fetching 20 MB
_MANY_SPLITS = 2000
# Opening a file costs about as much as reading this many bytes of it.
_OPENING_COST = 4096
# A split is sent to its worker, so it names only so many files. A segment takes its path, and this.
_MOST_NAME_BYTES = 16_000
_BYTES_BESIDE_A_PATH = 120
# Each segment of an Arrow stream reads the headers of all the record batches before it.
_MOST_ARROW_SEGMENTS = 16


class Segment(NamedTuple):
    """What starts within a byte range: text from a cut, lines, row groups or record batches."""

    file: File
    start: int
    end: int
    excerpt: tuple[int, int] | None = None  # keep only the pretokens within this range of its text
    cut_at_specials: bool = False  # and nowhere else, as in some older checkpoints
    others: tuple[File, ...] = ()  # small files that are read with it: see `joined`

    @property
    def name(self) -> str:
        more = f" or one of the {len(self.others)} files after it" if self.others else ""
        return f"{self.file.location}{more}"


class Split(NamedTuple):
    segments: tuple[Segment, ...]
    reading: ReadOptions

    @property
    def stored_bytes(self) -> int:
        return sum(segment.end - segment.start for segment in self.segments)

    @property
    def description(self) -> str:
        (file, start, end, *_), *others = self.segments
        place = f" (bytes {start:,} to {end:,})" if end - start < file.size else ""
        return f"{file.location}{place}" + (f" and {len(others)} more" if others else "")


@dataclass(frozen=True, eq=False)
class SplitTask:
    """The base of tasks that read one split."""

    split: Split

    @property
    def description(self) -> str:
        return self.split.description

    @property
    def stored_bytes(self) -> int:
        return self.split.stored_bytes


def default_split_size(files: Sequence[File]) -> int:
    """Smaller for a small corpus, so that no worker waits long for the last split.

    Larger for a huge one, so that neither the driver nor the store gets too many requests.
    """
    size = sum(file.size for file in files)
    usual = min(max(size // 64, _SMALLEST_DEFAULT_SPLIT), _LARGEST_DEFAULT_SPLIT)
    if usual < _SMALLEST_REMOTE_SPLIT and not all(file.location.is_local for file in files):
        usual = _SMALLEST_REMOTE_SPLIT
    return min(max(usual, size // _MANY_SPLITS), 8 * _LARGEST_DEFAULT_SPLIT)


def whole_files(files: Iterable[File]) -> list[Segment]:
    """An archive or a table of no bytes is a failed copy, which its reader must report."""
    framed = (*ARCHIVES, *COLUMNAR)
    return [Segment(f, 0, f.size) for f in files if f.size or f.compression or f.format in framed]


def has_cuts(file: File, reading: ReadOptions) -> bool:
    return file.format in ("text", "jsonl") and reading.is_utf8 and not file.compression


def divided(segments: Iterable[Segment], reading: ReadOptions, size: int) -> Iterator[Segment]:
    """Divide each segment that can be read from its middle."""
    for segment in segments:
        file, start, end = segment.file, segment.start, segment.end
        step = max(size, -(-file.size // _MOST_ARROW_SEGMENTS)) if file.format == "arrow" else size
        is_long = end - start > step and not segment.excerpt
        if not (is_long and (has_cuts(file, reading) or file.format in COLUMNAR)):
            yield segment
        else:
            for at in range(start, end, step):
                yield segment._replace(start=at, end=min(at + step, end))


def segments_of(files: Iterable[File], reading: ReadOptions, size: int) -> Iterator[Segment]:
    return divided(whole_files(files), reading, size)


def make_splits(
    segments: Iterable[Segment],
    reading: ReadOptions,
    size: int,
    most_names: float = _MOST_NAME_BYTES,
) -> list[Split]:
    """Small segments share a split."""
    groups: list[list[Segment]] = []
    room, name_room = 0, most_names
    for segment in segments:
        cost = segment.end - segment.start + _OPENING_COST
        name_cost = len(segment.file.location.path.encode()) + _BYTES_BESIDE_A_PATH
        if cost > room or name_cost > name_room:
            groups.append([])
            room, name_room = size, most_names
        groups[-1].append(segment)
        room, name_room = room - cost, name_room - name_cost
    return [Split(tuple(group), reading) for group in groups]


def plan_splits(segments: Iterable[Segment], reading: ReadOptions, size: int) -> list[Split]:
    """Files that cannot be divided to `size` go first, from the largest, so that none ends late."""
    splits = make_splits(divided(segments, reading, size), reading, size)
    return sorted(splits, key=lambda split: -max(split.stored_bytes, size))


def joined(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Make one segment of each run of small whole files, which a worker then reads side by side."""
    for kind, run in groupby(segments, _kind_if_small):
        first, *others = run
        if kind:
            yield first._replace(others=tuple(other.file for other in others))
        else:
            yield from (first, *others)


def naming_the_file(read: Callable[[Segment], Iterable[T]], segment: Segment) -> Iterator[T]:
    """Read a segment. If joined files fail, each is read alone, for an error that names it."""
    try:
        yield from read(segment)
    except InputError:
        for file in (segment.file, *segment.others) if segment.others else ():
            deque(read(segment._replace(file=file, end=file.size, others=())), maxlen=0)
        raise


def _kind_if_small(segment: Segment) -> Hashable:
    file, start, end, excerpt, cut_at_specials, _ = segment
    is_small = start == 0 < end == file.size <= SMALL_FILE_BYTES and not excerpt
    return is_small and (file.format, cut_at_specials, "=" in file.location.path)


def sampling_order(
    files: Sequence[File], reading: ReadOptions, cap: int, seed: int
) -> list[Segment]:
    """All segments, shuffled. Their size follows from the cap alone, never from `split_size`."""
    total = sum(file.size for file in files)
    size = min(max(cap // 256, total >> 20, 4096), _LARGEST_DEFAULT_SPLIT)
    segments: list[Segment] = []
    for file in files:
        # Every Parquet segment reads the footer, and small ones would mostly hold no row group.
        step = max(size, file.size // 256) if file.format == "parquet" else size
        segments += segments_of([file], reading, step)
    # Only `random()` is promised to repeat across Python versions.
    generator = random.Random(seed)
    return sorted(segments, key=lambda _: generator.random())
