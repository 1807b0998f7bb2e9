"""This module keeps the folder of a run's shards, so that it never holds those of two runs.

_receipts/claim.json    written first: the fingerprint of the run that may write here
shard-00012-00000.bin   the first shard of split 12; each file appears whole or not at all
_receipts/00012.json    written after all shards of split 12, with their checksums
manifest.json           written last
"""

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import ConfigError, FormatError, MissingFileError, StorageError
from ray_bpe.runtime.progress import STATUS_FILE
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.layouts import LAYOUTS
from ray_bpe.token_shards.manifest import (
    MANIFEST_FILE,
    Manifest,
    TokenShard,
    read_manifest,
    write_manifest,
)

T = TypeVar("T")
R = TypeVar("R")

VERSION = 1
DRAFT_NAME = ".shard-{}.partial"
_RECEIPTS, _CLAIM = "_receipts", "claim.json"
_SUFFIXES = "|".join(re.escape(suffix) for layout in LAYOUTS.values() for suffix in layout.files)
_SHARD = re.compile(rf"shard-\d+-\d+(?:{_SUFFIXES})")
_DRAFT = re.compile(r"\.shard-\w+\.partial")
_REQUESTS_AT_ONCE = 16


class Receipt(msgspec.Struct):
    """What a split gave. The claim is a receipt for nothing."""

    fingerprint: str  # of all that its shards depend on
    shards: list[TokenShard] = []
    totals: Totals = msgspec.field(default_factory=Totals)


def own_files(root: Location) -> str:
    """Return a regular expression for the URLs that runs write there."""
    names = _SHARD.pattern, rf"{_RECEIPTS}/.*", re.escape(MANIFEST_FILE), re.escape(STATUS_FILE)
    return f"{re.escape(str(root / ''))}(?:{'|'.join(names)})"


class ShardFolder(NamedTuple):
    """A folder as one run sees it. Only the holder of its lease may `claim` and `finish`."""

    root: Location
    fingerprint: str

    def claim(self, splits: Mapping[str, str], overwrite: bool) -> None:
        """Refuse another run's shards, or else delete those that this run would not make too.

        `splits` has the fingerprint of each split, by name.
        """
        names = [file.name for file in self.root.children()]
        claimed = _fingerprint(lambda: self._read(_CLAIM))
        owners = {claimed} if claimed else set()
        if MANIFEST_FILE in names:
            owners.add(_fingerprint(lambda: read_manifest(self.root)) or claimed or "unknown")
        shards = list(filter(_SHARD.fullmatch, names))
        is_foreign = owners != {self.fingerprint} and bool(shards or MANIFEST_FILE in names)
        if is_foreign and not overwrite:
            raise ConfigError(
                f"{self.root} holds shards from other inputs or settings, or another tokenizer: "
                "pass --overwrite to replace those that differ, or choose another --output"
            )
        if is_foreign:
            # These go first, so that a crash leaves nothing that vouches for a part of the shards.
            (self.root / MANIFEST_FILE).delete()
            (self.root / _RECEIPTS / _CLAIM).delete()
            receipts = _at_once(lambda split: self.receipt(split, splits[split]), splits)
            wanted = {name for r in receipts if r for shard in r.shards for name in shard.files}
            _at_once(Location.delete, (self.root / name for name in shards if name not in wanted))
        self._write(_CLAIM, Receipt(self.fingerprint))

    def check_claim(self) -> None:
        """A worker asks before each change, since it may have outlived its run."""
        if self._read(_CLAIM).fingerprint != self.fingerprint:
            raise StorageError(f"another run has taken over {self.root}: let it finish")

    def receipt(self, split: str, fingerprint: str) -> Receipt | None:
        try:
            receipt = self._read(f"{split}.json")
        except (MissingFileError, FormatError):
            return None
        return receipt if receipt.fingerprint == fingerprint else None

    def write_receipt(self, split: str, receipt: Receipt) -> None:
        self.check_claim()
        self._write(f"{split}.json", receipt)

    def finish(self, manifest: Manifest) -> None:
        """Delete the drafts of lost workers and all unlisted shards, and write the manifest."""
        present = {file.name for file in self.root.children()}
        listed = {name for shard in manifest.shards for name in shard.files}
        if missing := listed - present:
            raise StorageError(f"{self.root / min(missing)} was deleted meanwhile: run again")
        strays = (n for n in present - listed if _SHARD.fullmatch(n) or _DRAFT.fullmatch(n))
        _at_once(Location.delete, (self.root / name for name in strays))
        write_manifest(self.root, manifest)

    def _read(self, name: str) -> Receipt:
        location = self.root / _RECEIPTS / name
        return versioned.parse("receipt", VERSION, location.read(), Receipt, location)

    def _write(self, name: str, receipt: Receipt) -> None:
        (self.root / _RECEIPTS / name).write(versioned.dump("receipt", VERSION, receipt))


def _fingerprint(read: Callable[[], Receipt | Manifest]) -> str | None:
    """A file that is absent or damaged has none."""
    try:
        return read().fingerprint
    except versioned.NewerFormatError:
        raise
    except (MissingFileError, FormatError):
        return None


def _at_once(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(request, items))
