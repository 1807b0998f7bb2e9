"""Finding a job's sources: each one's files, and how to read them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ray_bpe.corpus.files import File, no_fields_error
from ray_bpe.corpus.folders import repeat_error, repeats, same_files
from ray_bpe.corpus.listing import list_files
from ray_bpe.corpus.partitions import partition_of
from ray_bpe.corpus.reader import reader_of
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.logs import log, plural, size_text
from ray_bpe.settings.filters import canonical
from ray_bpe.settings.inputs import ReadOptions, Source
from ray_bpe.settings.specs import Spec


class Listed(NamedTuple):
    source: Source
    files: list[File]  # in order of name
    reading: ReadOptions


def list_sources(spec: Spec, sources: Sequence[Source], own_urls: str | None) -> list[Listed]:
    """`own_urls` is a regular expression for what the job will write, which is never an input."""
    listed = [list_source(spec, source, own_urls) for source in sources]
    _refuse_shared_files(listed)
    # A text field for files that are all plain text shows that their format was misjudged.
    plain = [each for each in listed if all(file.format == "text" for file in each.files)]
    for source, files, _ in plain:
        if source.text_field or (spec.text_fields != ("text",) and len(plain) == len(listed)):
            raise no_fields_error("a text field", files[0])
    if files := [file for each in listed for file in each.files]:
        formats = sorted({file.format for file in files})
        for format in formats:
            reader_of(format)  # so that its kernels are ready before the workers are
        size = size_text(sum(file.size for file in files))
        log.info("Reading %s (%s), %s.", plural(len(files), "file"), ", ".join(formats), size)
    return listed


def list_whole_sources(spec: Spec, sources: Sequence[Source], own_urls: str | None) -> list[Listed]:
    """Do as `list_sources` does, for a job that takes neither samples nor stored counts."""
    if not sources:
        raise ConfigError("there is no input: name some files, or set sources in the config file")
    for source in sources:
        if not source.paths:
            raise ConfigError(f"the source {source.name!r} has no paths: add them")
        if source.max_bytes:
            raise ConfigError(
                f"the source {source.name!r} has max_bytes, but this command reads whole files: "
                "remove it, or name fewer files"
            )
    return list_sources(spec, sources, own_urls)


def list_source(spec: Spec, source: Source, own_urls: str | None) -> Listed:
    reading, options = spec.for_source(source), spec.input_storage_options
    files = list_files(source.paths, options, reading, own_urls)
    if not any(file.size for file in files):
        raise InputError(f"the corpus is empty: {files[0].location} has no text; check the inputs")
    tested = (canonical(reading.where) or {}).keys()
    for file in files if tested else ():
        if file.format == "text" and tested - partition_of(file.location).keys():
            raise no_fields_error("`where`", file)
    for first, second in repeats(files):
        raise repeat_error(first, second)
    return Listed(source, files, reading)


def take_same_text(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare stored settings. Sources may share a file if they ask for different parts of it."""
    fields = [one.get("text_field") for one in (first, second)]
    one, other = (set(names) if isinstance(names, list) else {names} for names in fields)
    chosen_alike = all(first.get(key) == second.get(key) for key in ("where", "dataset_split"))
    return chosen_alike and bool(one & other)


def _refuse_shared_files(listed: Sequence[Listed]) -> None:
    owners = [each for each in listed for _ in each.files] if len(listed) > 1 else []
    files = [file for each in listed for file in each.files] if owners else []
    settings = {each.source.name: each.reading.stored_settings() for each in listed}
    for first, second in same_files(files):
        one, other = owners[first], owners[second]
        if take_same_text(settings[one.source.name], settings[other.source.name]):
            raise InputError(
                f"{files[second].location} is in both {one.source.name!r} and "
                f"{other.source.name!r}: leave it in one; to count text more than once, give its "
                "source a weight"
            )
