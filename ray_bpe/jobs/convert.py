"""`ray-bpe convert`: a tokenizer in another format. It reads no corpus, and so needs only a commit.

Its files are known before the folder is looked at, so their content stands in for a record.
"""

import contextlib
import re
from collections.abc import Mapping
from itertools import takewhile

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.export import Export
from ray_bpe.formats.folder import RUN_FILE, TokenizerFiles
from ray_bpe.formats.huggingface_folder import check_model_type
from ray_bpe.formats.reading import locate, read_given
from ray_bpe.formats.table import FORMATS, Features, Format, format_named
from ray_bpe.logs import log
from ray_bpe.settings.sentencepiece import ROLES
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.location import Location
from ray_bpe.storage.own_files import TOKENIZER
from ray_bpe.tokenizer.model import Conventions

_NOTHING_GIVEN = RecipeOptions()


def convert(
    source: Location,
    dest: Location,
    format: str,
    given: RecipeOptions = _NOTHING_GIVEN,
    source_format: str | None = None,
    overwrite: bool = False,
) -> list[Location]:
    """Return the files written. `dest` is a folder, unless it is named like the format's file."""
    row, export = format_named(format), Export(read_given(source, given, source_format))
    try:
        files = export.render(row)
    except FormatError as error:
        raise FormatError(f"cannot convert {source} to {format}: {error}") from None
    if is_one_file := _is_one_file(dest, row):
        output = _Converted(dest.parent, overwrite, {dest.name: next(iter(files.values()))})
    elif (home := locate(source, source_format).file.parent).real_url == dest.real_url:
        is_edited = bool(given.special_tokens or given.special_token_ids)
        others = _present_formats(Export(export.model), home) if is_edited else {}
        if is_edited and (home / "tokenizer.json").exists() and "tokenizer.json" not in others:
            raise ConfigError(f"the tokenizer.json in {dest} cannot hold this: name another folder")
        output = _Converted(dest, overwrite, files | others, replaces_its_source=True)
    else:
        _refuse_preferred(dest, row)
        check_model_type(dest, export.model.recipe, "name another folder")
        alike = _present_formats(Export(export.model), dest)
        output = _Converted(dest, overwrite, files, alike)
    output.check()
    output.publish()
    export.log_warnings()
    _warn_of_losses(export, row, is_whole=not is_one_file or len(files) == 1)
    return [output.folder / name for name in output.files]


class _Converted(TokenizerFiles):
    def __init__(
        self,
        folder: Location,
        overwrite: bool,
        files: Mapping[str, bytes],
        alike: Mapping[str, bytes] | None = None,
        replaces_its_source: bool = False,
    ) -> None:
        """With `alike`, the same tokenizer in other formats, all else of a tokenizer's must go."""
        super().__init__(folder, overwrite)
        self.files, self._replaces_its_source = files, replaces_its_source
        self._expected = {**(alike or {}), **files}
        names = [*map(re.escape, files), *([] if alike is None else [TOKENIZER.files])]
        self.kind = TOKENIZER._replace(files="|".join(names))

    def other_result(self) -> str | None:
        others = self.present() - self._intact() - {RUN_FILE}
        return f"{min(others)} of another tokenizer" if others else None

    def publish(self) -> None:
        """The main file comes first in `files`. It is written last, so nothing loads before."""
        in_order = dict(reversed(list(self.files.items())))
        with self.held() as folder:
            if self._replaces_its_source:  # which must never be absent
                for name, data in in_order.items():
                    (folder / name).write(data)
            else:
                kept = self._intact() if self.other_result() else self.present()
                self.commit(folder, in_order, kept - self.files.keys())

    def _intact(self) -> set[str]:
        names = self.present() & self._expected.keys()
        return {name for name in names if (self.folder / name).read() == self._expected[name]}


def _present_formats(export: Export, folder: Location) -> dict[str, bytes]:
    """Render the formats that a folder has already, as far as they can hold the tokenizer."""
    names, files = {file.name for file in folder.children()}, dict[str, bytes]()
    for row in FORMATS.values():
        with contextlib.suppress(FormatError):
            files |= export.render(row) if names.intersection(row.files) else {}
    return files


def _refuse_preferred(folder: Location, format: Format) -> None:
    """A file that is not ours to delete must not be loaded in place of the new ones."""
    names = (row.named for row in FORMATS.values())
    preferred = "|".join(takewhile(format.named.__ne__, names))
    for file in folder.children():
        if re.fullmatch(preferred, file.name) and not re.fullmatch(TOKENIZER.files, file.name):
            raise ConfigError(f"loading {folder} would open {file.name}: name another folder")


def _is_one_file(dest: Location, format: Format) -> bool:
    if dest.is_folder():
        return False
    if format.suffix and dest.name.endswith(format.suffix):
        return True
    suffixes = (row.suffix for row in FORMATS.values() if row.suffix)
    if dest.exists() or dest.name.endswith((".txt", *suffixes)):
        raise ConfigError(f"{dest} cannot be a file in the {format.name} format: name a folder")
    return False


def _warn_of_losses(export: Export, format: Format, is_whole: bool) -> None:
    model, name = export.model, format.name
    if Features.PATTERN not in format.features:
        pattern = model.recipe.preset or model.pattern
        log.warning("The %s format stores no pattern: give its readers %s", name, pattern)
    if Features.SPECIALS not in format.features and model.specials:
        specials = export.specials
        log.warning("The %s format stores no special tokens: give its readers %s", name, specials)
    roles = {r: t for r, t in model.conventions.roles.items() if r.removesuffix("_token") in ROLES}
    if name == "sentencepiece":
        if model.conventions != Conventions(roles):
            log.warning("The %s format stores only four roles, and no template or setting.", name)
    elif Features.CONVENTIONS not in format.features and model.conventions != Conventions():
        log.warning("The %s format stores no roles, templates or settings: they are lost.", name)
    elif not is_whole and model.conventions != Conventions(template=model.conventions.template):
        log.warning("Roles and chat templates go in a second file: name a folder to keep them.")
