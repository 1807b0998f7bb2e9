"""Special and added tokens as files list them, and their places in a model at stated ids."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats.vocabulary import spell
from ray_bpe.limits import MAX_VOCAB_SIZE
from ray_bpe.logs import log
from ray_bpe.pretokenize.pieces import token_of
from ray_bpe.tokenizer.model import MATCHING_FLAGS, Model, TokenFlag

UNNUMBERED = -1  # the id of an entry whose file states none


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """A special or added token, with the fields of Hugging Face's files, in their order."""

    id: int = 0
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True

    def at(self, id: int) -> "Entry":
        return msgspec.structs.replace(self, id=id)

    def as_special(self) -> "Entry":
        return msgspec.structs.replace(self, special=True)

    @property
    def flags(self) -> tuple[TokenFlag, ...]:
        return tuple(flag for flag in MATCHING_FLAGS if getattr(self, flag))


def entries_of(model: Model) -> list[Entry]:
    """List them by id. Of several names for one id, that which it decodes as comes first."""
    entries = [
        Entry(id=i, **token._asdict())
        for token, i in zip(model.added_tokens(), model.named.values(), strict=True)
    ]
    tokens = model.tokens
    return sorted(entries, key=lambda e: (e.id, e.content.encode() != tokens[e.id], e.content))


def can_share_id(text: str) -> bool:
    """Say whether every format reads this text and the ordinary token of its bytes as one token."""
    return spell(text.encode()) == text


def as_piece(entry: Entry, model: Model) -> Entry:
    """In a model of SentencePiece's own, it is a control or a user-defined symbol."""
    options = model.recipe.sentencepiece
    if not options or options.library != "sentencepiece":
        return entry
    if entry.special:
        return Entry(id=entry.id, content=entry.content)
    content = entry.content.replace(" ", "▁")
    return Entry(id=entry.id, content=content, special=False, normalized=True)


def numbered(entries: list[Entry], vocabulary: Mapping[str, int], file: object) -> list[Entry]:
    """Hugging Face ignores an added token's stated id: it takes the vocabulary's, or the next."""
    ids: dict[str, int] = {}
    next_id = len(vocabulary)
    for entry in entries:
        if entry.content not in ids:
            ids[entry.content] = vocabulary.get(entry.content, next_id)
            next_id += entry.content not in vocabulary
    if moved := next((e for e in entries if e.id not in (ids[e.content], UNNUMBERED)), None):
        log.warning(
            "%s states the id %d for %r, but Hugging Face gives it %d. Its ids are used.",
            *(file, moved.id, moved.content, ids[moved.content]),
        )
    return [entry.at(ids[entry.content]) for entry in entries]


def made_special(model: Model, texts: Collection[str]) -> Model:
    """An added token becomes special when it is asked for as one."""
    promoted = [e.as_special() for e in entries_of(model) if e.content in texts and not e.special]
    promoted = [as_piece(entry, model) for entry in promoted]
    return with_entries(model, promoted) if promoted else model


def with_entries(model: Model, entries: Iterable[Entry]) -> Model:
    """Add the entries, or change the kind and flags of those that the model has.

    An id may be unused, or belong to another such token, or to an ordinary one that Hugging
    Face spells so: `é` stands for the byte 0xE9 there, unless the unit is Unicode.
    """
    tokens, flags, named = list(model.tokens), dict(model.flags), model.named
    specials, added = dict(model.specials), dict(model.added)
    apart = model.ids_apart()
    for entry in entries:
        text, i = entry.content, entry.id
        if not text or not 0 <= i < MAX_VOCAB_SIZE:
            raise FormatError(
                f"the token {text!r} is empty, or its id {i} is not between 0 and "
                f"{MAX_VOCAB_SIZE:,}"
            )
        if named.setdefault(text, i) != i:
            raise FormatError(f"the token {text!r} has the id {named[text]}, not {i}")
        tokens += [b""] * (i + 1 - len(tokens))
        flags[text] = entry.flags
        if not tokens[i]:
            tokens[i] = text.encode()
            apart.add(i)
        elif i not in apart:
            own = token_of(text) if model.recipe.sentencepiece else text.encode()
            is_its_text = model.unit == "unicode" and tokens[i] == own
            if spell(tokens[i]) != text and not is_its_text:
                raise FormatError(f"{text!r} cannot have the id {i}, which {tokens[i]!r} has")
            flags[text] += ("ordinary",)
        (added if entry.special else specials).pop(text, None)
        (specials if entry.special else added)[text] = i
    flags = {text: some for text, some in flags.items() if some}
    return replace(model, tokens=tuple(tokens), specials=specials, added=added, flags=flags)
