"""The folder of a run's shards, which never holds those of two runs.

_receipts/claim.json    written first: the fingerprint of the run that writes here
shard-00012-00000.bin   the first shard of split 12; each file appears whole or not at all
_receipts/00012.json    written after all shards of split 12, with their checksums
manifest.json           written last: the list of all shards
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.formats.export import batches, joined, with_commas
from ray_bpe.storage import versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import SHARDS
from ray_bpe.storage.requests import side_by_side
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows

VERSION = 1  # of the manifest, and of receipts
MANIFEST_FILE, _CLAIM = "manifest.json", "_receipts/claim.json"


class Checksum(msgspec.Struct, frozen=True):
    bytes: int
    sha256: str


class TokenShard(msgspec.Struct):
    name: str  # that of its files, without a suffix
    source: str
    documents: int
    tokens: int
    files: dict[str, Checksum]


class SourceTotals(msgspec.Struct):
    shards: int
    documents: int
    tokens: int
    text: Totals  # what was read, skipped and replaced


class TokenizerRecord(msgspec.Struct):
    name: str
    digest: str
    vocab_size: int

    @staticmethod
    def of(name: str, model: Model) -> "TokenizerRecord":
        """The digest covers all that decides a text's ids, and not how a file stores that."""
        rows = (
            msgspec.json.encode(some[:, :3].tolist()) for some in batches(as_rows(model.merges))
        )
        merges = msgspec.Raw(joined([b"["], with_commas(some[1:-1] for some in rows), [b"]"]))
        added = sorted(zip(model.added_tokens(), model.named.values(), strict=True))
        rules = model.recipe.identity, model.unit, model.whole_words, model.unknown_id
        digest = hashlib.sha256(msgspec.json.encode((model.tokens, merges, added, rules)))
        return TokenizerRecord(name, digest.hexdigest(), len(model.tokens))


class Manifest(msgspec.Struct):
    fingerprint: str  # of the inputs and of all settings that the shards depend on
    tokenizer: TokenizerRecord
    layout: str
    dtype: str  # of an id, as NumPy names it
    eos_id: int | None
    documents: int
    tokens: int
    sources: dict[str, SourceTotals]
    shards: list[TokenShard]  # in the order of the documents

    def as_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


class Receipt(msgspec.Struct):
    """What a split gave. The claim is a receipt for nothing."""

    fingerprint: str  # of all that its shards depend on
    shards: list[TokenShard] = []
    totals: Totals = msgspec.field(default_factory=Totals)


class ShardFolder(Output):
    kind = SHARDS

    def __init__(self, folder: Location, overwrite: bool, fingerprint: str) -> None:
        super().__init__(folder, overwrite)
        self._fingerprint = fingerprint

    def other_result(self) -> str | None:
        claim = versioned.read_if_sound(self.folder / _CLAIM, "receipt", VERSION, Receipt)
        listed = versioned.read_if_sound(self.folder / MANIFEST_FILE, "manifest", VERSION, Manifest)
        owners = {record.fingerprint for record in (claim, listed) if record}
        if owners == {self._fingerprint} or all("/" in name for name in self.present()):
            return None
        return "shards from other inputs or settings, or another tokenizer"

    def claim(self, folder: Leased, splits: Mapping[str, str]) -> None:
        """Delete the shards that this run would not make too. `splits` has fingerprints by name."""
        if self.other_result():
            receipts = side_by_side(lambda name: read_receipt(folder, name, splits[name]), splits)
            shards = (shard for receipt in receipts if receipt for shard in receipt.shards)
            (folder / _CLAIM).delete()  # so that a crash leaves nothing that vouches for a part
            self.clear(folder, MANIFEST_FILE, _files_of(shards, splits))
        write_receipt(folder, "claim", Receipt(self._fingerprint))

    def publish(self, folder: Leased, manifest: Manifest, splits: Iterable[str]) -> None:
        files = {MANIFEST_FILE: versioned.dump("manifest", VERSION, manifest)}
        self.commit(folder, files, {_CLAIM, *_files_of(manifest.shards, splits)})


def read_receipt(folder: Location, split: str, fingerprint: str) -> Receipt | None:
    found = versioned.read_if_sound(folder / _receipt_name(split), "receipt", VERSION, Receipt)
    return found if found and found.fingerprint == fingerprint else None


def write_receipt(folder: Leased, split: str, receipt: Receipt) -> None:
    (folder / _receipt_name(split)).write(versioned.dump("receipt", VERSION, receipt))


def _files_of(shards: Iterable[TokenShard], splits: Iterable[str]) -> set[str]:
    return {*map(_receipt_name, splits), *(name for shard in shards for name in shard.files)}


def _receipt_name(split: str) -> str:
    return f"_receipts/{split}.json"
