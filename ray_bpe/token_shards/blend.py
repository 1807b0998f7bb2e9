"""The files that tell Megatron which shards to draw from, and how often."""

import json
from collections import Counter
from collections.abc import Sequence

from ray_bpe.errors import ConfigError
from ray_bpe.storage.location import Location
from ray_bpe.token_shards.folder import TRAIN, VALIDATION, Manifest, TokenShard


def check_can_be_listed(folder: Location) -> None:
    if len(str(folder).split()) > 1:
        raise ConfigError(
            f"Megatron divides a blend file at whitespace, which {str(folder)!r} has: choose "
            "another --output"
        )


def blend_files(manifest: Manifest, folder: Location) -> dict[str, bytes]:
    """`blend.txt` is for `--data-args-path`, and `blend.json` for `--per-split-data-args-path`."""
    blends = {
        split: _blend([s for s in manifest.shards if s.split == split], manifest, folder)
        for split in dict.fromkeys(shard.split for shard in manifest.shards)
    }
    files = {f"{split}/blend.txt" if split else "blend.txt": text for split, text in blends.items()}
    if VALIDATION in blends:
        both = {"train": blends[TRAIN].split(), "valid": blends[VALIDATION].split(), "test": None}
        files["blend.json"] = json.dumps(both, indent=1) + "\n"
    return {name: text.encode() for name, text in files.items()}


def _blend(shards: Sequence[TokenShard], manifest: Manifest, folder: Location) -> str:
    """A source's share goes to its shards by their tokens."""
    tokens = Counter[str | None]()
    for shard in shards:
        tokens[shard.source] += shard.tokens
    shares = {name: (name and manifest.sources[name].share) or n for name, n in tokens.items()}
    total = sum(shares.values())
    return "".join(
        f"{shares[s.source] / total * s.tokens / tokens[s.source]:.9g} {folder / s.name}\n"
        for s in shards
    )
