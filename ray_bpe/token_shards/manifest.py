"""This module defines `manifest.json`, which lists the shards of a finished run."""

import hashlib

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.storage import versioned
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

VERSION = 1
MANIFEST_FILE = "manifest.json"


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


class TokenizerFacts(msgspec.Struct):
    name: str
    digest: str
    vocab_size: int

    @staticmethod
    def of(name: str, model: Model) -> "TokenizerFacts":
        """The digest covers all that decides a text's ids, and not how a file stores that."""
        merges = [merge[:3] for merge in model.merges]
        added = sorted(zip(model.added_tokens(), model.named.values(), strict=True))
        rules = model.recipe, model.unit, model.whole_words, model.unknown_id
        digest = hashlib.sha256(msgspec.json.encode((model.tokens, merges, added, rules)))
        return TokenizerFacts(name, digest.hexdigest(), len(model.tokens))


class Manifest(msgspec.Struct):
    fingerprint: str  # of the inputs and of all settings that the shards depend on
    tokenizer: TokenizerFacts
    layout: str
    dtype: str  # of an id, as NumPy names it
    eos_id: int | None
    documents: int
    tokens: int
    sources: dict[str, SourceTotals]
    shards: list[TokenShard]  # in the order of the documents


def read_manifest(folder: Location) -> Manifest:
    location = folder / MANIFEST_FILE
    return versioned.parse("manifest", VERSION, location.read(), Manifest, location)


def write_manifest(folder: Location, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write(versioned.dump("manifest", VERSION, manifest))
