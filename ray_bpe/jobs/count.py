"""This module runs `ray-bpe count`: the count phase alone, with the output as its checkpoint."""

import logging
from collections.abc import Sequence

from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.counting import Counting
from ray_bpe.counts.sources import find_sources
from ray_bpe.counts.store import SOURCE_FILE, CountedSource, Store, read_index, write_index
from ray_bpe.errors import ConfigError, MissingFileError
from ray_bpe.jobs import kernel_plans
from ray_bpe.jobs.goal import Goal
from ray_bpe.jobs.publishing import check_writable
from ray_bpe.jobs.session import announce, counting_shards, inputs_of, running, useful_workers
from ray_bpe.logs import plural, size_text
from ray_bpe.runtime.pool import patiently
from ray_bpe.runtime.progress import Progress
from ray_bpe.settings.config import Config
from ray_bpe.storage.lease import Lease
from ray_bpe.storage.location import Location

log = logging.getLogger(__name__)


def run_count(config: Config) -> None:
    """A training config serves as it is: counts are stored unweighted, for every source."""
    config.require("output")
    announce(config)
    kernel_plans.prepare_to_count()
    config = config.for_counting()
    store = Store(Location.of(config.output or "", config.output_storage_options))
    with Progress().reporting_to(store.root) as progress:
        pretokenizer = Goal.of(config).pretokenizer
        corpora, _ = find_sources(inputs_of(config), pretokenizer, store.own_files)
        first_index = read_index(store.root)
        if not config.overwrite:
            _refuse_other_counts(store, first_index, corpora)
        check_writable(store.root)
        progress.publish()
        make = counting_shards(pretokenizer, config)
        kernel_plans.prepare_to_scan(pretokenizer.recipe)
        kernel_plans.prepare_to_read(file for corpus in corpora for file in corpus.files)
        with running(config, progress, make, useful_workers(corpora)) as pool:
            counting = Counting(corpora, store, pool, config.checkpoint_interval)
            counting.run(progress)
            counting.verify_resumed()
            while not (sources := patiently(lambda: _commit(store, counting, first_index))):
                counting.recount()
    for name, totals in ((source.name, source.totals) for source in sources):
        size, documents = size_text(totals.bytes), plural(totals.documents, "document")
        log.info("Stored the counts of %r (%s, %s) in %s.", name, size, documents, store.root)


def _refuse_other_counts(
    store: Store, index: list[CountedSource] | None, corpora: Sequence[Corpus]
) -> None:
    if others := _versions(index or []) - _versions([c.stored().counted for c in corpora]):
        raise ConfigError(
            f"{store.root} holds counts of {min(others)[0]!r} from other inputs or settings: "
            "pass --overwrite to replace them, or choose another --output"
        )


def _commit(
    store: Store, counting: Counting, first_index: list[CountedSource] | None
) -> list[CountedSource] | None:
    """Write the index, and delete the count files that it does not name.

    A run that raced this one may have done so meanwhile. If it counted the same, its index stands.
    If it deleted a file of this run, return None, so that the file is made again.
    """
    sources = [corpus.stored().counted for corpus in counting.corpora]
    with Lease(store.root).held() as lease:
        present = store.names_by_folder()
        index = read_index(store.root)
        if index and index != first_index:
            if _versions(index) != _versions(sources):
                for path in _paths(sources) - _paths(index):
                    (store.root / path).delete()
                raise ConfigError(
                    f"another run has just stored other counts in {store.root}: choose another "
                    "--output, or run again with --overwrite"
                )
            sources = index
        elif gone := [
            file.name
            for source in sources
            for file in source.files
            if file.name not in present.get(source.folder, ())
        ]:
            for name in gone:
                counting.forget(name, MissingFileError(f"{name} was deleted by another run"))
            return None
        else:
            lease.check()
            write_index(store.root, sources)
        for folder, names in present.items():
            unwanted = names - {SOURCE_FILE} if folder in {s.folder for s in sources} else names
            unwanted -= {name for source in sources for name in source.file_names()}
            lease.check()
            for name in unwanted:
                (store.root / folder / name).delete()
    return sources


def _versions(sources: Sequence[CountedSource]) -> set[tuple[str, str]]:
    return {(source.name, source.fingerprint) for source in sources}


def _paths(sources: Sequence[CountedSource]) -> set[str]:
    return {f"{source.folder}/{name}" for source in sources for name in source.file_names()}
