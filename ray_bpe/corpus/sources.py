"""This module applies a job's input settings to each of its sources."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_bpe.corpus.files import File, list_files, no_fields_error
from ray_bpe.errors import InputError
from ray_bpe.settings.inputs import InputOptions, ReadOptions, Source


class Inputs(NamedTuple):
    options: InputOptions
    reading: ReadOptions  # for the sources that do not say

    def reading_of(self, source: Source) -> ReadOptions:
        return self.reading.for_source(source)

    def files_of(self, source: Source, own_files: str | None = None) -> list[File]:
        reading, options = self.reading_of(source), self.options.input_storage_options
        files = list_files(source.paths, options, reading.format, own_files, reading.names_fields)
        if not any(file.size for file in files):
            raise InputError(
                f"the corpus is empty: {files[0].location} has no text; check the inputs"
            )
        if reading.where and (plain := [file for file in files if file.format == "text"]):
            raise no_fields_error("`where`", plain[0])
        return files

    def check_fields_apply(self, listed: Sequence[tuple[Source, list[File]]]) -> None:
        """Refuse a text field for files that are all plain text: their format was misjudged."""
        plain = [(s, files) for s, files in listed if all(file.format == "text" for file in files)]
        for source, files in plain:
            if source.text_field or (
                self.reading.text_fields != ("text",) and len(plain) == len(listed)
            ):
                raise no_fields_error("a text field", files[0])
