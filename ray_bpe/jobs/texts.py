"""This module runs `train(texts=...)` and `count(texts=...)`.

The texts are first counted into a folder like that of `ray-bpe count`, as the source "texts".
Training then takes that folder as stored counts, and so knows nothing of iterables.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import msgspec

from ray_bpe.corpus.objects import check_texts
from ray_bpe.corpus.totals import check_totals
from ray_bpe.counts.sources import stored_settings
from ray_bpe.counts.store import (
    SOURCE_FILE,
    VERSION,
    CountedSource,
    SourceRecord,
    Store,
    read_index,
    write_index,
)
from ray_bpe.counts.texts import NAME, Counted, TextCounting
from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.session import allowance_of, inputs_of
from ray_bpe.jobs.train import destinations, run_training
from ray_bpe.limits import usable_cpus
from ray_bpe.logs import plural, size_text
from ray_bpe.runtime.datasets import is_ray_dataset, map_blocks
from ray_bpe.settings.config import Config
from ray_bpe.settings.inputs import Source
from ray_bpe.storage import versioned
from ray_bpe.storage.lease import Lease
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # one thread iterates, and it cannot feed more


def train_on_texts(texts: Any, config: Config) -> Model:
    config.require("vocab_size")
    if config.superwords_after:
        raise ConfigError("superwords_after reads the corpus twice: save the texts as files")
    with _counts_root(config) as root:
        if others := _sources_in(root) - {NAME}:
            raise ConfigError(
                f"{root} holds the counts of {min(others)!r}: choose another checkpoint for texts"
            )
        _store_counts(texts, config, root)
        # Unlike a URL, a location keeps the output's storage options.
        return run_training(msgspec.structs.replace(config, counts=(*config.counts, root)))


def count_texts(texts: Any, config: Config) -> None:
    config.require("output")
    if any(source.paths for source in config.all_sources()):
        raise ConfigError("both texts and files are given: count each into its own output")
    root = Location.of(config.output or "", config.output_storage_options)
    if _sources_in(root) and not config.overwrite:
        raise ConfigError(
            f"{root} holds counts already: pass overwrite=True, or choose another output"
        )
    _store_counts(texts, config.for_counting(), root)


@contextlib.contextmanager
def _counts_root(config: Config) -> Iterator[Location]:
    """Yield the checkpoint, or else a folder that lasts as long as the run."""
    if checkpoint := destinations(config)[1]:
        yield checkpoint
        return
    if config.scratch:
        Location.of(config.scratch).fs.makedirs(config.scratch, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ray_bpe-", dir=config.scratch) as folder:
        yield Location.of(folder)


def _sources_in(root: Location) -> set[str]:
    return {source.name for source in read_index(root) or ()}


def _store_counts(texts: Any, config: Config, root: Location) -> None:
    if not is_ray_dataset(texts):
        check_texts(texts)
    source = next((s for s in config.sources if s.name == NAME), Source(name=NAME))
    if source.paths or source.max_bytes:
        raise ConfigError(f"the source {NAME!r} stands for texts: give it no paths or max_bytes")
    inputs, pretokenizer = inputs_of(config), Goal.of(config).pretokenizer
    settings = stored_settings(source, inputs, pretokenizer)
    # No count file serves a later run, so each run has a folder of its own.
    path = f"counts/{NAME}-{os.urandom(8).hex()}"
    folder, workers = root / path, config.workers or usable_cpus()
    (folder / SOURCE_FILE).write(
        versioned.dump("source", VERSION, SourceRecord(NAME, settings, []))
    )
    try:
        reading = inputs.reading_of(source)
        counted = _count(
            texts, TextCounting(pretokenizer, reading, allowance_of(config), folder, workers)
        )
        check_totals(NAME, totals := counted.totals)
    except BaseException:
        with contextlib.suppress(StorageError):
            _delete(folder)
        raise
    fingerprint = versioned.fingerprint(settings, counted.digest, totals.bytes, totals.documents)
    _commit(root, CountedSource(NAME, fingerprint, [], settings, totals, path, counted.files))
    size, documents = size_text(totals.bytes), plural(totals.documents, "document")
    log.info("Stored the counts of the texts (%s, %s) in %s.", size, documents, root)


def _count(texts: Any, counting: TextCounting) -> Counted:
    if not is_ray_dataset(texts):
        return counting.count_here(texts, min(counting.readers, usable_cpus(), _MOST_THREADS))
    counted = Counted()
    for block in map_blocks(texts, counting.count_block):
        counted.absorb(block)
    return counted


def _commit(root: Location, counted: CountedSource) -> None:
    """Write the index, and delete the counts that the old one named, or that a dead run left."""
    with Lease(root).held() as lease:
        present = Store(root).names_by_folder()
        if not present.pop(counted.folder, set()) >= {SOURCE_FILE, *counted.file_names()}:
            raise ConfigError(f"another run has just stored counts in {root}: give each its own")
        replaced = {source.folder for source in read_index(root) or ()}
        lease.check()
        write_index(root, [counted])
        for path in present:
            if path in replaced or path.rpartition("-")[0] == f"counts/{NAME}":
                _delete(root / path)


def _delete(folder: Location) -> None:
    for file in folder.children():
        file.delete()
    if folder.is_local:
        with contextlib.suppress(OSError):  # a task may still be writing there
            folder.fs.rmdir(folder.path)
