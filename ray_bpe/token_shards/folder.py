"""The folder of a run's shards, which never holds those of two runs.

_receipts/claim.json    written first: the fingerprint of the run that writes here
shard-00012-00000.bin   the first shard of split 12; each file appears whole or not at all
_receipts/00012.json    written after all shards or parts of split 12, with their checksums
_receipts/00012_*.part  its documents, on their way to even shards; gone once all is whole
_receipts/0_00003.json  written after the fourth even shard of the first series
manifest.json           written last: the list of all shards

Readers of Parquet take a whole folder. pyarrow passes over names that begin with `_`, so there the
manifest is `_manifest.json`. `datasets` takes only the files that name a split, if any does.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.formats.export import batches, joined, with_commas
from ray_bpe.formats.foreign import ForeignModel
from ray_bpe.storage import versioned
from ray_bpe.storage.commit import Output
from ray_bpe.storage.lease import Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import SHARDS, Kind
from ray_bpe.storage.requests import side_by_side
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows

VERSION = 1  # of the manifest, and of receipts
TRAIN, VALIDATION = "train", "validation"
_MANIFESTS, _CLAIM = ("manifest.json", "_manifest.json"), "_receipts/claim.json"
_EVEN_RECEIPT = re.compile(r"_receipts/(\d+_\d+)\.json")
_WITHOUT_SPLIT = re.compile(r"shard-\d+-\d+\.parquet")


class Checksum(msgspec.Struct, frozen=True):
    bytes: int
    sha256: str


class TokenShard(msgspec.Struct, omit_defaults=True):
    name: str  # that of its files, from the folder on and without a suffix
    source: str | None  # None if it draws on several
    documents: int  # that begin in it
    tokens: int
    files: dict[str, Checksum]
    assistant_tokens: int = 0
    padding: int = 0  # the tokens that fill the last packed row, and count nowhere else
    split: str | None = None  # TRAIN or VALIDATION, if documents are held out


class Part(msgspec.Struct, frozen=True):
    """A file of `parts.py`."""

    name: str
    checksum: Checksum
    is_held_out: bool
    documents: int
    tokens: int
    longest: int  # of its documents
    blocks: int
    schema: bytes


class SourceTotals(msgspec.Struct, omit_defaults=True):
    shards: int  # that hold this source alone
    documents: int  # as written: with the repeats, and with those that are held out
    tokens: int
    text: Totals  # what was read, skipped and replaced
    validation_documents: int = 0
    validation_tokens: int = 0
    share: float | None = None  # of the tokens to train on, in a mix
    epochs: float | None = None  # how often the shards hold those, with `total_tokens`


class TokenizerRecord(msgspec.Struct):
    name: str
    digest: str
    vocab_size: int

    @staticmethod
    def of(name: str, model: Model) -> "TokenizerRecord":
        """The digest covers all that decides a text's ids, and not how a file stores that."""
        if isinstance(model, ForeignModel):
            return TokenizerRecord(name, hashlib.sha256(model.data).hexdigest(), len(model.tokens))
        rows = (
            msgspec.json.encode(some[:, :3].tolist()) for some in batches(as_rows(model.merges))
        )
        merges = msgspec.Raw(joined([b"["], with_commas(some[1:-1] for some in rows), [b"]"]))
        added = sorted(zip(model.added_tokens(), model.named.values(), strict=True))
        rules = model.recipe.identity, model.unit, model.whole_words, model.unknown_id
        digest = hashlib.sha256(msgspec.json.encode((model.tokens, merges, added, rules)))
        return TokenizerRecord(name, digest.hexdigest(), len(model.tokens))


class Manifest(msgspec.Struct, omit_defaults=True):
    fingerprint: str  # of the inputs and of all settings that the shards depend on
    tokenizer: TokenizerRecord
    layout: str
    dtype: str  # of an id, as NumPy names it
    eos_id: int | None
    documents: int
    tokens: int
    sources: dict[str, SourceTotals]
    shards: list[TokenShard]  # in the order of the documents
    bos_id: int | None = None
    seed: int | None = None  # if anything was drawn by it
    pack: int | None = None

    def as_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


