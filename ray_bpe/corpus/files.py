"""The files of a corpus, each with the format that its name tells."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.logs import log, plural
from ray_bpe.settings.inputs import Format
from ray_bpe.storage.copies import as_original
from ray_bpe.storage.drivers.base import Info, stamp_of
from ray_bpe.storage.drivers.gcs import is_stored_gzipped
from ray_bpe.storage.listing import expand
from ray_bpe.storage.location import UNDECODED, Location
from ray_bpe.storage.own_files import is_shard_to_read, own_file_test

_COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "bz2": "bz2",
    "xz": "xz",
}
_FORMATS: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "arrows": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
}
_TABLES_IF_ASKED: dict[str, Format] = {"csv": "csv", "tsv": "tsv"}
COLUMNAR = ("parquet", "arrow")
# After ".parquet", these name the codec of its pages.
_CODECS = {*_COMPRESSIONS, "snappy", "lz4", "br", "brotli"}
_UNREADABLE = {"zip", "tar", "tgz", "7z", "rar", "lz4", "br", "orc", "avro"}
# What file systems and batch tools leave beside data. Other names with a leading "_" are data.
_MARKER = re.compile(
    r"\..*|.*\.crc|_SUCCESS|_(common_)?metadata|_temporary|_delta_log|_(started|committed)_.*"
    r"|.*_\$folder\$|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
)
# What a dataset keeps beside its data. Among plain text, these are text like any other.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|(data(set)?[-_]?)(card|sheet))"
    r"([-_][\w-]+(\.\d)?)?(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_(infos?|dict)|state|(dataset-)?metadata|croissant)\.json"
    r"|cache-[0-9a-f]{16}\w*\.arrow|.*\.lock",
    re.IGNORECASE,
)
_NAMES_SHOWN = 4


class File(NamedTuple):
    location: Location
    size: int
    stamp: str  # an etag or a time: it changes when the content does
    format: Format
    compression: str | None


def list_files(
    urls: Sequence[str],
    options: Mapping[str, Any],
    format: Format | None = None,
    own_files: str | None = None,
    names_fields: bool = False,
) -> list[File]:
    """Return all files in order of name, or raise.

    No folder or glob takes in what runs have written, or the URLs that match `own_files`. CSV and
    TSV are tables only if the user `names_fields`.
    """
    named: list[tuple[str, File]] = []
    is_own = own_file_test(own_files)
    formats = _FORMATS | _TABLES_IF_ASKED if names_fields else _FORMATS
    for url in urls:
        root = Location.of(url, options)
        found = expand(root, _MARKER)
        paths = [path for path in found if path == root.path or not is_own(root.at(path))]
        paths = paths or [path for path in found if is_shard_to_read(root.at(path), own_files)]
        files = [_describe(root.at(path), found[path], format, formats) for path in paths]
        if not files:
            raise InputError(f"no file matches {root}: check the path")
        named += [(str(file.location), file) for file in _without_companions(files, root)]
    named.sort(key=lambda pair: pair[0])
    times = Counter(name for name, _ in named)
    _warn("Files listed more than once count each time", [n for n in times if times[n] > 1])
    _warn(
        "A change that keeps a file's size goes unnoticed where the store gives no ETag or time",
        [name for name, file in named if not file.stamp],
    )
    files = [file for _, file in named]
    plain = [file for file in files if file.format == "text" and not format]
    _warn(
        "Without --text-field, CSV and TSV are read as plain text, with all their columns",
        [str(file.location) for file in plain if is_named_as_table(file)],
    )
    if _are_mostly_records(files):
        _warn(
            "Some files among the data files are read as plain text",
            [str(file.location) for file in plain if not is_named_as_table(file)],
        )
    return files


def is_named_as_table(file: File) -> bool:
    inner, outer = _last_suffixes(file.location.name)
    return (inner if outer in _COMPRESSIONS else outer) in _TABLES_IF_ASKED


def no_fields_error(setting: str, file: File) -> ConfigError:
    remedy = "--text-field" if is_named_as_table(file) else "--format if it holds records"
    return ConfigError(
        f"{setting} is set, but {file.location} is read as plain text, which has no fields: pass "
        f"{remedy}, or drop the setting for this source"
    )


def compression_in_name(name: str) -> str | None:
    return _COMPRESSIONS.get(_last_suffixes(name)[1])


def _without_companions(files: list[File], root: Location) -> list[File]:
    """Leave out the card, licence and metadata files, if the others are a dataset."""
    data = [file for file in files if not _COMPANION.fullmatch(file.location.name)]
    if len(data) == len(files) or not _are_mostly_records(data):
        return files
    names = sorted({file.location.name for file in files} - {file.location.name for file in data})
    log.info(
        "Passing over %s beside the data in %s: %s%s. To read one, name it as an input.",
        *(plural(len(files) - len(data), "file"), root, ", ".join(names[:_NAMES_SHOWN])),
        " and others" if len(names) > _NAMES_SHOWN else "",
    )
    return data


def _are_mostly_records(files: list[File]) -> bool:
    return sum(-file.size if file.format == "text" else file.size for file in files) > 0


def _warn(problem: str, names: list[str]) -> None:
    if names:
        log.warning("%s: %s, such as %s.", problem, plural(len(names), "file"), names[0])


def _last_suffixes(name: str) -> list[str]:
    """Return the last two, with "" for one that is absent."""
    return ["", "", *name.lower().partition("?")[0].split(".")[1:]][-2:]


def _describe(
    location: Location, info: Info, format: Format | None, formats: dict[str, Format]
) -> File:
    if info["type"] != "file" or info.get("size") is None:
        raise InputError(f"{location} is not a regular file of known size: copy its text to one")
    if UNDECODED.search(location.path):
        raise InputError(f"the name of {location} is not UTF-8: rename the file")
    format, compression = _kind_of(location, format, formats)
    if is_stored_gzipped(info):
        if format in COLUMNAR or compression not in (None, "gzip"):
            raise InputError(
                f"{location} is {compression or format.title()} inside gzip, by its "
                "Content-Encoding: upload it again as it is"
            )
        compression = "gzip"
    size, stamp = int(info["size"]), stamp_of(info)
    return File(as_original(location, size, stamp), size, stamp, format, compression)


def _kind_of(
    location: Location, format: Format | None, formats: dict[str, Format]
) -> tuple[Format, str | None]:
    """Return a file's format and its compression."""
    inner, outer = _last_suffixes(location.name)
    if (format or (outer in _CODECS and _FORMATS.get(inner))) == "parquet":
        return "parquet", None
    compression = _COMPRESSIONS.get(outer)
    suffix = inner if compression else outer
    if format is None and suffix in _UNREADABLE:
        raise InputError(
            f"{location} is a .{suffix} file: unpack it to text, JSON Lines or Parquet, "
            "or pass --format if it is one of those"
        )
    format = format or formats.get(suffix, "text")
    if format == "arrow" and compression:
        raise InputError(f"{location} is Arrow inside {compression}: decompress it first")
    return format, compression
