"""A small sample from all over a corpus, and the size of the whole text that it suggests.

Places are spread evenly over the stored bytes. Each stands for the short segment around it, or for
the start of its file if that cannot be read from the middle.
"""

import bisect
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

from ray_bpe.corpus.reader import Reader
from ray_bpe.corpus.sources import Listed
from ray_bpe.corpus.splits import Segment, has_cuts
from ray_bpe.corpus.totals import Batch, Totals, check_totals
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.storage.requests import side_by_side

SAMPLE_BYTES = 32 << 20
_SEGMENT_BYTES = 256 << 10
_FEWEST_STARTS = 4  # of files, each of which must outweigh what its reader holds ahead
_USUAL_COMPRESSION = 3
_MOST_PLACES = 4096
_READING_SECONDS = 1.5
_REQUESTS_AT_ONCE = 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # the first few of its multiples are spread evenly too


class Sample(NamedTuple):
    batches: list[Batch]  # in no order of the corpus
    text_bytes: float  # of the whole corpus
    documents: float
    reading_seconds: float  # of CPU, for the whole corpus

    @property
    def size(self) -> int:
        return sum(batch.documents.total_bytes for batch in self.batches)


class _Read(NamedTuple):
    batches: list[Batch]
    stored_bytes: int  # that they stand for
    cpu_seconds: float
    totals: Totals
    is_whole: bool

    def rates(self) -> list[float]:
        """Return the text, documents and seconds for each stored byte."""
        amounts = self.totals.bytes, self.totals.documents, self.cpu_seconds
        return [amount / self.stored_bytes for amount in amounts]


def take_sample(sources: Sequence[Listed], pretokenizer: Pretokenizer, limit: int | None) -> Sample:
    """Bad text within the sample is an error, as it is in a run. `limit` is that of a record."""
    files = [file for source in sources for file in source.files]
    most = SAMPLE_BYTES // min(len(files), _FEWEST_STARTS)
    places = _places(sources, most)

    def read(place: tuple[int, Segment], deadline: float) -> _Read:
        return _read(Reader(pretokenizer, limit), sources[place[0]], place[1], most, deadline)

    # A format's first batch waits for imports and for the compiler, so it is not timed.
    for place in {segment.file.format: (n, segment) for n, segment in places}.values():
        read(place, 0)
    timed = partial(read, deadline=(deadline := time.monotonic() + _READING_SECONDS))
    are_local = all(source.files[0].location.is_local for source in sources)
    reads = map(timed, places) if are_local else side_by_side(timed, places, _REQUESTS_AT_ONCE)
    batches, by_source = list[Batch](), defaultdict[int, list[_Read]](list)
    rates = defaultdict[int, list[list[float]]](list)
    for place, found in zip(places, reads, strict=True):
        batches += found.batches
        by_source[place[0]].append(found)
        rates[place[0]] += [found.rates()] * places[place]
        if time.monotonic() > deadline:
            break
    for number, of_source in by_source.items():
        _check(sources[number], of_source)
    pooled, totals = [each for some in rates.values() for each in some], []
    for number, (source, files, _) in enumerate(sources):
        text, *others = map(fmean, zip(*rates.get(number, pooled), strict=True))
        stored = min(sum(file.size for file in files), (source.max_bytes or math.inf) / (text or 1))
        totals.append([stored * rate for rate in (text, *others)])
    return Sample(batches, *map(sum, zip(*totals, strict=True)))


def _check(source: Listed, reads: Sequence[_Read]) -> None:
    """Only a source that was read whole can be refused for what it lacks."""
    totals, name = sum((read.totals for read in reads), Totals()), source.source.name
    covered = sum(read.stored_bytes for read in reads if read.is_whole)
    if covered == sum(file.size for file in source.files):
        check_totals(name, totals)
    elif not totals.bytes:
        log.warning(
            "The sample of %s has no text, so the estimates leave out any that the rest has: "
            "check `where` and --text-field.",
            "the corpus" if name == "default" else f"the source {name!r}",
        )


def _places(sources: Sequence[Listed], most: int) -> Counter[tuple[int, Segment]]:
    """Count how often each source's segments are hit, until they make a sample."""
    places, size = Counter[tuple[int, Segment]](), 0
    for number, segment in _hits(sources):
        if not places[number, segment]:
            file, length = segment.file, segment.end - segment.start
            size += min(length * (_USUAL_COMPRESSION if file.compression else 1), most)
        places[number, segment] += 1
        if size >= SAMPLE_BYTES and places.total() >= len(sources):
            break
    return places


def _hits(sources: Sequence[Listed]) -> Iterator[tuple[int, Segment]]:
    """Each source comes once, and then all by their size."""
    ends = [list(accumulate(file.size for file in source.files)) for source in sources]
    caps = (source.max_bytes or math.inf for source, _, _ in sources)
    weights = list(accumulate(min(own[-1], cap) for own, cap in zip(ends, caps, strict=True)))
    turns = Counter[int]()
    for i in range(len(sources) + _MOST_PLACES):
        number = i if i < len(sources) else bisect.bisect(weights, _spread(i) * weights[-1])
        turns[number] += 1
        place = int(_spread(turns[number]) * ends[number][-1])
        index = bisect.bisect(ends[number], place)
        file = sources[number].files[index]
        if has_cuts(file, sources[number].reading):
            start = (place - ends[number][index] + file.size) // _SEGMENT_BYTES * _SEGMENT_BYTES
            yield number, Segment(file, start, min(start + _SEGMENT_BYTES, file.size))
        else:
            yield number, Segment(file, 0, file.size)


def _spread(i: int) -> float:
    return i * _GOLDEN_RATIO % 1


def _read(reader: Reader, source: Listed, segment: Segment, most: int, deadline: float) -> _Read:
    batches, totals, began = [], Totals(), time.thread_time()
    may_stop, stored, is_whole = not has_cuts(segment.file, source.reading), 0, True
    with contextlib.closing(b for b in reader.batches(segment, source.reading, totals)) as found:
        for batch in found:
            data, offsets = batch.documents
            copy = Strings(data[offsets[0] : offsets[-1]].copy(), offsets - offsets[0])
            batches.append(batch._replace(documents=copy))
            totals.bytes += copy.total_bytes
            totals.documents += copy.size - batch.continues
            if may_stop and (totals.bytes >= most or time.monotonic() > deadline):
                stored, is_whole = reader.cursor.tell(), False
                break
    stored = stored or segment.end - segment.start
    return _Read(batches, stored, time.thread_time() - began, totals, is_whole)
