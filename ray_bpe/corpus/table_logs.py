"""Delta, Iceberg and Hudi tables, whose folders keep the files of rows that were deleted.

A Delta log is replayed, from its last checkpoint on. The others are refused.
"""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import msgspec

from ray_bpe.corpus.files import File
from ray_bpe.errors import InputError, PassingStorageError, StorageError
from ray_bpe.logs import log, plural
from ray_bpe.storage.location import Location
from ray_bpe.storage.requests import side_by_side

_LOG = re.compile(
    r"/(?:(?P<Delta>_delta_log)|(?P<Hudi>\.hoodie(?:_partition_metadata.*)?)"
    r"|(?P<Iceberg>metadata/[^/]+\.metadata\.json))$"
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # in each name that they write
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*$")
_DELTA_FILE = re.compile(r"(\d{20})\.(?:json|(checkpoint)(?:\.\d{10}\.(\d{10}))?\.parquet)")


class Tables:
    """Finds the tables that some files belong to, and looks at each only once."""

    def __init__(self) -> None:
        self._above: dict[str, list[str]] = {}
        self._live: dict[str, set[str]] = {}

    def live_files(self, files: list[File], folder: Location, seen: Iterable[str]) -> list[File]:
        """`folder` holds all the files, and `seen` has every path that their listing met."""
        parquet = [file for file in files if file.format == "parquet"]
        if not parquet:
            return files
        above = self._paths_above(folder) if _UUID.search(parquet[0].location.name) else ()
        logs = filter(None, map(_LOG.search, (*seen, *above)))
        kinds = {match.string[: match.start()]: match.lastgroup for match in logs}
        live = [file for file in files if self._is_live(file, kinds)] if kinds else files
        if dead := len(files) - len(live):
            log.info("Passing over %s in %s, by its Delta log.", plural(dead, "file"), folder)
        return live

    def _is_live(self, file: File, kinds: dict[str, str | None]) -> bool:
        root = path = file.location.path
        while root and root not in kinds:
            root = root.rpartition("/")[0]
        if root not in kinds:
            return True
        if kinds[root] != "Delta":
            raise _refusal(file.location.at(root), f"a table of {kinds[root]}")
        if root not in self._live:
            self._live[root] = _replayed(file.location.at(root))
        return path[len(root) + 1 :] in self._live[root]

    def _paths_above(self, folder: Location) -> list[str]:
        """A listing of one partition, or of Iceberg's `data/`, does not meet the log."""
        root = folder.at(_PARTITIONS.sub("", folder.path.rstrip("/"), 1))
        if root.path not in self._above:
            try:
                found = [at for name in ("_delta_log", ".hoodie") if (at := root / name).exists()]
                found += (root.parent / "metadata").children() if root.name == "data" else ()
            except PassingStorageError:
                raise
            except StorageError:  # a store may refuse to say what lies outside the input
                found = []
            self._above[root.path] = [location.path for location in found]
        return self._above[root.path]


def _replayed(root: Location) -> set[str]:
    """Return the paths of a Delta table's live files, from its root."""
    live: dict[str, Any] = {}
    for actions in side_by_side(_actions, _log_files(root)):
        for action in actions:
            if action.get("sidecar"):
                raise _refusal(root, "a Delta table with checkpoints of version 2")
            live.pop((action.get("remove") or {}).get("path", ""), None)
        live |= {add["path"]: add for action in actions if (add := action.get("add"))}
    if any(add.get("deletionVector") or re.match(r"/|\w+:/", path) for path, add in live.items()):
        raise _refusal(root, "a Delta table with deletion vectors or files elsewhere")
    return set(map(unquote, live))


def _log_files(root: Location) -> list[Location]:
    """Return the last whole checkpoint's parts, and then the commits that follow it."""
    commits: dict[int, Location] = {}
    checkpoints: dict[tuple[int, int], list[Location]] = {}  # by version and number of parts
    for file in (root / "_delta_log").children():
        if (match := _DELTA_FILE.fullmatch(file.name)) and match[2]:
            checkpoints.setdefault((int(match[1]), int(match[3] or 1)), []).append(file)
        elif match:
            commits[int(match[1])] = file
    last = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    later = sorted(version for version in commits if version > last[0])
    if not (commits or checkpoints) or (later and later[-1] - last[0] != len(later)):
        raise _refusal(root, "a Delta table whose log is not whole")
    return [*checkpoints.get(last, ()), *(commits[version] for version in later)]


def _actions(file: Location) -> list[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    data = file.read()
    try:
        if file.name.endswith(".json"):
            return msgspec.json.Decoder(dict[str, Any]).decode_lines(data)
        columns = ["add.path", "add.deletionVector", "sidecar.path"]
        return list(pq.ParquetFile(pa.BufferReader(data)).read(columns).to_pylist())
    except (ValueError, OSError, pa.ArrowException) as error:
        raise InputError(f"{file} is damaged ({error}): fetch the table again") from None


def _refusal(root: Location, what: str) -> InputError:
    return InputError(
        f"{root} is {what}, whose files may hold deleted rows: export it to plain Parquet"
    )
