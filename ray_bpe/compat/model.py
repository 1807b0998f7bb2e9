"""ffbpe's `BpeModel`, which `BpeTrainer` returns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ray_bpe.compat.words import listed_specials, recipe_of
from ray_bpe.errors import ConfigError, FormatError, MissingFileError
from ray_bpe.formats import ffbpe
from ray_bpe.formats.ffbpe import FileFormat
from ray_bpe.settings.vocabulary import Unit
from ray_bpe.storage.location import Location, Url
from ray_bpe.tokenizer.tokenizer import Tokenizer


class BpeModel(Tokenizer):
    """A `Tokenizer` that saves and loads ffbpe's files, at any fsspec URL.

    The format is by default `gpt2` for the byte unit and `unitoken` for Unicode.
    """

    @classmethod
    def load(
        cls,
        name: str,
        *,
        input_dir: Url = ".",
        unit: Unit = "byte",
        format: FileFormat | None = None,
        special_tokens: Sequence[str] | None = None,
        pat_str: str | None = None,
    ) -> "BpeModel":
        """Read what `save` wrote. The files hold no pattern, so name any other than `gpt2`."""
        files = (Location.of(input_dir) / file for file in ffbpe.file_names(name, unit))
        return cls.load_files(
            *files, unit=unit, format=format, special_tokens=special_tokens, pat_str=pat_str
        )

    @classmethod
    def load_files(
        cls,
        vocab_path: Url | Location,
        merges_path: Url | Location,
        *,
        unit: Unit = "byte",
        format: FileFormat | None = None,
        special_tokens: Sequence[str] | None = None,
        pat_str: str | None = None,
    ) -> "BpeModel":
        """Read what `save_files` wrote."""
        check_choice("unit", unit, Unit)
        vocab, merges = Location.of(vocab_path), Location.of(merges_path)
        try:
            model = ffbpe.parse(
                vocab.read(),
                merges.read(),
                format,
                unit=unit,
                recipe=recipe_of(pat_str),
                specials=None if special_tokens is None else listed_specials(special_tokens),
            )
        except FormatError as error:
            raise FormatError(f"{vocab} and {merges}: {error}") from None
        return cls(model)

    @property
    def last_merge_freq(self) -> int | None:
        return self._model.merges[-1].count if self._model.merges else None

    def encoder(self, *, pat_str: str | None = None) -> "BpeModel":
        """This model with the pattern that split its words, which a trainer cannot know."""
        if pat_str is None:
            return self
        return type(self)(replace(self._model, recipe=recipe_of(pat_str)))

    def save(self, name: str, *, outdir: Url = ".", format: FileFormat | None = None) -> None:
        """Write `vocab.{name}[{unit}].json` and `merges.{name}[{unit}].txt`."""
        files = ffbpe.file_names(name, self._model.unit)
        self._write([Location.of(outdir) / file for file in files], format)

    def save_files(
        self, vocab_path: Url, merges_path: Url, *, format: FileFormat | None = None
    ) -> None:
        self._write([Location.of(vocab_path), Location.of(merges_path)], format)

    def _write(self, files: list[Location], format: FileFormat | None) -> None:
        contents = ffbpe.render(self._model, format)
        if files[0] == files[1]:
            raise ConfigError(f"{files[0]} cannot hold both vocabulary and merges: name two files")
        for file in files:
            # An object store has no folders to be missing.
            folder = file.at(file.path.rpartition("/")[0] or "/")
            if file.is_local and not folder.is_folder():
                raise MissingFileError(f"there is no folder {folder}: create it, then save again")
        for file, content in zip(files, contents, strict=True):
            file.write(content)


def check_choice(option: str, value: object, literal: object) -> None:
    if value not in get_args(literal):
        raise ConfigError(f"{option}: {value!r} is unknown; use {' or '.join(get_args(literal))}")
