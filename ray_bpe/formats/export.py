"""Writing a model: in one format, or as a folder in every format that holds it exactly.

A writer is handed an `Export`, which computes each of the views that the writers share only once.
A vocabulary may have millions of tokens, so writers make Python's objects a batch at a time.
"""

import io
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.added_tokens import entries_of
from ray_bpe.formats.table import FORMATS, Features, Format
from ray_bpe.formats.vocabulary import UNUSED, spell, spell_all
from ray_bpe.jit import Int64s
from ray_bpe.kernels.strings import Strings
from ray_bpe.logs import log
from ray_bpe.runtime.memory import LARGE_VOCABULARY, release_unused_memory
from ray_bpe.storage.spill_store import SpillStore
from ray_bpe.tokenizer.merge_table import first_ranks
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.packed import as_rows, packed
from ray_bpe.tokenizer.words import Merges

# The format that holds everything comes last: a folder is complete once that file is there.
_PUBLISHED = sorted(
    (row for row in FORMATS.values() if row.files), key=lambda row: row.features == Features.ALL
)
_BATCH = 1 << 14
_HELD_FILE_BYTES = 32 << 20
_SPACE, _LINE_END = 256, 257
_SPELLINGS = Strings.of_texts([*spell(bytes(range(256))), " ", "\n"])  # by byte, and then those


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
        if Features.PIECES not in features and model.recipe.sentencepiece:
            yield "has SentencePiece's pieces"
        if Features.RECIPE not in features:
            if model.recipe.normalize:
                yield f"normalises text to {model.recipe.normalize.upper()}"
            if model.recipe.prefix_space:
                yield "puts a space before text"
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
    def lengths(self) -> Int64s:
        """By id, the bytes of an ordinary token, and 0 for any other."""
        lengths = np.fromiter(map(len, self.model.tokens), np.int64)
        lengths[list(self.model.ids_apart())] = 0
        return lengths

    @cached_property
    def byte_ids(self) -> dict[bytes, int]:
        return {self.model.tokens[i]: i for i in np.flatnonzero(self.lengths == 1).tolist()}

    @cached_property
    def tokens(self) -> Strings:
        return packed(self.model.tokens)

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
        loose = [i for byte, i in self.byte_ids.items() if not byte.isascii()]
        return bool(np.isin(self.merges[:, :2], loose).any())

    @cached_property
    def merges(self) -> Merges:
        return _without_repeats(as_rows(self.model.merges))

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
        ids, tokens = self.byte_ids, self.model.tokens
        made = [(ids[tokens[i][:1]], ids[tokens[i][1:]], i, 0) for i in self.characters.values()]
        merges = np.concatenate([made, self.merges])
        # Characters may go first, or anywhere before the merges that use them, if no other merge
        # competes for their bytes. Id order is such a place, and the only one that tiktoken has.
        lefts, rights, results, _ = self.merges.T
        in_id_order = (np.diff(results) > 0).all() and (np.maximum(lefts, rights) < results).all()
        if in_id_order and not self.has_loose_merges:
            merges = merges[np.argsort(merges[:, 2], kind="stable")]
        return _without_repeats(merges)

    @cached_property
    def vocabulary(self) -> list[bytes]:
        return self.vocabulary_of(spell_all)

    def vocabulary_of(self, spell: Callable[[Sequence[bytes]], list[str]]) -> list[bytes]:
        """Return the parts of a JSON object that maps each spelling to its id, in id order.

        A special or added token stands as its text.
        """
        tokens = self.model.tokens
        named = {tokens[i].decode(): i for i in self.model.ids_apart()}
        texts = {i: text for text, i in named.items()}

        def entries(ids: range) -> bytes:
            names = spell(tokens[ids.start : ids.stop])
            if "" in names:
                names = [name or UNUSED % i for name, i in zip(names, ids, strict=True)]
            for i in texts.keys() & ids:
                names[i - ids.start] = texts[i]
            for name in sorted(named.keys() & names):
                if names.count(name) > (named[name] in ids):
                    raise FormatError(
                        f"the special token {name!r} is also how this format spells another token"
                    )
            return msgspec.json.encode(dict(zip(names, ids, strict=True)))[1:-1]

        return [b"{", *with_commas(map(entries, batches(range(len(tokens))))), b"}"]

    def merge_lines(self) -> Iterator[bytes]:
        """Yield the lines of `merges.txt`, in batches. No spelling holds a space or a line end."""
        for some in batches(self.byte_merges):
            data, offsets = self.tokens.take(some[:, :2].astype(np.int32).ravel())
            marks = np.tile([_SPACE, _LINE_END], len(some))
            yield _SPELLINGS.concatenate(
                np.insert(data.astype(np.int32), offsets[1:], marks)
            ).tobytes()


