"""This module moves a tokenizer from one format to another."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.export import Export
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import FORMATS, Features, Format, format_named
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Conventions

log = logging.getLogger(__name__)


def convert(
    source: Location,
    dest: Location,
    format: str,
    *,
    source_format: str | None = None,
    pattern: str | Recipe | None = None,
    specials: Sequence[str] | None = None,
    special_ids: Mapping[str, int] | None = None,
    overwrite: bool = False,
) -> list[Location]:
    """Return the files written. `dest` is a folder, unless it is named like the format's file."""
    row = format_named(format)
    model = read_model(
        source, pattern=pattern, specials=specials, special_ids=special_ids, format=source_format
    )
    export = Export(model)
    try:
        files = export.render(row)
    except FormatError as error:
        raise FormatError(f"cannot convert {source} to {format}: {error}") from None
    targets = _targets(files, dest, row)
    for file in targets:
        if not overwrite and file.exists():
            raise ConfigError(f"{file} exists: pass --overwrite to replace it")
    for file, data in targets.items():
        file.write(data)
    export.log_warnings()
    _warn_of_losses(export, row, is_whole=len(targets) == len(files))
    if dest not in targets:
        _warn_if_hidden(dest, [*targets, locate(source, source_format).file])
    return list(targets)


def _targets(files: dict[str, bytes], dest: Location, format: Format) -> dict[Location, bytes]:
    if not dest.is_folder():
        if format.suffix and dest.name.endswith(format.suffix):
            return {dest: next(iter(files.values()))}
        suffixes = (row.suffix for row in FORMATS.values() if row.suffix)
        if dest.exists() or dest.name.endswith((".txt", *suffixes)):
            raise ConfigError(f"{dest} cannot be a file in the {format.name} format: name a folder")
    return {dest / name: data for name, data in files.items()}


def _warn_if_hidden(folder: Location, same_tokenizer: list[Location]) -> None:
    with suppress(FormatError):
        if (first := locate(folder, None).file) not in same_tokenizer:
            log.warning("Loading %s opens %s, which was there before.", folder, first.name)


def _warn_of_losses(export: Export, format: Format, is_whole: bool) -> None:
    model, name = export.model, format.name
    preset = model.recipe.preset
    if Features.PATTERN not in format.features and (
        preset is None or preset != format.assumed_pattern
    ):
        pattern = preset or model.pattern
        log.warning("The %s format stores no pattern: give its readers %s", name, pattern)
    if Features.SPECIALS not in format.features and model.specials:
        specials = export.specials
        log.warning("The %s format stores no special tokens: give its readers %s", name, specials)
    if Features.CONVENTIONS not in format.features and model.conventions != Conventions():
        log.warning("The %s format stores no roles, templates or settings: they are lost.", name)
    elif not is_whole and model.conventions != Conventions(template=model.conventions.template):
        log.warning("Roles and chat templates go in a second file: name a folder to keep them.")
