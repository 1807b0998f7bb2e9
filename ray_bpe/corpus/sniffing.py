"""What a file's first bytes say of it, so that no container or binary is taken for text.

The driver looks at a few files, and may correct their formats. Workers look at the rest, and never
choose another format: how a file is read must be known when a run's fingerprint is made.
"""

import codecs
import json
import re

from ray_bpe.corpus.files import ARCHIVES, COLUMNAR, DELIMITED, File, Kind, kind_by_suffix
from ray_bpe.errors import InputError
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.storage.own_files import OWN_OPENING

HEAD_BYTES = 1 << 16
POINTER_SIZES = range(120, 150)  # of the files that Git LFS leaves in place of the data
SMALL_BYTES = 1 << 20  # a file of records that is larger is hardly a setting or a fixture

_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n")
_SIGNATURES = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0\0|\xff{4}..\0\0",
    "zip": rb"PK\x03\x04",
    "tar": rb".{257}ustar(?:\x0000|  \0)",
    "wet": rb"WARC/1\.[01]\r?\n",
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "foreign": rb"%PDF-\d\.\d|\x89PNG\r\n|\xff\xd8\xff|\x7fELF|7z\xbc\xaf|Rar!\x1a|Obj\x01"
    rb"|SQLite format 3\0|\x04\x22\x4d\x18|\x93NUMPY",
    "ours": OWN_OPENING,
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, start in _SIGNATURES.items()), re.S
)
_COMPRESSIONS = ("gzip", "zstd", "bz2", "xz")
_PRINTING = bytes([*range(9, 14), 27, *range(32, 256)])
_BINARY_BYTES = range(256, 4096)  # how many are looked at. A tenth of random bytes are controls
_UTF16 = re.compile(rb"(?:[\t-~]\0){8}|(?:\0[\t-~]){8}")
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*[{\]"]|\{\s*")')
_OPEN_FIRST_LINE = re.compile(r"\[|[^\r\n]*[\[{,][ \t]*[\r\n]")
_FIRST_RECORD = re.compile(r'\[?\s*(\{\s*")')
_CELLS = re.compile('[,;\t|"]')
_DECODER = json.JSONDecoder(strict=False, parse_int=float)


def compression_of(head: bytes) -> str | None:
    kind = _signed(head)
    return kind if kind in _COMPRESSIONS else None


def refuse_pointer(name: object, head: bytes) -> None:
    if _POINTER.match(head):
        raise InputError(
            f"{name} is a Git LFS pointer, not the data: run `git lfs pull` in its repository"
        )


def sniffed(file: File, head: bytes, reading: ReadOptions, encoding: str) -> File:
    """Return the file with the format that its first unpacked bytes show."""
    format, has_field = _format_of(file, head, reading, encoding)
    return file._replace(format=format, is_sniffed=True, has_field=has_field)


def _format_of(file: File, head: bytes, reading: ReadOptions, encoding: str) -> tuple[Kind, bool]:
    refuse_pointer(file.location, head)
    kind, has_field = _signed(head), False
    if kind == "zip" and file.suffix.isalpha() and file.suffix != "zip":
        kind = "foreign"  # a document or a package
    if kind in _COMPRESSIONS:
        kind = "foreign"
    if reading.format and kind in ("wet", *COLUMNAR):
        kind = "foreign" if reading.format == "text" and kind != "wet" else None
    if kind is None and not reading.format and file.format in ("text", "jsonl", *DELIMITED):
        kind, has_field = _kind_of_text(file, head, reading, encoding)
    format: Kind = kind or file.format  # type: ignore[assignment]
    if format == "text" and reading.separator:
        _check_line_ends(file, head.decode(encoding, "replace"), reading.separator)
    return format, has_field


