"""This module reads a BPE `tokenizer.json`, and refuses what would make our ids differ."""

import logging
from dataclasses import replace

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats.added_tokens import Entry, with_entries
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.huggingface import BYTE_TOKEN, TOKENIZER_NAME
from ray_bpe.formats.huggingface_config import with_conventions
from ray_bpe.formats.huggingface_stages import Stage, read_conventions, read_recipe, refuse
from ray_bpe.formats.vocabulary import spelled_merges, spelled_tokens, unspell
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]
    dropout: float | None = None
    unk_token: str | None = None
    fuse_unk: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _ModelType(msgspec.Struct):
    type: str | None = None  # the oldest files do not say
    merges: msgspec.Raw = msgspec.Raw()

    @property
    def kind(self) -> str:
        return self.type or ("BPE" if self.merges else "WordPiece or Unigram")


class _Document(msgspec.Struct):
    """Truncation and padding are left out: the library saves those of its latest call."""

    model: msgspec.Raw
    added_tokens: list[Entry] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None


def read(found: Found, given: Given) -> Model:
    document = msgspec.json.decode(found.text(), type=_Document)
    if (kind := msgspec.json.decode(document.model, type=_ModelType).kind) != "BPE":
        raise FormatError(f"it holds a {kind} model, not a BPE: only `ray-bpe eval` opens those")
    bpe = msgspec.json.decode(document.model, type=_Bpe)
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if getattr(bpe, setting):
            refuse(f"the setting {setting}")
    recipe, unit = read_recipe(document.normalizer, document.pre_tokenizer)
    if unit != "byte" and not bpe.byte_fallback:
        raise FormatError("it has neither ByteLevel nor byte_fallback, so it is no byte-level BPE")

    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe.merges]
    merges = spelled_merges(bpe.vocab, pairs)
    merged = {i for merge in merges for i in merge[:3]}
    entries = _numbered(document.added_tokens, bpe.vocab, found)
    apart = {e.content for e in entries if not _is_ordinary_too(e, bpe, merged)}
    vocabulary = {name: i for name, i in bpe.vocab.items() if name not in apart}
    tokens = spelled_tokens(vocabulary, (), unspell if unit == "byte" else _characters_or_byte)
    model = Model(tokens, merges, {}, recipe, unit, bpe.ignore_merges)
    # Of several added tokens with one id, the library knows only the last.
    entries = list({entry.id: entry for entry in entries}.values())
    model = with_entries(model, entries if recipe.normalize else _without_idle_flags(entries))
    conventions = read_conventions(document.post_processor, model)
    model = replace(model, unknown_id=_unknown_id(bpe, model), conventions=conventions)
    return with_conventions(model, found) if found.file.name == TOKENIZER_NAME else model


def _numbered(entries: list[Entry], vocabulary: dict[str, int], found: Found) -> list[Entry]:
    """The library ignores an added token's stated id: it takes the vocabulary's, or the next."""
    ids: dict[str, int] = {}
    next_id = len(vocabulary)
    for entry in entries:
        if entry.content not in ids:
            ids[entry.content] = vocabulary.get(entry.content, next_id)
            next_id += entry.content not in vocabulary
    if moved := next((entry for entry in entries if entry.id != ids[entry.content]), None):
        log.warning(
            "%s states the id %d for %r, but Hugging Face gives it %d. Its ids are used.",
            *(found, moved.id, moved.content, ids[moved.content]),
        )
    return [entry.at(ids[entry.content]) for entry in entries]


def _is_ordinary_too(entry: Entry, bpe: _Bpe, merged: set[int]) -> bool:
    """Say whether text that does not match the added token can still encode to its id."""
    is_byte = len(entry.content) == 1 and "!" <= entry.content <= "~"
    is_whole_word = bpe.ignore_merges and entry.single_word and entry.content.isalnum()
    return entry.content in bpe.vocab and (entry.id in merged or is_byte or is_whole_word)


def _without_idle_flags(entries: list[Entry]) -> list[Entry]:
    """Drop `normalized` where it changes nothing, as in GPT-2's file, which so stays plain.

    With no normaliser, the flag only says that a token is looked for after the others.
    """
    if any(not entry.special or set(entry.flags) - {"normalized"} for entry in entries):
        return entries
    firsts = [entry.content for entry in entries if not entry.normalized]
    for second in (entry.content for entry in entries if entry.normalized):
        endings = tuple(second[i:] for i in range(1, len(second)))
        if any(first in second or first.startswith(endings) for first in firsts):
            return entries
    return [msgspec.structs.replace(entry, normalized=False) for entry in entries]


def _unknown_id(bpe: _Bpe, model: Model) -> int | None:
    if not model.missing_bytes():
        return None
    if bpe.byte_fallback or (bpe.unk_token is not None and bpe.fuse_unk):
        refuse("byte_fallback or fuse_unk in a vocabulary that lacks some bytes")
    return None if bpe.unk_token is None else bpe.vocab.get(bpe.unk_token)


def _characters_or_byte(name: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.encode()
