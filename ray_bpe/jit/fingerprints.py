"""Digests the source that a function was made from, wherever the package lies.

That source is the function's module and every module of ours that it imports, directly or not,
since compiled code holds their constants and inlined functions.
"""

import functools
import hashlib
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
# Parsing the modules would cost a warm start a tenth of a second. The linter bans relative imports.
# The pattern starts with the package's name because a search for a fixed start is far quicker.
_IMPORT = re.compile(
    r"(ray_bpe(?:(?<=from .{7})|(?<=import .{7}))[\w.]*)(?: import (\([^)]*\)|.*))?"
)


def fingerprint_of(function: Callable[..., Any]) -> str:
    """Each file is read once a process, so call this on import, before anyone can edit it."""
    function = getattr(function, "__wrapped__", function)
    digest = hashlib.sha256(f"{function.__module__}.{function.__qualname__}".encode())
    digest.update(_digest_with_imports(Path(function.__code__.co_filename)))
    for cell in function.__closure__ or ():
        value = cell.cell_contents
        is_function = hasattr(getattr(value, "__wrapped__", value), "__code__")
        digest.update(fingerprint_of(value).encode() if is_function else pickle.dumps(value))
    return digest.hexdigest()


def source_files(start: Path) -> set[Path]:
    """Return a module's file, and the files of all that it imports from this package."""
    found, unread = {start}, [start]
    while unread:
        new = _read(unread.pop())[1] - found
        found |= new
        unread += new
    return found


@functools.cache
def _digest_with_imports(path: Path) -> bytes:
    return b"".join(sorted(_read(file)[0] for file in source_files(path)))


@functools.cache
def _read(path: Path) -> tuple[bytes, frozenset[Path]]:
    """Return a file's digest, and the files that it imports."""
    source = path.read_bytes()
    return hashlib.sha256(source).digest(), frozenset(_imported_files(source.decode()))


def _imported_files(source: str) -> Iterator[Path]:
    for module, names in _IMPORT.findall(source):
        if file := _file_of(module):
            yield file
        elif package := _file_of(f"{module}.__init__"):
            for name in re.findall(r"(?<!as )\b\w+\b(?<!\bas)", names) or ["__init__"]:
                yield _file_of(f"{module}.{name}") or package


@functools.cache
def _file_of(module: str) -> Path | None:
    file = _ROOT / f"{module.replace('.', '/')}.py"
    return file if file.is_file() else None
