"""From the paths that a user gives to the files of a source, each with its format.

Beyond the listing, it makes a bounded number of requests: it sniffs a few files of each suffix,
and takes the others for the same if those agree.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from ray_bpe.corpus.blocks import unpacked_start
from ray_bpe.corpus.files import ARCHIVES, COLUMNAR, DELIMITED, MARKER, File, kind_by_suffix, named
from ray_bpe.corpus.folders import Folder, common_folder, split_in
from ray_bpe.corpus.partitions import partition_filter, partition_of
from ray_bpe.corpus.sniffing import (
    HEAD_BYTES,
    POINTER_SIZES,
    compression_of,
    refuse_pointer,
    sniffed,
    unreadable_error,
)
from ray_bpe.corpus.table_logs import Tables
from ray_bpe.errors import InputError
from ray_bpe.logs import log, plural
from ray_bpe.settings.filters import canonical
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage.copies import as_original
from ray_bpe.storage.drivers.base import Info, stamp_of
from ray_bpe.storage.drivers.gcs import is_stored_gzipped
from ray_bpe.storage.listing import expand
from ray_bpe.storage.location import UNDECODED, Location
from ray_bpe.storage.own_files import is_shard_to_read, own_file_test
from ray_bpe.storage.requests import side_by_side
from ray_bpe.storage.streams import Stream

_MOST_SNIFFED = 32  # of a source's files
_BLOCK_BYTES = {"zstd": 128 << 10, "bz2": 900 << 10}  # these unpack only whole blocks
_FEW = {"txt": 3, "jsonl": 3}  # of the files with a suffix that seldom misleads
_NAMES_SHOWN = 4
_BY_NAME = ReadOptions()
_OPEN_QUOTE = re.compile(rb'[\t\n]"[^"\n]*\n')


class NoFilesError(InputError):
    """Nothing is at a path."""


def list_files(
    urls: Sequence[str],
    options: Mapping[str, Any],
    reading: ReadOptions = _BY_NAME,
    own_files: str | None = None,
) -> list[File]:
    """Return all files in order of name, or raise.

    No folder or glob takes in what runs have written, or the URLs that match `own_files`.
    """
    is_own, passes, tables = own_file_test(own_files), partition_filter(reading), Tables()
    listings = []
    for url in urls:
        root = Location.of(url, options)
        found, seen = expand(root, MARKER)
        places = [Location(root.fs, path) for path in sorted(found)]
        meant = [at for at in places if at.path == root.path or not is_own(at, found)]
        meant = meant or [at for at in places if is_shard_to_read(at, own_files)]
        if not meant:
            raise NoFilesError(f"no file matches {root}: check the path")
        files = [_describe(at, found[at.path], reading) for at in meant]
        files = tables.live_files(files, root.at(common_folder(files)), seen)
        listings.append((root, [file for file in files if passes(file.location)]))
    identified = iter(_identified([file for _, files in listings for file in files], reading))
    files = []
    for root, listed in listings:
        files += _corpus_of(root, list(islice(identified, len(listed))), reading)
    if not files:
        remedy = "`where`" if reading.where else "the path"
        remedy += " and --dataset-split" if reading.one_split else ""
        raise InputError(f"no file of text is left in {listings[0][0]}: check {remedy}")
    if unstamped := [file for file in files if not file.stamp]:
        log.warning(
            "The store gives no ETag or time, so no later run can resume from %s, such as %s.",
            *(plural(len(unstamped), "file"), unstamped[0].location),
        )
    for file in files:
        if file.format in (*COLUMNAR, "zip") and file.compression:
            raise InputError(
                f"{file.location} is {file.format.title()} inside {file.compression}: decompress "
                "it first"
            )
    return sorted(_revised(files, reading), key=lambda file: str(file.location))


def reads_tables(files: Sequence[File]) -> bool:
    """Say whether some files are named like CSV or TSV, and none of those is plain text."""
    formats = {file.format for file in files if file.suffix in DELIMITED}
    return bool(formats) and "text" not in formats


def _describe(location: Location, info: Info, reading: ReadOptions) -> File:
    if info["type"] != "file" or info.get("size") is None:
        raise InputError(f"{location} is not a regular file of known size: copy its text to one")
    if not location.path.isascii() and UNDECODED.search(location.path):
        raise InputError(f"the name of {location} is not UTF-8: rename the file")
    size, stamp = int(info["size"]), stamp_of(info)
    file = named(as_original(location, size, stamp), size, stamp, reading)
    if is_stored_gzipped(info):
        if file.format in COLUMNAR or file.compression not in (None, "gzip"):
            raise InputError(
                f"{location} is {file.compression or file.format.title()} inside gzip, by its "
                "Content-Encoding: upload it again as it is"
            )
        return file._replace(compression="gzip")
    return file


def _identified(files: list[File], reading: ReadOptions) -> list[File]:
    """Sniff the largest files of each suffix in turn, and correct the formats of all."""
    groups = defaultdict[tuple[Any, ...], list[int]](list)
    for index in sorted(range(len(files)), key=lambda index: -files[index].size):
        file = files[index]
        may_be_pointer = file.size in POINTER_SIZES
        is_plain_to_see = file.format in (*COLUMNAR, *ARCHIVES, "foreign") and not may_be_pointer
        if file.size and file.format != "media" and not is_plain_to_see:
            suffix = file.suffix if file.suffix.isalpha() else ""
            groups[suffix, file.compression, may_be_pointer, file.is_companion].append(index)
    largest = (group[: _FEW.get(key[0], _MOST_SNIFFED)] for key, group in groups.items())
    in_turn = (i for i in chain.from_iterable(zip_longest(*largest)) if i is not None)
    chosen, files = list(islice(in_turn, _MOST_SNIFFED)), files.copy()
    is_remote = any(not files[index].location.is_local for index in chosen)
    found = (side_by_side if is_remote else map)(lambda i: _sniff(files[i], reading), chosen)
    for index, file in zip(chosen, list(found), strict=True):
        files[index] = file
    for group in groups.values():
        seen = [files[i] for i in group[:_MOST_SNIFFED] if files[i].is_sniffed]
        kinds = {(file.format, file.compression) for file in seen}
        if {format for format, _ in kinds} == {"json", "jsonl"}:  # one reader takes both
            kinds = {("json", compression) for _, compression in kinds}
        if len(kinds) == 1 and seen[0].format not in ("foreign", "ours"):
            (format, compression), has_field = kinds.pop(), all(f.has_field for f in seen)
            like = {"format": format, "compression": compression, "has_field": has_field}
            for index in group[len(seen) :] if format != "text" or compression else ():
                files[index] = files[index]._replace(**like)  # type: ignore[arg-type]
    return files


def _sniff(file: File, reading: ReadOptions) -> File:
    with Stream(file.location, file.size, stamp=file.stamp) as stream:
        head = stream.read(HEAD_BYTES)
        refuse_pointer(file.location, head)
        if file.format in (*COLUMNAR, *ARCHIVES, "foreign"):
            return file
        file = file._replace(compression=file.compression or compression_of(head))
        if file.compression:
            head += stream.read(_BLOCK_BYTES.get(file.compression, 0))
            head = unpacked_start(head, file.compression)
    file = sniffed(file, head, reading, reading.encoding)
    # Earlier releases joined such rows, where the reader may now stop.
    is_doubtful = file.format == "tsv" and not reading.format and _OPEN_QUOTE.search(head)
    return file._replace(revision=" with checked quotes") if is_doubtful else file


def _corpus_of(root: Location, files: list[File], reading: ReadOptions) -> list[File]:
    """A file that is named itself is never passed over."""
    if len(files) == 1 and files[0].location.path == root.path:
        if files[0].format in ("media", "foreign"):
            raise unreadable_error(files[0])
        is_ours = files[0].format == "ours"
        files = [files[0]._replace(format=reading.format or "text")] if is_ours else files
        return _of_split(files, None, root.name, reading)
    folder = Folder(root, files, reading)
    admitted = list(map(folder.admitted, files))
    if others := [f.location.name for f, kept in zip(files, admitted, strict=True) if not kept]:
        names = sorted(set(others))
        log.info(
            "Passing over %s beside the corpus in %s: %s%s.",
            *(plural(len(others), "file"), root, ", ".join(names[:_NAMES_SHOWN])),
            " and others" if len(names) > _NAMES_SHOWN else "",
        )
    files = folder.without_repeats([file for file in admitted if file])
    folder.check_alike(files)
    common = common_folder(files)
    return _of_split(files, folder.splits_of(files, len(common)), root.at(common).name, reading)


def _of_split(
    files: list[File], splits: list[str | None] | None, name: str, reading: ReadOptions
) -> list[File]:
    """Without several `splits`, all is for training, unless a name says otherwise."""
    if not (wanted := reading.one_split):
        return files
    if splits is None:
        splits = [split_in(name) or split_in(file.location.name) for file in files]
        splits = [None] * len(files) if wanted == "train" and None in splits else splits
    return [
        file._replace(is_one_split=bool(split))
        for file, split in zip(files, splits, strict=True)
        # An archive's members may have splits of their own.
        if (split or (wanted if file.format in ARCHIVES else "train")) == wanted
    ]


def _revised(files: list[File], reading: ReadOptions) -> list[File]:
    """Mark the files whose stored work must not serve, though their stamps are the same.

    Earlier releases went by names alone, and knew neither archives, WET, binaries nor partitions.
    """
    as_tables, tested = reads_tables(files), canonical(reading.where) or {}
    revised, nonce = [], f" at {os.urandom(8).hex()}"
    for file in files:
        then = kind_by_suffix(file)
        if reading.format or then != file.format:
            then = named(file.location, 0, "", reading).format
        is_new = then in (*ARCHIVES, "wet", "foreign")
        is_text = then in DELIMITED and not (as_tables or reading.format)
        revision = file.revision + ("" if file.stamp else nonce)
        if is_new or file.format != ("text" if is_text else then):
            revision += f" as {file.format}" + " of one split" * file.is_one_split
        if file.is_optional and file.format == "text" and reading.on_invalid != "error":
            revision += " unless it is binary"
        if tested and file.format not in COLUMNAR and tested.keys() & partition_of(file.location):
            revision += " in a partition"
        revised.append(file._replace(revision=revision) if revision else file)
    return revised
