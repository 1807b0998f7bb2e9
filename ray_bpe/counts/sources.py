"""Which of a run's sources are to be counted, and which have counts that are stored already."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ray_bpe.corpus.files import File
from ray_bpe.corpus.listing import NoFilesError, reads_tables
from ray_bpe.corpus.sources import Listed, list_source, list_sources, take_same_text
from ray_bpe.corpus.splits import default_split_size, whole_files
from ray_bpe.corpus.totals import Totals
from ray_bpe.counts import older
from ray_bpe.counts.corpus import Corpus
from ray_bpe.counts.files import CountFile
from ray_bpe.counts.parts import FileVersion
from ray_bpe.counts.store import (
    CountedSource,
    SourceRecord,
    Store,
    Stored,
    UsersTable,
    read_index,
    read_source,
)
from ray_bpe.counts.worker import added_spellings
from ray_bpe.errors import ConfigError, InputError, did_you_mean
from ray_bpe.kernels.strings import Counts
from ray_bpe.logs import log
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.runtime.memory import Allowance
from ray_bpe.runtime.pool import Demand
from ray_bpe.settings.fields import settings_of
from ray_bpe.settings.inputs import ReadOptions, Source
from ray_bpe.settings.specs import Spec
from ray_bpe.storage import versioned
from ray_bpe.storage.drivers.base import stamp_of
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT

_OF_READING = (*settings_of(ReadOptions), "max_bytes", "seed")
_NOT_OF_THE_RECIPE = (*_OF_READING, "csv_as_table", "sample_version", "unicode_tables", "divided")
_NOT_OF_THE_RECIPE += ("sentencepiece",)  # its options that change no count
_STORED_ROWS_A_WORKER = 100_000
_BYTES_LIKE_A_STORED_ROW = 100  # loading and merging a row takes as long as counting so many
# Even one file that cannot be divided gains from a CPU for its reader, and from shards that merge.
_BYTES_A_SPARE_WORKER, _MOST_SPARE_WORKERS = 8_000_000, 4
_ONCE = "leave one out; to count text more than once, give its source a weight"


def find_sources(
    spec: Spec,
    counts: Sequence[Location],
    pretokenizer: Pretokenizer,
    store: Store | None,
    own_urls: str | None,
) -> tuple[list[Corpus], list[Stored]]:
    """A source whose name is among the stored counts is not read again. Weight 0 leaves it out."""
    if not (spec.all_sources() or counts):
        raise ConfigError("there is no input: name some files, or set inputs in the config file")
    found = [stored for at in counts for stored in _stored_at(at, spec, pretokenizer)]
    names, unread = {source.counted.name for source in found}, []
    for source in spec.all_sources():
        # Plain inputs are more data beside the counts, unless they are what was counted.
        if source.name in names and (
            spec.sources or _paths(source, spec) in (s.counted.paths for s in found)
        ):
            _check_same_source(source, spec, pretokenizer, found)
            if source.paths and source.weight != 0:
                _refuse_stale(source, spec, found, own_urls)
            log.info("Using the stored counts of %r.", source.name)
        elif not source.paths:
            hint = f"; {did_you_mean(source.name, sorted(names))}" if names else ": add paths"
            raise ConfigError(f"the source {source.name!r} has no paths and no stored counts{hint}")
        elif source.weight != 0:
            unread.append(source)
    unused = {source.name for source in spec.sources if source.weight == 0}
    found = [source for source in found if source.counted.name not in unused]
    if len({source.counted.fingerprint for source in found}) < len(found):
        raise ConfigError(f"the same counts are given twice: {_ONCE}")
    if not (unread or found):
        raise ConfigError("every source has weight 0: give one a weight")
    wanted = spec.for_source(Source(name="any")).stored_settings() | {"separator": spec.separator}
    for counted, _, _ in () if spec.all_sources() else found:
        keys = _given_keys(spec, counted)
        _refuse_other(counted, wanted, keys, f"the stored counts of {counted.name!r}")
    corpora = [_corpus(s, spec, pretokenizer, store) for s in list_sources(spec, unread, own_urls)]
    _refuse_overlap(corpora, found)
    return corpora, found


def demand_of(corpora: Sequence[Corpus], stored: Sequence[Stored] = ()) -> Demand:
    """Return the most workers that these sources can keep busy, and their work in bytes."""
    rows = sum(file.rows for source in stored for file in source.counted.files)
    splits = [split for c in corpora for split in c.splits_of(whole_files(c.files))]
    sizes = [min(sum(f.size for f in c.files), c.source.max_bytes or math.inf) for c in corpora]
    work = int(sum(sizes)) + rows * _BYTES_LIKE_A_STORED_ROW
    tasks = max(len(splits), min(int(sum(sizes)) // _BYTES_A_SPARE_WORKER, _MOST_SPARE_WORKERS))
    return Demand(tasks + rows // _STORED_ROWS_A_WORKER, work)


def _corpus(listed: Listed, spec: Spec, pretokenizer: Pretokenizer, store: Store | None) -> Corpus:
    source, files, _ = listed
    settings = stored_settings(source, spec, pretokenizer)
    if pretokenizer.further_separator(spec.separator) and any(f.may_be_plain for f in files):
        settings["divided"] = True  # by default too, which the same settings once were not
    record = _record(source.name, settings, files)
    earlier = store.records(source.name) if store else {}
    record = older.as_begun(record, earlier.values(), pretokenizer)
    if store:
        store.tell_of_changes(record, earlier)
    size = spec.split_size or default_split_size(files)
    return Corpus(*listed, record, _paths(source, spec), size, earlier)


def _record(name: str, settings: dict[str, Any], files: list[File]) -> SourceRecord:
    # The same settings once read such a file as plain text, and those counts must not serve.
    if not settings["format"] and reads_tables(files):
        settings = settings | {"csv_as_table": True}
    return SourceRecord(name, settings, [file.version for file in files])


def _paths(source: Source, spec: Spec) -> list[str]:
    return sorted(str(Location.of(path, spec.input_storage_options)) for path in source.paths)


def stored_settings(source: Source, spec: Spec, pretokenizer: Pretokenizer) -> dict[str, Any]:
    """Return all that a source's counts depend on, other than its text."""
    return {
        **pretokenizer.stored_settings(),
        **spec.for_source(source).stored_settings(),
        "max_bytes": source.max_bytes,
        "seed": spec.seed if source.max_bytes else None,
    }


