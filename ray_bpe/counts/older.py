"""Resuming the checkpoints of earlier releases.

A part of version 1 is a Parquet file with its record in the footer. It names its splits by their
numbers in a plan that follows from the source's record, so that plan is made again here.

Those releases cut the text of most compiled patterns at special tokens only: the first always,
and the second in samples. Ranges that were cut in two ways do not tile, so such a run ends as it
began.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Split, make_splits, sampling_order, segments_of
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.files import CountFile, DamagedPartError, footer_of, opened
from ray_bpe.counts.parts import Coverage, Covered, FileVersion, Part
from ray_bpe.counts.store import SourceRecord
from ray_bpe.counts.worker import CountWorker, StoredFile, Target
from ray_bpe.errors import MissingFileError
from ray_bpe.logs import log
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.pool import Pool
from ray_bpe.runtime.tasks import run_tasks
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location


class _OldPart(NamedTuple):
    folder: Location
    part: Part  # its files have no buckets
    description: str
    stored_bytes: int = 0


class _Footer(msgspec.Struct):
    plan: str
    splits: tuple[int, ...]
    totals: Totals
    rows: int
    bytes: int
    spills: tuple[tuple[str, int, int], ...]
    nonce: str


def as_begun(
    record: SourceRecord, earlier: Iterable[SourceRecord], pretokenizer: Pretokenizer
) -> SourceRecord:
    """Return a source's record with the old cuts, if it goes on from a run that had them."""
    if pretokenizer.cuts_as_version_1:
        return record
    begun = [old for old in earlier if old.split_size or old.cut_at_specials]
    if not record.settings["max_bytes"]:
        is_begun = any(old.folder_settings == record.folder_settings for old in begun)
        return msgspec.structs.replace(record, cut_at_specials=is_begun)
    if any(old.fingerprint == record.fingerprint for old in begun):
        return msgspec.structs.replace(record, cut_at_specials=True)
    # This is another sample than they took, so nothing that was learned from theirs may serve.
    return msgspec.structs.replace(record, settings=record.settings | {"sample_version": 2})


def carry_over(
    corpus: Corpus, folder: Location, coverage: Coverage, pool: Pool[CountWorker]
) -> None:
    """Copy the parts of version 1 that fill gaps into `folder`, with buckets."""
    if not corpus.earlier:
        return
    files, reading = {file.version: file for file in corpus.files}, corpus.reading
    found = [
        old
        for at, record in corpus.earlier.items()
        if record.folder_settings == corpus.record.folder_settings and coverage.gaps()
        for old in _old_parts(at, record, files, reading)
        if old.part.serves(reading.on_invalid)
    ]
    found.sort(key=lambda old: -old.part.stored_bytes)
    gaps = Coverage(coverage.gaps())
    found = [old for old in found if gaps.claim(old.part.segments)]
    copy = partial(_copy_if_sound, target=Target(0, folder, reading.on_invalid, pool.wanted))
    for reply in run_tasks(pool, copy, found):
        old, copies = reply.task.part, reply.result
        if copies is not None and coverage.claim(old.segments):
            part = Part(old.segments, old.totals, old.on_invalid, tuple(copies))
            part.write(folder)
            corpus.parts[part.name] = part


def _copy_if_sound(worker: CountWorker, old: _OldPart, target: Target) -> list[CountFile] | None:
    with contextlib.suppress(DamagedPartError, MissingFileError):
        return worker.put_in_buckets([StoredFile(old.folder, f) for f in old.part.files], target)
    return None


def _old_parts(
    folder: Location, old: SourceRecord, files: Mapping[FileVersion, File], reading: ReadOptions
) -> Iterator[_OldPart]:
    """`files` are those that are listed now. If one of the old ones is gone, nothing is yielded."""
    if old.split_size is None or not all(file in files for file in old.files):
        return
    splits = _plan([files[file] for file in old.files], old, old.split_size, reading)
    plan = versioned.fingerprint(old.fingerprint, old.split_size, old.sample)
    children = folder.children()
    names = {child.name for child in children}
    for child in children:
        if child.name.startswith("part-") and (footer := _footer(child)) and footer.plan == plan:
            own = (*footer.spills, (child.name, footer.rows, footer.bytes))
            if names.issuperset(name for name, _, _ in own):
                segments = [Covered.of(s) for i in footer.splits for s in splits[i].segments]
                count_files = tuple(CountFile(*file) for file in own)
                part = Part(tuple(segments), footer.totals, old.settings["on_invalid"], count_files)
                yield _OldPart(folder, part, str(child))


def _plan(files: list[File], old: SourceRecord, size: int, reading: ReadOptions) -> list[Split]:
    if old.sample is None:
        return make_splits(segments_of(files, reading, size), reading, size, most_names=math.inf)
    order = sampling_order(files, reading, old.settings["max_bytes"], old.settings["seed"])
    return make_splits(old.sample.of(order), reading, size, most_names=math.inf)


def _footer(location: Location) -> _Footer | None:
    try:
        with opened(location) as (table, _):
            footer: _Footer = footer_of(table, "part", 1, _Footer, location)
    except DamagedPartError as error:
        log.warning("%s: its splits are counted again.", error)
        return None
    return footer if location.name == f"part-{versioned.fingerprint(footer)}.parquet" else None
