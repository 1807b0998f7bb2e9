"""Tar and zip archives, each read like a folder whose files are its members.

A tar cannot be listed without being read. So the first members show what kind of folder it is,
and the checks that need all of them come again at its end. Small members share a batch.
"""

import contextlib
import io
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

from ray_bpe.corpus import blocks
from ray_bpe.corpus.context import SegmentContext
from ray_bpe.corpus.files import ARCHIVES, COLUMNAR, DELIMITED, MARKER, File, named
from ray_bpe.corpus.folders import Folder, common_folder, is_code, repeat_error, repeats, split_in
from ray_bpe.corpus.members import DAMAGE, Member, copied, opened_archive
from ray_bpe.corpus.partitions import partition_filter
from ray_bpe.corpus.reader import read_segment
from ray_bpe.corpus.small_files import Gathered
from ray_bpe.corpus.sniffing import HEAD_BYTES, compression_of, refuse_pointer, sniffed
from ray_bpe.corpus.splits import SMALL_FILE_BYTES, Segment
from ray_bpe.corpus.totals import Batch
from ray_bpe.errors import InputError
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage.drivers.base import stamp_of
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import is_converted

_FIRST_MEMBERS, _FIRST_BYTES = 1000, 8 << 20
_MOST_NAMES = 10_000  # that the last checks see one by one
_DEEPEST = 3  # archives within each other. A zip file can hold itself


class _Entry(NamedTuple):
    file: File
    content: Any  # the bytes of a small member, or else a stream; at first, `Member.open`


_Entries = Generator[_Entry, None, None]


def read_archive(context: SegmentContext, depth: int = 1) -> Iterator[Batch]:
    if depth > _DEEPEST:
        raise InputError(f"{context.name} lies within {_DEEPEST} other archives: unpack those")
    gathered = Gathered(context, partial(_read_member, context, depth))
    with opened_archive(context) as members:
        try:
            for entry in _corpus_of(_listed(members, context), context):
                yield from gathered.add(*entry)
        except DAMAGE as error:
            _note_damage(error, context)
    yield from gathered.batches()


def _note_damage(error: Exception, context: SegmentContext) -> None:
    context.tolerate_damage(error, f"truncated, damaged or not {context.file.format}")
    context.totals.damaged_files += 1


def _listed(members: Iterator[Member], context: SegmentContext) -> _Entries:
    """Yield the members as their names describe them, each with the function that opens it."""
    archive, reading = context.file.location, context.options
    passes = partition_filter(reading)
    for name, size, open in members:
        names = [part for part in name.split("/") if part not in ("", ".", "..")]
        if "_delta_log" in names or ".hoodie" in names or name.endswith(".metadata.json"):
            raise InputError(f"{context.name} holds a table with a log: unpack it first")
        location = Location(archive.fs, "/".join([archive.path, *names]))
        if size and not any(map(MARKER.fullmatch, names)) and passes(location):
            yield _Entry(named(location, size, context.file.stamp, reading), open)


def _opened(entry: _Entry) -> _Entry:
    file, open = entry
    if isinstance(content := open(), bytes):
        return _Entry(file, content)
    return _Entry(file, io.BufferedReader(content, SMALL_FILE_BYTES))  # to peek at its start


def _sniffed(entry: _Entry, reading: ReadOptions) -> _Entry:
    """Open a member, unless its name shows that it has no text for us."""
    if is_converted(entry.file.location):
        return _Entry(entry.file._replace(format="ours"), b"")
    if entry.file.format in ("media", "foreign"):
        return _Entry(entry.file, b"")
    file, content = _opened(entry)
    start = content if isinstance(content, bytes) else content.peek()
    if file.format in (*COLUMNAR, *ARCHIVES):
        refuse_pointer(file.location, start)
        return _Entry(file, content)
    if compression := file.compression or compression_of(start):
        refuse_pointer(file.location, start)
        file = file._replace(compression=compression)
        start = blocks.unpacked_start(start, compression)
    return _Entry(sniffed(file, start[:HEAD_BYTES], reading, reading.encoding), content)


def _first_of(entries: _Entries, context: SegmentContext) -> list[_Entry]:
    """Take as many as can wait. A stream cannot."""
    first, held = list[_Entry](), 0
    try:
        while (
            len(first) < _FIRST_MEMBERS and held < _FIRST_BYTES and (entry := next(entries, None))
        ):
            first.append(entry := _sniffed(entry, context.options))
            held += len(entry.content) if isinstance(entry.content, bytes) else _FIRST_BYTES
    except DAMAGE as error:
        _note_damage(error, context)
        entries.close()
    return first