class Receipt(msgspec.Struct, omit_defaults=True):
    """What a task gave. The claim is a receipt for nothing."""

    fingerprint: str  # of all that its files depend on
    shards: list[TokenShard] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807
    totals: Totals = msgspec.field(default_factory=Totals)
    parts: list[Part] = []

    def files(self) -> dict[str, Checksum]:
        parts = {part.name: part.checksum for part in self.parts}
        return parts | {name: file for shard in self.shards for name, file in shard.files.items()}


class _MegatronCaches(Output):
    """Megatron keeps indices beside each shard, and would trust them for any shard of that name."""

    kind = Kind(
        r"(?:train/|validation/)?shard-\d+-\d+/cache/\w+_indices/[^/]+",
        r"train|validation|(?:train/|validation/)?shard-\d+-\d+(?:/cache(?:/\w+_indices)?)?",
        (),
    )


class ShardFolder(Output):
    kind, main_files = SHARDS, _MANIFESTS

    def __init__(self, folder: Location, overwrite: bool, fingerprint: str, layout: str) -> None:
        super().__init__(folder, overwrite)
        self._fingerprint, self._is_dataset = fingerprint, layout == "parquet"

    @property
    def name_ending(self) -> str:
        """For the shards that lie in the folder itself. It is known once that is claimed."""
        return f"-{TRAIN}" if self._is_dataset else ""

    def manifests(self) -> list[Manifest]:
        files = (self.folder / name for name in _MANIFESTS)
        found = (versioned.read_if_sound(file, "manifest", VERSION, Manifest) for file in files)
        return list(filter(None, found))

    def other_result(self) -> str | None:
        claim = versioned.read_if_sound(self.folder / _CLAIM, "receipt", VERSION, Receipt)
        owners = {record.fingerprint for record in (claim, *self.manifests()) if record}
        if owners == {self._fingerprint} or all(n.startswith("_receipts/") for n in self.present()):
            return None
        return "shards from other inputs or settings, or another tokenizer"

    def claim(self, folder: Leased, splits: Mapping[str, str]) -> None:
        """Delete the files that this run would not make too. `splits` has fingerprints by name."""
        if self.other_result():
            receipts = side_by_side(lambda name: read_receipt(folder, name, splits[name]), splits)
            kept = set[str]()
            for name, receipt in zip(splits, receipts, strict=True):
                if receipt and not any(map(_WITHOUT_SPLIT.fullmatch, receipt.files())):
                    kept |= {_receipt_name(name), *receipt.files()}
            for name in _MegatronCaches(self.folder, self.overwrite).present():
                (folder / name).delete()
            (folder / _CLAIM).delete()  # so that a crash leaves nothing that vouches for a part
            self.clear(folder, _MANIFESTS[self._is_dataset], kept)
        elif self._is_dataset and any(map(_WITHOUT_SPLIT.fullmatch, self.present())):
            self._is_dataset = False  # an earlier release began it, and its names stay
        write_receipt(folder, "claim", Receipt(self._fingerprint))

    def even_receipts(self) -> list[str]:
        found = map(_EVEN_RECEIPT.fullmatch, self.present("_receipts"))
        return sorted(match[1] for match in found if match)

    def publish(
        self, folder: Leased, manifest: Manifest, receipts: Iterable[str], more: Mapping[str, bytes]
    ) -> None:
        record = {_MANIFESTS[self._is_dataset]: versioned.dump("manifest", VERSION, manifest)}
        shards = (name for shard in manifest.shards for name in shard.files)
        self.commit(folder, {**more, **record}, {_CLAIM, *map(_receipt_name, receipts), *shards})


def read_receipt(folder: Location, split: str, fingerprint: str) -> Receipt | None:
    found = versioned.read_if_sound(folder / _receipt_name(split), "receipt", VERSION, Receipt)
    return found if found and found.fingerprint == fingerprint else None


def write_receipt(folder: Leased, split: str, receipt: Receipt) -> None:
    (folder / _receipt_name(split)).write(versioned.dump("receipt", VERSION, receipt))


def _receipt_name(split: str) -> str:
    return f"_receipts/{split}.json"
