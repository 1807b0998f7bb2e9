"""A file of a corpus, and what its name says of it."""

import re
from typing import Literal, NamedTuple

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.settings.inputs import Format, ReadOptions
from ray_bpe.storage.location import Location

# No reader takes the last three: what holds no text, what we cannot read, and what runs write.
Kind = Format | Literal["tar", "zip", "media", "foreign", "ours"]
ARCHIVES, COLUMNAR, DELIMITED = ("tar", "zip"), ("parquet", "arrow"), ("csv", "tsv")

_COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "bz2": "bz2",
    "xz": "xz",
}
_PACKED_TARS = {"tgz": "gzip", "tzst": "zstd", "tbz": "bz2", "tbz2": "bz2", "txz": "xz"}
_SUFFIXES: dict[Kind, str] = {
    "jsonl": "jsonl ndjson json",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "csv": "csv",
    "tsv": "tsv",
    "wet": "wet",
    "tar": "tar",
    "zip": "zip",
    "media": "jpg jpeg png gif webp bmp tif tiff ico icns wav mp3 flac ogg opus m4a mp4 avi mov "
    "mkv webm ttf otf woff woff2 eot",
    "foreign": "7z rar lz4 br orc avro lance mds tfrecord sqlite pdf docx xlsx pptx odt ods epub "
    "npy npz pkl safetensors so dll dylib exe jar whl pyc",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# After ".parquet", these name the codec of its pages.
_CODECS = {*_COMPRESSIONS, "snappy", "lz4", "br", "brotli"}
_ENDING = re.compile(rf"(\.({'|'.join(_COMPRESSIONS)}))?$", re.IGNORECASE)
# What a dataset keeps beside its data. Among plain text, these are text like any other.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|(data(set)?[-_]?)(card|sheet))"
    r"([-_][\w-]+(\.\d)?)?(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_(infos?|dict)|state|(dataset-)?metadata|croissant|package-lock)\.json"
    r"|(md5|sha\d+|check)sums?(\.txt)?|.*\.(lock|md5|sha\d+)|cache-[0-9a-f]{16}\w*\.arrow",
    re.IGNORECASE,
)
# What file systems and batch tools leave beside data. Other names with a leading "_" are data.
MARKER = re.compile(
    r"\..*|.*\.crc|_SUCCESS|_(common_|spark_)?metadata|_temporary|_delta_log"
    r"|_(started|committed)_.*|.*_\$folder\$|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
)


class NoColumnError(InputError):
    """A Parquet or Arrow file lacks a column that a setting names."""


class File(NamedTuple):
    """A stored file, or a member of an archive."""

    location: Location
    size: int
    stamp: str  # an etag or a time: it changes when the content does
    format: Kind
    compression: str | None
    suffix: str = ""  # in lower case, and before that of any compression
    is_companion: bool = False  # whether it is named like what a dataset keeps beside its data
    is_sniffed: bool = False  # whether its first bytes were seen to fit its format
    has_field: bool = False  # whether they showed the text field
    is_optional: bool = False  # whether a worker passes over it if it turns out to be no text
    is_one_split: bool = False  # whether `dataset_split` chose all of it, by its path
    revision: str = ""  # it sets apart the work of runs that read the same bytes in another way

    @property
    def version(self) -> tuple[str, int, str]:
        return str(self.location), self.size, self.stamp + self.revision

    @property
    def may_be_plain(self) -> bool:
        return self.format in ("text", *ARCHIVES)

    @property
    def is_everyday(self) -> bool:
        """Whether its name is as common among code as in a dataset. It may then be plain text."""
        return self.suffix in ("json", *DELIMITED)

    @property
    def unpacked_path(self) -> str:
        return _ENDING.sub("", self.location.path, 1) if self.compression else self.location.path


def named(location: Location, size: int, stamp: str, reading: ReadOptions) -> File:
    """Go by the name, or by `format`. For an archive, that is the format of its members."""
    inner, outer = _last_suffixes(name := location.name)
    compression = _COMPRESSIONS.get(outer) or _PACKED_TARS.get(outer)
    suffix = "tar" if outer in _PACKED_TARS else inner if compression else outer
    kind = _KINDS.get(suffix, "text")
    if reading.format and kind not in (*ARCHIVES, "media"):
        kind = reading.format
    if outer in _CODECS and (reading.format or _KINDS.get(inner)) == "parquet" and suffix != "tar":
        kind, compression = "parquet", None
    return File(location, size, stamp, kind, compression, suffix, bool(_COMPANION.fullmatch(name)))


def kind_by_suffix(file: File) -> Kind:
    return _KINDS.get(file.suffix, "text")


def no_fields_error(setting: str, file: File) -> ConfigError:
    return ConfigError(
        f"{setting} is set, but {file.location} is read as plain text, which has no fields: pass "
        "--format if it holds records, or drop the setting for this source"
    )


def compression_in_name(name: str) -> str | None:
    return _COMPRESSIONS.get(_last_suffixes(name)[1])


def _last_suffixes(name: str) -> list[str]:
    """Return the last two, with "" for one that is absent."""
    return ["", "", *name.lower().partition("?")[0].split(".")[1:]][-2:]
