"""Writing a model: in one format, or as a folder in every format that holds it exactly.

A writer is handed an `Export`, which computes each of the views that the writers share only once.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from operator import attrgetter

import numpy as np

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.added_tokens import entries_of
from ray_bpe.formats.table import FORMATS, Features, Format
from ray_bpe.formats.vocabulary import UNUSED, spell_all
from ray_bpe.logs import log
from ray_bpe.tokenizer.merge_table import first_ranks
from ray_bpe.tokenizer.model import Merge, Model
from ray_bpe.tokenizer.words import Merges

# The format that holds everything comes last: a folder is complete once that file is there.
_PUBLISHED = sorted(
    (row for row in FORMATS.values() if row.files), key=lambda row: row.features == Features.ALL
)


class Export:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.entries = entries_of(model)
        self.specials = {entry.content: entry.id for entry in self.entries if entry.special}
        self.warnings: list[str] = []  # what the writers want the user to know

    def render(self, format: Format) -> dict[str, bytes]:
        """Return each file's content, main file first, or raise FormatError with the reason."""
        if format.writer is None:
            raise ConfigError(f"the format {format.name!r} is only read: choose another --format")
        if lacked := next(self._needs_beyond(format.features), None):
            raise FormatError(f"the tokenizer {lacked}, which this format cannot say")
        files: dict[str, bytes] = format.function(format.writer)(self)
        return files

    def log_warnings(self) -> None:
        for warning in self.warnings:
            log.warning("%s", warning)

    def _needs_beyond(self, features: Features) -> Iterator[str]:
        """Yield what the model's ids depend on, and a format that holds so much would lose."""
        model = self.model
        if Features.RECIPE not in features:
            if model.recipe.normalize:
                yield f"normalises text to {model.recipe.normalize.upper()}"
            if len(model.recipe.steps) > 1:
                yield f"pretokenizes in {len(model.recipe.steps)} steps"
        if Features.ADDED not in features:
            yield from (f"keeps {text!r} whole, though it is not special" for text in model.added)
            yield from (f"marks {text!r} as {flags[0]}" for text, flags in model.flags.items())
            share_an_id = len({*self.specials.values()}) < len(self.specials)
            if Features.SPECIALS in features and share_an_id:
                yield "gives several special tokens one id"
        if Features.MISSING_BYTES not in features:
            yield from (f"has no token for the byte {byte[0]:#04x}" for byte in self.missing_bytes)

    @cached_property
    def missing_bytes(self) -> list[bytes]:
        return self.model.missing_bytes()

    @cached_property
    def spellings(self) -> list[str]:
        """The tokens by id, in GPT-2's spelling."""
        return spell_all(self.model.tokens)

    @cached_property
    def ordinary(self) -> dict[bytes, int]:
        return self.model.ordinary_tokens()

    @cached_property
    def characters(self) -> dict[int, int]:
        return self.model.characters()

    @property
    def starts_from_bytes(self) -> bool:
        """Whether `byte_merges` exist. A character of two bytes is one merge, but a longer one
        needs a token for its first part.
        """
        return max(self.characters, default=0) < 0x800

    @cached_property
    def has_loose_merges(self) -> bool:
        """Whether a merge joins parts of characters, as byte fallback does."""
        loose = {self.ordinary.get(bytes([byte])) for byte in range(128, 256)}
        return any(left in loose or right in loose for left, right, _, _ in self.model.merges)

    @cached_property
    def merges(self) -> Merges:
        return _without_repeats(_as_array(self.model.merges))

    @cached_property
    def byte_merges(self) -> Merges:
        """Merges that give the model's ids when every word starts as its bytes."""
        if not self.starts_from_bytes:
            raise FormatError(
                f"the character {chr(max(self.characters))!r} is one token with no tokens for its "
                "parts, and this format builds every token from bytes"
            )
        if not self.characters:
            return self.merges
        ordinary, tokens = self.ordinary, self.model.tokens
        merges = [
            Merge(ordinary[tokens[i][:1]], ordinary[tokens[i][1:]], i, 0)
            for i in self.characters.values()
        ]
        merges += self.model.merges
        # Characters may go first, or anywhere before the merges that use them, if no other merge
        # competes for their bytes. Id order is such a place, and the only one that tiktoken has.
        lefts, rights, results, _ = self.merges.T
        in_id_order = (np.diff(results) > 0).all() and (np.maximum(lefts, rights) < results).all()
        if in_id_order and not self.has_loose_merges:
            merges.sort(key=attrgetter("result"))
        return _without_repeats(_as_array(tuple(merges)))

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.vocabulary_of(self.spellings)

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        return pairs_of(self.byte_merges, self.spellings)

    def vocabulary_of(self, spellings: list[str]) -> dict[str, int]:
        """Map each spelling to its id, in id order. A special or added token stands as its text."""
        names = [name or UNUSED % i for i, name in enumerate(spellings)]
        for i in self.model.ids_apart():
            names[i] = self.model.tokens[i].decode()
        vocabulary = dict(zip(names, range(len(names)), strict=True))
        if len(vocabulary) < len(names):
            name = next(name for i, name in enumerate(names) if vocabulary[name] != i)
            raise FormatError(
                f"the special token {name!r} is also how this format spells another token"
            )
        return vocabulary


def render_folder(model: Model) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return each file's content in the order of writing, and the reason for each left out."""
    export = Export(model)
    rendered = _render_all(export, _PUBLISHED)
    export.log_warnings()
    return rendered


def files_left_out(model: Model) -> dict[str, str]:
    """Give the reason for each file that the model's folder would lack."""
    return _render_all(Export(model), _PUBLISHED[:-1])[1]


def _render_all(export: Export, rows: list[Format]) -> tuple[dict[str, bytes], dict[str, str]]:
    files, reasons = dict[str, bytes](), dict[str, str]()
    for row in rows:
        try:
            files |= reversed(export.render(row).items())  # a main file would load without the rest
        except FormatError as error:
            reasons |= dict.fromkeys(row.files, str(error))
    return files, reasons


def warn_of_left_out(reasons: Mapping[str, str], is_forecast: bool = False) -> None:
    """Give each reason once, with all the files that it keeps out."""
    for reason in dict.fromkeys(reasons.values()):
        *others, last = (name for name in reasons if reasons[name] == reason)
        names = f"{', '.join(others)} and {last}" if others else last
        verb = "will not be" if is_forecast else "are not" if others else "is not"
        log.warning("%s %s written: %s.", names, verb, reason)


def pairs_of(merges: Merges, spellings: list[str]) -> list[tuple[str, str]]:
    lefts, rights = np.array(spellings, object)[merges[:, :2].T].tolist()
    return list(zip(lefts, rights, strict=True))


def _as_array(merges: tuple[Merge, ...]) -> Merges:
    return np.fromiter(chain.from_iterable(merges), np.int64, 4 * len(merges)).reshape(-1, 4)


def _without_repeats(merges: Merges) -> Merges:
    """Of two ranks for one pair we use the first, and other libraries the last."""
    return merges[first_ranks(merges)]