def batches(items: Any) -> Iterator[Any]:
    return (items[first : first + _BATCH] for first in range(0, len(items), _BATCH))


def with_commas(parts: Iterable[bytes]) -> Iterator[bytes]:
    return (b"," * bool(number) + part for number, part in enumerate(filter(None, parts)))


def joined(*groups: Iterable[bytes]) -> bytes:
    """Unlike `bytes.join`, this never holds the parts beside the whole."""
    whole = io.BytesIO()
    for parts in groups:
        whole.writelines(parts)
    return whole.getvalue()


class _SpilledFiles(UserDict[str, Any]):
    """Each file's content, which waits in the scratch folder if they are large."""

    def __init__(self, store: SpillStore) -> None:
        super().__init__()
        self._store = store

    def __setitem__(self, name: str, content: bytes) -> None:
        parts = np.array_split(np.frombuffer(content, np.uint8), 1 + (len(content) >> 20))
        self.data[name] = [self._store.keep([part]) for part in parts]

    def __getitem__(self, name: str) -> Any:
        return joined(part.load()[0].data for part in self.data[name])


def render_folder(
    model: Model, scratch: str | None = None
) -> tuple[MutableMapping[str, bytes], dict[str, str]]:
    """Return each file's content in the order of writing, and the reason for each left out."""
    release_unused_memory(len(model.tokens))
    export, is_large = Export(model), len(model.tokens) > LARGE_VOCABULARY
    files = _SpilledFiles(SpillStore(0 if is_large else _HELD_FILE_BYTES, scratch))
    reasons = _render_all(export, _PUBLISHED, files)
    export.log_warnings()
    return files, reasons


def files_left_out(model: Model) -> dict[str, str]:
    """Give the reason for each file that the model's folder would lack."""
    return _render_all(Export(model), _PUBLISHED[:-1], {})


def _render_all(
    export: Export, rows: list[Format], files: MutableMapping[str, bytes]
) -> dict[str, str]:
    reasons = dict[str, str]()
    for row in rows:
        # Nobody looks for the files of the other kind of model, so they need no reason.
        has_pieces = export.model.recipe.sentencepiece
        if Features.PIECES not in row.features if has_pieces else row.name == "sentencepiece":
            continue
        try:
            # A main file would load without the rest.
            files.update(reversed(export.render(row).items()))
        except FormatError as error:
            reasons |= dict.fromkeys(row.files, str(error))
    return reasons


def warn_of_left_out(reasons: Mapping[str, str], is_forecast: bool = False) -> None:
    """Give each reason once, with all the files that it keeps out."""
    for reason in dict.fromkeys(reasons.values()):
        *others, last = (name for name in reasons if reasons[name] == reason)
        names = f"{', '.join(others)} and {last}" if others else last
        verb = "will not be" if is_forecast else "are not" if others else "is not"
        log.warning("%s %s written: %s.", names, verb, reason)


def _without_repeats(merges: Merges) -> Merges:
    """Of two ranks for one pair we use the first, and other libraries the last."""
    ranks = first_ranks(merges)
    return merges if len(ranks) == len(merges) else merges[ranks]