def _stored_at(location: Location, spec: Spec, pretokenizer: Pretokenizer) -> list[Stored]:
    info = location.info()
    if info is None:
        raise InputError(f"there are no counts at {location}: check --counts")
    if info["type"] != "directory":
        if pretokenizer.recipe.sentencepiece:
            raise ConfigError(
                f"{location} is a table, and SentencePiece's training needs sentences: give the "
                "text, or a folder from `ray-bpe count --sentencepiece`"
            )
        return [_table(location, stamp_of(info), spec, added_spellings(pretokenizer))]
    index = read_index(location)
    if index is None:
        raise InputError(f"{location} holds no finished counts: run `ray-bpe count` to its end")
    wanted = pretokenizer.stored_settings()
    for source in index:
        keys = [key for key in wanted | source.settings if key not in _NOT_OF_THE_RECIPE]
        _refuse_other(source, wanted, keys, f"the counts at {location}")
        if source.settings["unicode_tables"] != wanted["unicode_tables"]:
            log.warning(
                "The counts of %r were split with another version of Unicode than this `regex` "
                "has. Characters that are new in either may split otherwise when encoding.",
                source.name,
            )
    return [Stored(source, location / source.folder) for source in index]


def _table(location: Location, stamp: str, spec: Spec, specials: list[bytes]) -> Stored:
    from ray_bpe.counts.tables import read_table

    encoding, rows, text_bytes, size, left_out = spec.encoding, 0, 0, 0, 0
    for counts in read_table(location, encoding, stamp, Allowance(spec.worker_memory).record_limit):
        rows, text_bytes = rows + counts.strings.size, text_bytes + counts.strings.total_bytes
        size, left_out = size + counts.weighted_bytes(), left_out + _bytes_of(specials, counts)
    counted = CountedSource(
        name=location.name.rpartition(".")[0],
        fingerprint=versioned.fingerprint(str(location), stamp, encoding, size),
        paths=[str(location)],
        settings={},
        totals=Totals(bytes=size - left_out),
        folder="",
        files=[CountFile(location.name, rows, text_bytes)],
    )
    return Stored(counted, location.parent, UsersTable(encoding, stamp))