def _corpus_of(entries: _Entries, context: SegmentContext) -> Iterator[_Entry]:
    """Yield the members that are to be read, as the rules for a folder have it."""
    first, reading = _first_of(entries, context), context.options
    files, seen = [entry.file for entry in first], dict[object, File]()
    if ending := _webdataset_ending(files, context):
        first = [entry for entry in first if _key_and_ending(entry.file)[1] == ending]
        rest = (_opened(entry) for entry in entries if _key_and_ending(entry.file)[1] == ending)
        files = [entry.file for entry in first]
    else:
        rest = (_sniffed(entry, reading) for entry in entries)
    folder = Folder(context.name, files, reading, context.file.is_optional)
    has_splits = _check(folder, [file for file in map(folder.admitted, files) if file], context)
    # An archive's own splits win over a word in its path, as in `training-data/imdb.zip`.
    is_whole = context.file.is_one_split and not has_splits
    wanted = None if folder.is_tree or is_whole else reading.one_split
    start, splits = len(context.file.location.path), set()
    for count, (file, content) in enumerate(chain(first, rest)):
        if not (admitted := folder.admitted(file)):
            continue
        split = split_in(file.location.path[start:])
        before = seen.get(key := count if count < _MOST_NAMES else (split, file.format))
        seen[key] = before._replace(size=before.size + file.size) if before else admitted
        splits.add(split or "train")
        if wanted in (None, split or "train"):
            yield _Entry(admitted, content)
    has_splits = _check(folder, list(seen.values()), context)
    if has_splits and is_whole:
        raise InputError(f"{context.name} has several splits, but its path names one: rename that")
    if not has_splits and wanted and len(splits) > 1:
        raise InputError(
            f"only some names in {context.name} are like those of splits: set dataset_split to "
            "all for its source, or unpack it"
        )


def _check(folder: Folder, files: list[File], context: SegmentContext) -> bool:
    """Raise for what a folder may not hold, and say whether the files have several splits."""
    folder.check_alike(files)
    # tar can append a newer version of a member, and keeps the old one.
    versions = Counter(file.location.path for file in files)
    for path in (path for path, count in versions.items() if count > 1):
        raise InputError(f"{context.file.location.at(path)} is stored twice: unpack the archive")
    for first, second in () if folder.is_tree else repeats(files, by_name_only=True):
        raise repeat_error(first, second)
    return bool(folder.splits_of(files, len(common_folder(files))))


def _key_and_ending(file: File) -> tuple[str, str]:
    folder, _, name = file.location.path.rpartition("/")
    key, _, ending = name.partition(".")
    return f"{folder}/{key}", ending.lower()


def _webdataset_ending(files: list[File], context: SegmentContext) -> str | None:
    """If members in a row share a name and so make a sample, say which of them has the text."""
    runs = groupby(map(_key_and_ending, files), key=lambda pair: pair[0])
    samples = [{ending for _, ending in run} for _, run in runs]
    media = sum(file.format == "media" for file in files)
    whole = [sample for sample in samples if len(sample) > 1]
    if len(whole) < max(1 if media else 2, len(samples) // 2 + 1) or context.file.format != "tar":
        return None
    reading = context.options
    # Code and data files are no notes on a sample, unless most samples are images or the like.
    rivals = (f for f in files if is_code(f) or f.suffix in ("jsonl", *DELIMITED, *COLUMNAR))
    if 2 * media <= len(samples) and any(rivals) and not reading.names_fields:
        return None
    field, is_plain = reading.text_fields[0].lower(), not (reading.where or context.keep)
    wanted = [field, "txt", "json"] if field == "text" and is_plain else [field, "json"]
    endings = Counter(chain.from_iterable(whole))
    return next((ending for ending in wanted if 2 * endings[ending] >= len(whole)), None)


def _read_member(context: SegmentContext, depth: int, file: File, content: Any) -> Iterator[Batch]:
    if file.suffix == "json" and not file.is_sniffed:
        file = file._replace(format="json")  # which may be on one line or on several
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    inner = replace(context, name=str(file.location), member=stream, copy=None, cache={})
    with contextlib.ExitStack() as stack:
        if file.format in (*COLUMNAR, "zip"):
            copy = Location.of(stack.enter_context(copied(stream, file.compression)))
            info = copy.info() or {}
            file = file._replace(size=info["size"], compression=None)
            inner = replace(inner, copy=file._replace(location=copy, stamp=stamp_of(info)))
        inner = replace(inner, segment=Segment(file, 0, file.size))
        is_nested = file.format in ARCHIVES
        yield from read_archive(inner, depth + 1) if is_nested else read_segment(inner)
