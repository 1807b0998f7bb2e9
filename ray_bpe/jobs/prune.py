"""This module runs `ray-bpe prune`: it counts a tokenizer's tokens, and writes a smaller one."""

import logging
import os
import re

from ray_bpe.errors import ConfigError, InputError
from ray_bpe.evaluation.pruning import MergeTree, without
from ray_bpe.evaluation.usage import Usage
from ray_bpe.formats import embedding_maps
from ray_bpe.formats.export import FILE_NAMES, render_folder, warn_of_left_out
from ray_bpe.formats.found import Found, beside
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.jobs.measuring import Measurement, list_sources
from ray_bpe.jobs.publishing import check_writable
from ray_bpe.jobs.status import RUN_FILE
from ray_bpe.logs import plural
from ray_bpe.settings.config import Config
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.inputs import ReadOptions
from ray_bpe.settings.running import RunOptions
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)

_SETTINGS = (
    *("inputs", "sources", "split_size", "input_storage_options", *settings_of(ReadOptions)),
    *("pattern", "regex", "steps", "normalize", "special_tokens", "vocab_size"),
    *("output", "overwrite", "no_checkpoint", "output_storage_options", *settings_of(RunOptions)),
)
# These files of an earlier tokenizer in the output would mislead if they stayed.
_OWN_FILES = (*FILE_NAMES, embedding_maps.ID_MAP_FILE, embedding_maps.NEW_TOKENS_FILE, RUN_FILE)


def run_pruning(
    tokenizer: str,
    config: Config,
    min_documents: int = 0,
    special_ids: dict[str, int] | None = None,
) -> Model:
    """Prune to the config's `vocab_size`, or further if `min_documents` asks for that."""
    _check_settings(config, min_documents)
    output = Location.of(config.output or "", config.output_storage_options)
    location = Location.of(tokenizer, config.input_storage_options)
    found = locate(location, None)
    _check_output(output, found, config.overwrite)
    # Where a file stores its special tokens, others only separate documents, and get no id.
    specials = None if found.stores(Features.SPECIALS) else config.special_tokens
    old = read_model(
        location, pattern=config.given_recipe, specials=specials, special_ids=special_ids
    )
    tree = MergeTree.of(old)
    size = _size_of(config, tree)
    own_urls = "|".join(re.escape(str(output / name)) for name in _OWN_FILES)
    sources = list_sources(config, own_urls)
    check_writable(output)

    (usages,) = Measurement(config, sources, [tree]).usages()
    formed = sum(usages.values(), Usage.empty(len(old.tokens)))
    if formed.totals.documents < min_documents:
        raise InputError(
            f"the corpus has only {plural(formed.totals.documents, 'document')}, so "
            f"--min-documents {min_documents} would remove every merge: if a token separates "
            "documents, name it with --special"
        )
    removed = tree.leaves_to_remove(formed, size, min_documents)
    model, old_ids = without(old, removed)
    _check_output(output, found, config.overwrite)  # another run may have written there by now
    _publish(output, model, embedding_maps.render_id_map(old_ids, len(old.tokens)))
    log.info(
        "Removed %s, of which %s never occurred. Wrote %s to %s.",
        plural(len(removed), "token"),
        f"{(formed.frequencies[removed] == 0).sum():,}",
        *(plural(len(model.tokens), "token"), output),
    )
    return model


def _check_settings(config: Config, min_documents: int) -> None:
    config.require("output")
    for key, setting in settings_of(Config).items():
        if key not in _SETTINGS and getattr(config, key) != setting.default:
            raise ConfigError(f"{key} does not apply to prune: remove it")
    for source in config.sources:
        if source.weight is not None or source.share is not None:
            raise ConfigError(
                f"the source {source.name!r} has a {'share' if source.share else 'weight'}, but "
                "prune counts all text alike: remove it"
            )
    if len(config.vocab_size) > 1:
        raise ConfigError("prune writes one tokenizer: give --vocab-size one size")
    if not (config.vocab_size or min_documents):
        raise ConfigError("say how far to prune: pass --vocab-size, --min-documents or both")


def _check_output(output: Location, source: Found, overwrite: bool) -> None:
    if not output.is_folder():
        return
    if _real_url(beside(source.file, "")) == _real_url(output):
        raise ConfigError(
            f"{output} holds the tokenizer to prune, which would be lost: choose another --output"
        )
    if not overwrite and any(file.name in _OWN_FILES for file in output.children()):
        raise ConfigError(
            f"{output} holds a tokenizer: pass --overwrite to replace it, or use another --output"
        )


def _real_url(folder: Location) -> str:
    return os.path.realpath(folder.path) if folder.is_local else str(folder).rstrip("/")


def _size_of(config: Config, tree: MergeTree) -> int:
    least, in_use = len(tree.fixed_ids()), sum(map(bool, tree.model.tokens))
    (size,) = config.vocab_size or (in_use,)
    if size > in_use:
        raise ConfigError(
            f"vocab_size {size} is more than the tokenizer's {in_use} tokens: to add some, use "
            "`ray-bpe train --from`"
        )
    if size < least:
        raise ConfigError(
            f"vocab_size {size} is too small: the bytes and the special and added tokens stay, so "
            f"use {least} or more"
        )
    return size


def _publish(output: Location, model: Model, map_file: bytes) -> None:
    """The old files go first, so that a crash cannot leave a mix of old and new."""
    files, reasons = render_folder(model)
    for file in output.children() if output.is_folder() else ():
        if file.name in _OWN_FILES:
            file.delete()
    for name, data in {embedding_maps.ID_MAP_FILE: map_file, **files}.items():
        (output / name).write(data)
    warn_of_left_out(reasons)