def _bytes_of(words: list[bytes], counts: Counts) -> int:
    alike = counts.where(np.isin(counts.strings.lengths(), list(map(len, words))))
    rows = zip(alike.strings.to_list(), alike.counts.tolist(), strict=True)
    return sum(len(word) * count for word, count in rows if word in words)


def _refuse_overlap(corpora: Sequence[Corpus], found: Sequence[Stored]) -> None:
    """Two sets of counts may cover one name in two versions, as a folder for downloads gives."""
    if not found or len(found) + len(corpora) < 2:
        return
    inputs: dict[str, list[Corpus]] = {}
    for corpus in corpora:
        for file in corpus.files:
            inputs.setdefault(file.location.real_url, []).append(corpus)
    covered: dict[FileVersion, list[CountedSource]] = {}
    for counted, folder, table in found:
        record = read_source(folder) if folder and not table else None
        for version in set(record.files if record else ()):
            url = os.path.realpath(version[0]) if inputs and version[0][0] == "/" else version[0]
            others = [*(c.record for c in inputs.get(url, ())), *covered.get(version, ())]
            for other in others:
                if take_same_text(counted.settings, other.settings):
                    raise ConfigError(
                        f"{version[0]} is in the stored counts of {counted.name!r}, and again in "
                        f"{other.name!r}: {_ONCE}"
                    )
            covered.setdefault(version, []).append(counted)


def _refuse_stale(source: Source, spec: Spec, found: list[Stored], own_urls: str | None) -> None:
    """Counts stand in for files that are gone altogether, but not for files that have changed."""
    try:
        files = list_source(spec, source, own_urls).files
    except NoFilesError:
        return
    for counted, folder, _ in found:
        if counted.name == source.name:
            settings = {k: v for k, v in counted.settings.items() if k != "csv_as_table"}
            now = _record(source.name, settings, files)
            if now.fingerprint != counted.fingerprint:
                old = read_source(folder) if folder else None
                change = f" ({now.changes_from(old)[0]})" if old else ""
                raise ConfigError(
                    f"the stored counts of {source.name!r} no longer match its files{change}: run "
                    "`ray-bpe count` again, or leave out the paths to use the counts as they are"
                )


def _check_same_source(
    source: Source, spec: Spec, pretokenizer: Pretokenizer, found: list[Stored]
) -> None:
    """Stored counts cannot be capped or read anew, so what the source asks for must be so."""
    keys = [k for k in ("max_bytes", "text_field", "format", "encoding") if getattr(source, k)]
    if source.where is not None:
        keys.append("where")
    if source.dataset_split:
        keys.append("dataset_split")
    wanted = stored_settings(source, spec, pretokenizer)
    wanted |= {"paths": _paths(source, spec), "separator": spec.separator}
    if source.max_bytes:
        keys.append("seed")
    if source.paths:
        keys = ["paths", *_OF_READING]
    for counted, _, _ in found:
        if counted.name == source.name:
            subject = f"the stored counts of {source.name!r}"
            _refuse_other(counted, wanted, [*keys, *_given_keys(spec, counted)], subject)


def _given_keys(spec: Spec, counted: CountedSource) -> list[str]:
    """Return the run's settings that choose the text. A user's table records none."""
    keys = [key for key in ("where", "dataset_split") if getattr(spec, key)]
    if "text_field" in counted.settings:
        keys += ["separator"] * bool(spec.separator) + ["text_field"] * spec.is_field_given
    return keys


def _refuse_other(
    counted: CountedSource, wanted: dict[str, Any], keys: Sequence[str], subject: str
) -> None:
    made_with = counted.settings | {"paths": counted.paths}
    if (separator := wanted.get("separator")) in ("none", END_OF_TEXT):  # stored as no key
        made_with.setdefault("separator", END_OF_TEXT if made_with.get("divided") else separator)
    for key in keys:
        if made_with.get(key) != wanted.get(key):
            raise ConfigError(
                f"{subject} were made with {key} {made_with.get(key)!r}, not "
                f"{wanted.get(key)!r}: use the same setting, or count again"
            )
