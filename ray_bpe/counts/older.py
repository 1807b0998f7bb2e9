"""This module reads the parts of a version-1 checkpoint, so that they can be carried over.

Such a part is a Parquet file with its record in the footer. It names its splits by their numbers in
a plan that follows from the source's record, so that plan is made again here, as it was made then.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from ray_bpe.corpus.files import File
from ray_bpe.corpus.splits import Split, make_splits, sampling_order, segments_of
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts.files import CountFile, DamagedPartError, footer_of, opened
from ray_bpe.counts.parts import Covered, FileVersion, Part
from ray_bpe.counts.store import SourceRecord
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location

log = logging.getLogger(__name__)


class OldPart(NamedTuple):
    folder: Location
    part: Part  # its files have no buckets


class _Footer(msgspec.Struct):
    plan: str
    splits: tuple[int, ...]
    totals: Totals
    rows: int
    bytes: int
    spills: tuple[tuple[str, int, int], ...]
    nonce: str


def old_parts(
    folder: Location, old: SourceRecord, files: Mapping[FileVersion, File], reading: ReadOptions
) -> Iterator[OldPart]:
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
                yield OldPart(folder, part)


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
