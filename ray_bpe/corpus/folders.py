"""Which files of a folder, a glob or an archive are its corpus.

In a dataset, the text is in the data files, and what lies beside them is not meant. In a source
tree, every file is text, even a small JSON or CSV file, and binaries are passed over.
"""

import os
import re
from collections.abc import Iterator, Sequence

from ray_bpe.corpus.files import ARCHIVES, COLUMNAR, File, kind_by_suffix
from ray_bpe.corpus.sniffing import SMALL_BYTES, unreadable_error
from ray_bpe.errors import InputError
from ray_bpe.settings.inputs import ReadOptions

_CODE = re.compile(
    "c|cc|cpp|cs|css|dart|ex|go|h|hpp|hs|html|ipynb|java|jl|js|jsx|kt|lua|m|md|ml|php|pl|py|pyi|r"
    "|rb|rs|rst|scala|sh|sql|swift|tex|toml|ts|tsx|vue|yaml|yml|zig"
)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|eval(?:uation)?)"
    r"|(?P<validation>val(?:id(?:ation)?)?|dev))(?:set)?(?![a-z])",
    re.IGNORECASE,
)
# A name that says nothing else, as `test/` or `validation-00000-of-00002.parquet`.
_HELD_OUT = re.compile(r"(^|/|split=)(test|valid(ation)?)([./]|[-_]?\d)", re.IGNORECASE)
_MINOR = 0.1  # of a folder's bytes


class Folder:
    """Tells from some or all of the files what kind of folder it is. `name` is for messages.

    `is_optional` is that of an archive's file.
    """

    def __init__(
        self, name: object, files: Sequence[File], reading: ReadOptions, is_optional: bool = False
    ) -> None:
        self._name, self._reading, self._is_optional = name, reading, is_optional
        meant = [f for f in files if f.format not in ("media", "ours") and not f.is_companion]
        plain = [file for file in meant if file.format == "text"]
        data = [file for file in meant if file.format not in ("text", "foreign")]
        self._plain_bytes, self._data_bytes = _size(plain), _size(data)
        self._is_dataset = self._data_bytes > self._plain_bytes
        # In a small project, one table or lock file may outweigh the code.
        are_few = len(data) <= len(plain) and self._data_bytes < SMALL_BYTES
        are_few &= all(f.format in ARCHIVES or (f.is_everyday and not f.has_field) for f in data)
        self.is_tree = any(map(is_code, plain)) and (are_few or not self._is_dataset)

    def admitted(self, file: File) -> File | None:
        """Return a file as it is to be read, or None to pass it over."""
        may_be_binary = self.is_tree or self._is_optional
        if file.format in ("media", "ours") or (file.format == "foreign" and may_be_binary):
            return None
        if file.format == "foreign":
            raise unreadable_error(file)
        if self.is_tree and file.format in (*ARCHIVES, *COLUMNAR):
            return file._replace(is_optional=self._is_incidental(file))
        if self.is_tree:
            is_json = file.format in ("json", "jsonl") and file.suffix not in ("jsonl", "ndjson")
            if (file.is_everyday or is_json) and self._is_incidental(file):
                file = file._replace(format="text")
            is_known = file.is_sniffed or is_code(file) or file.suffix == "txt"
            return file if is_known or file.format != "text" else file._replace(is_optional=True)
        is_beside_data = self._is_dataset or file.format != "text"
        return None if is_beside_data and file.is_companion else file

    def check_alike(self, files: Sequence[File]) -> None:
        """Refuse plain text that admitted data files outweigh: it is likely a script or a log."""
        plain = [f for f in files if f.format == "text" and f.size and not f.is_companion]
        records = _size([file for file in files if file.format not in ("text", *ARCHIVES)])
        strays = plain if records > _size(plain) else []
        if _size([file for file in strays if file.suffix == "txt"]) > _MINOR * records:
            strays = [file for file in strays if file.suffix != "txt"]  # so much is no note
        if self._is_dataset and not self.is_tree:  # archives may hold the same kind of text
            strays = strays or list(filter(is_code, plain))
        if strays:
            raise InputError(
                f"{self._name} has plain text among its data files, such as {strays[0].location}: "
                "name each kind that you mean with a glob of its own, or pass --format text to "
                "read all as plain text"
            )

    def splits_of(self, files: Sequence[File], start: int) -> list[str | None] | None:
        """Return each file's split if this is a dataset with several. Paths count from `start`."""
        splits = [split_in(file.location.path[start:]) for file in files]
        marked = [f for f, split in zip(files, splits, strict=True) if split and not is_code(f)]
        found = {split_in(file.location.path[start:]) for file in marked}
        has_splits = "train" in found and len(found) > 1 and 2 * _size(marked) > _size(files)
        names = sorted({split or "train" for split in splits})
        if len(names) > 1 and not self.is_tree:  # most of a dataset may bear no split's name
            data = (file.location.path[start:] for file in files if file.format != "text")
            has_splits = has_splits or any(map(_HELD_OUT.search, data))
        if has_splits and not self._reading.dataset_split:
            raise InputError(
                f"{self._name} has the splits {', '.join(names)}: pass --dataset-split "
                f"{'train' if 'train' in names else names[0]} to read one, or --dataset-split all"
            )
        return splits if has_splits else None

    def without_repeats(self, files: list[File]) -> list[File]:
        """A source tree may link to a few of its own files, or hold a packed copy."""
        again = {second for _, second in repeats(files)} if self.is_tree else set()
        is_minor = again and _size(list(again)) < _MINOR * _size(files)
        return [file for file in files if file not in again] if is_minor else files

    def _is_incidental(self, file: File) -> bool:
        if self._reading.names_fields or self._reading.format or file.has_field:
            return False
        return file.size < max(SMALL_BYTES, _MINOR * self._plain_bytes) or file.is_companion


