"""Finding a job's sources: each one's files, and how to read them."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_bpe.corpus.files import File, list_files, no_fields_error
from ray_bpe.corpus.reader import reader_of
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.logs import log, plural, size_text
from ray_bpe.settings.inputs import ReadOptions, Source
from ray_bpe.settings.specs import Spec


class Listed(NamedTuple):
    source: Source
    files: list[File]  # in order of name
    reading: ReadOptions


def list_sources(spec: Spec, sources: Sequence[Source], own_urls: str | None) -> list[Listed]:
    """`own_urls` is a regular expression for what the job will write, which is never an input."""
    listed = [_listed(spec, source, own_urls) for source in sources]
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


def _listed(spec: Spec, source: Source, own_urls: str | None) -> Listed:
    reading, options = spec.for_source(source), spec.input_storage_options
    files = list_files(source.paths, options, reading.format, own_urls, reading.names_fields)
    if not any(file.size for file in files):
        raise InputError(f"the corpus is empty: {files[0].location} has no text; check the inputs")
    if reading.where and (plain := [file for file in files if file.format == "text"]):
        raise no_fields_error("`where`", plain[0])
    return Listed(source, files, reading)
