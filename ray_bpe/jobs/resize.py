"""`ray-bpe resize`: a Hugging Face model for another tokenizer. Like `convert`, it only commits."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError, FormatError, MissingFileError
from ray_bpe.formats import native
from ray_bpe.formats.export import Export, render_folder
from ray_bpe.formats.folder import RUN_FILE, TokenizerFolder, read_run
from ray_bpe.formats.found import errors_naming
from ray_bpe.formats.huggingface_config import json_in
from ray_bpe.formats.huggingface_folder import check_model_type
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.resizing import Resizing
from ray_bpe.formats.weights import Weights
from ray_bpe.logs import log, plural
from ray_bpe.storage import versioned
from ray_bpe.storage.lease import CHUNK_BYTES, Leased
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import TOKENIZER

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = r"[\w.-]+\.safetensors"
_ANY_MODELS = rf"(generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors|{re.escape(_INDEX)}"
_COPIED = r".*\.py|.*processor_config\.json|LICENSE.*|NOTICE.*"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] = {}


class _ModelFolder(TokenizerFolder):
    is_small = False
    main_files = (_CONFIG, *TokenizerFolder.main_files)

    def __init__(
        self, folder: Location, overwrite: bool, fingerprint: str, names: Iterable[str]
    ) -> None:
        super().__init__(folder, overwrite, fingerprint)
        files = [TOKENIZER.files, _ANY_MODELS, *map(re.escape, names)]
        self.kind = TOKENIZER._replace(files="|".join(files))

    def other_result(self) -> str | None:
        """A finished model may have been trained since, which its record cannot show."""
        run = read_run(self.folder) if (present := self.present()) else None
        is_unfinished = run and run.fingerprint == self.fingerprint and not run.complete
        return (
            f"a model's or a tokenizer's {min(present)}" if present and not is_unfinished else None
        )


def resize(model: Location, tokenizer: Location, output: Location, overwrite: bool = False) -> None:
    sizes = _sizes_in(model)
    if output.real_url in (model.real_url, locate(tokenizer, None).file.parent.real_url):
        raise ConfigError(
            f"{output} holds the model or the tokenizer to start from: change --output"
        )
    old, new = read_model(model), read_model(tokenizer)
    check_model_type(model, new.recipe, "make the tokenizer with --from, or with prune")
    configs = {n: json_in(model / n, dict[str, Any]) for n in (_GENERATION, _CONFIG) if n in sizes}
    index = None if _WEIGHTS in sizes else json_in(model / _INDEX, _Index)
    shards = {
        name: _shard(model, name, sizes)
        for name in (sorted({*index.weight_map.values()}) if index else [_WEIGHTS])
    }
    with errors_naming(model):
        resizing = Resizing(old, new, configs[_CONFIG])
        tables = resizing.tables_in(shards.values())
        configs = {name: resizing.config(settings) for name, settings in configs.items()}
    files, reasons = render_folder(new)
    if reason := reasons.get("tokenizer.json"):
        raise FormatError(f"transformers could not open {tokenizer}: {reason}")
    small = {name: (model / name).read() for name in sizes if re.fullmatch(_COPIED, name)}
    fingerprint = versioned.fingerprint(str(model), sizes, native.render(Export(new)))
    folder = _ModelFolder(output, overwrite, fingerprint, [*shards, *small])
    folder.check()
    with folder.held() as held:
        held.revoke(folder.kind.files)
        folder.clear(held, RUN_FILE, (), folder.claim())
        totals = [_rewrite(shard, tables, resizing, held / name) for name, shard in shards.items()]
        if index:
            index.metadata["total_size"] = sum(size for size, _ in totals)
            if "total_parameters" in index.metadata:
                index.metadata["total_parameters"] += sum(more for _, more in totals)
            small[_INDEX] = _as_json(msgspec.to_builtins(index))
        small |= {**files, **{name: _as_json(settings) for name, settings in configs.items()}}
        for name, data in small.items():  # config.json comes last, and nothing loads without it
            (held / name).write(data)
        (held / RUN_FILE).write(folder.record(small, {}))
    kept = len(resizing.kept)
    log.info(
        "Wrote %s, with %s kept and %s added in %s.",
        *(output, plural(kept, "row"), f"{resizing.size - kept:,}", ", ".join(sorted(tables))),
    )


def _sizes_in(model: Location) -> dict[str, int]:
    listing = model.listing() if model.is_folder() else []
    # The hub's cache holds links.
    infos = (model.at(i["name"]).info() or i if i.get("islink") else i for i in listing)
    sizes = {model.at(i["name"]).name: i["size"] for i in infos if i["type"] != "directory"}
    if _CONFIG not in sizes:
        raise MissingFileError(f"{model} is no folder with a {_CONFIG}: name a Hugging Face model")
    if not sizes.keys() & {_WEIGHTS, _INDEX}:
        raise MissingFileError(
            f"{model} has no {_WEIGHTS}: save it with transformers, which writes one"
        )
    return sizes


def _shard(model: Location, name: str, sizes: Mapping[str, int]) -> Weights:
    if name not in sizes or not re.fullmatch(_SHARD, name):
        raise MissingFileError(f"{model} lacks {name}, which its index names: fetch it")
    return Weights.at(model / name, sizes[name])


def _rewrite(shard: Weights, tables: set[str], resizing: Resizing, file: Leased) -> tuple[int, int]:
    """Return the bytes of its tensors, and how many parameters it has gained."""
    changed = {name: resizing.table(shard.load(name)) for name in tables & shard.tensors.keys()}
    header, size = shard.header(changed)
    file.put(lambda: _in_chunks(shard.content(changed)), len(header) + size)
    width = sum(table.size for table in changed.values()) // resizing.size
    return size, width * (resizing.size - resizing.rows)


def _in_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for part in parts:
        held += part
        while len(held) > CHUNK_BYTES:
            yield bytes(held[:CHUNK_BYTES])
            del held[:CHUNK_BYTES]
    yield bytes(held)


def _as_json(settings: Any) -> bytes:
    return json.dumps(settings, indent=2).encode() + b"\n"