def split_in(path: str) -> str | None:
    """The outermost name decides, so `train/test-cases.txt` is for training."""
    match = _SPLIT.search(path)
    return match and match.lastgroup


def common_folder(files: Sequence[File]) -> str:
    """Return the start that all paths share, up to its last "/"."""
    start = os.path.commonprefix([file.location.path for file in files])  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def same_files(files: Sequence[File]) -> Iterator[tuple[int, int]]:
    """Yield the indices of two that are one file, by the same name or through a link."""
    alike: dict[tuple[int, str], list[int]] = {}
    for index, file in enumerate(files):
        alike.setdefault((file.size, file.stamp), []).append(index)
    for (size, _), indices in alike.items():
        by_url: dict[str, list[int]] = {}
        for index in indices if size and len(indices) > 1 else ():
            earlier = by_url.setdefault(files[index].location.real_url, [])
            yield from ((first, index) for first in earlier)
            earlier.append(index)


def repeats(files: Sequence[File], by_name_only: bool = False) -> Iterator[tuple[File, File]]:
    """Yield two that are one file, or that are named as one is when it is packed or converted."""
    if not by_name_only:
        yield from ((files[first], files[second]) for first, second in same_files(files))
    firsts: dict[str, File] = {}
    archives = [file for file in files if file.format in ARCHIVES]
    for file in sorted(files, key=lambda file: file.format in ARCHIVES) if archives else files:
        first = firsts.setdefault(_stem(file), file) if file.size else file
        if first.location.path != file.location.path:
            yield first, file
    stems = {_stem(archive): archive for archive in archives}
    for file in files if stems else ():
        path = file.unpacked_path
        ends = [match.start() for match in re.finditer(r"/|\.txt$", path)]
        yield from ((file, stems[path[:end]]) for end in ends if path[:end] in stems)


def repeat_error(first: File, second: File) -> InputError:
    one, other = first.location, second.location
    if one.real_url == other.real_url:
        cause = f"{one} is given twice" if one.path == other.path else f"{other} is {one} again"
        remedy = "name it once"
    else:
        cause, remedy = f"{other} seems to hold the text of {one}", "leave one out, or rename it"
    return InputError(f"{cause}: {remedy}; to count text more than once, give its source a weight")


def _stem(file: File) -> str:
    """`a.jsonl.gz` and `a.parquet` share one. Plain text keeps its suffix, for `a.c` and `a.h`."""
    path = file.unpacked_path
    if "text" in (file.format, kind_by_suffix(file)):
        return path
    return re.sub(r"(\.(jsonl?|csv|tsv))?\.[a-z]+$", "", path, count=1, flags=re.IGNORECASE)


def is_code(file: File) -> bool:
    return file.format == "text" and bool(_CODE.fullmatch(file.suffix))


def _size(files: Sequence[File]) -> int:
    return sum(file.size for file in files)