def is_to_be_read(file: File, head: bytes, reading: ReadOptions) -> bool:
    """Raise if a file, whose text starts so in UTF-8, is not what the driver took it for."""
    format, has_field = _format_of(file, head, reading, "utf-8")
    if format == file.format or file.format == "json" == format[:4]:
        return True
    found = file._replace(format=format, has_field=has_field)
    if found.format in ("foreign", "ours"):
        if file.is_optional:
            return False
        raise unreadable_error(found)
    is_data = found.has_field or reading.names_fields or file.size > SMALL_BYTES
    may_be_text = file.format == "text" and (file.is_everyday or not is_data)
    if not (may_be_text and found.format in ("json", "jsonl")):
        remedy = "rename it" if found.format in ARCHIVES else "pass --format"
        raise InputError(
            f"{file.location} holds {found.format}, unlike its name and the files beside it: "
            f"{remedy}, or give it a source of its own"
        )
    return True


def unreadable_error(file: File) -> InputError:
    if file.format == "ours":
        return InputError(f"{file.location} is a tokenizer or a report: move it out of the corpus")
    is_named_so = kind_by_suffix(file) in ("media", "foreign")
    what = f"a .{file.suffix} file" if is_named_so else "binary, not text"
    return InputError(
        f"{file.location} is {what}: unpack or convert it to text, JSON Lines or Parquet, or name "
        "the other files with a glob"
    )


def _check_line_ends(file: File, text: str, separator: str) -> None:
    if separator not in text and (theirs := separator.replace("\n", "\r\n")) in text:
        raise InputError(
            f"{file.location} has Windows line ends, which the separator {separator!r} does not "
            f"match: convert them, or give {theirs!r}"
        )


def _signed(head: bytes) -> str | None:
    match = _SIGNATURE.match(head)
    return match and match.lastgroup


def _kind_of_text(
    file: File, head: bytes, reading: ReadOptions, encoding: str
) -> tuple[Kind | None, bool]:
    """Return a format if it is another than the name's, and whether the text field is there."""
    if not encoding.startswith("utf-8"):
        head = head.decode(encoding, "replace").encode(errors="replace")
    elif _UTF16.match(head):
        order = "le" if head[0] else "be"
        raise InputError(f"{file.location} looks like UTF-16: pass --encoding utf-16-{order}")
    elif file.format == "text" and _is_binary(head[: _BINARY_BYTES.stop]):
        return "foreign", False
    if file.format not in DELIMITED and file.suffix not in ("ipynb", "map") and _JSON.match(head):
        return _kind_of_json(file, head.decode("utf-8-sig", "replace").lstrip(), reading)
    if file.format in DELIMITED or (file.format == "text" and not file.suffix.isalpha()):
        header = head[:4096].decode("utf-8-sig", "replace").lstrip().partition("\n")[0]
        names = [name.strip().casefold() for name in _CELLS.split(header)]
        has_field = reading.text_fields[0].casefold() in names
        if file.format == "text" and has_field and len(names) > 1 and " " not in header:
            return "tsv" if "\t" in header else "csv", True
        return None, has_field and file.format in DELIMITED
    return None, False


def _kind_of_json(file: File, text: str, reading: ReadOptions) -> tuple[Kind | None, bool]:
    """Under a name of plain text, one object that lacks the field is a notebook or the like."""
    kind: Kind = "json" if _OPEN_FIRST_LINE.match(text) else "jsonl"
    field, first = reading.text_fields[0], _FIRST_RECORD.match(text)
    key, is_one = re.split(r"[.\[]", field)[0], kind == "json" and text[0] == "{"
    try:
        record, end = _DECODER.raw_decode(text, first.start(1) if first else len(text))
        has_field = isinstance(record.get(field), str) or (key != field and key in record)
        is_records = not text[end:].strip() or text[end:].lstrip()[0] in "{,]"
        is_records &= has_field or not is_one
    except (ValueError, RecursionError):  # it may be longer than the head
        is_records = bool(first) and not is_one and "\n" not in text.rstrip()
        has_field = is_records and f'"{key}":' in text
    return kind if is_records or file.format != "text" else None, has_field


def _is_binary(head: bytes) -> bool:
    is_too_short = len(head) < _BINARY_BYTES.start and bytes(8) not in head
    if is_too_short or head.startswith((codecs.BOM_LE, codecs.BOM_BE)):
        return False
    has_controls = 20 * len(head.translate(None, _PRINTING)) > len(head)
    return has_controls and "\ufffd" in head.decode(errors="replace")[:-1]
