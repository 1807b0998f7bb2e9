"""Hugging Face's BPE `tokenizer.json`, with the settings for `AutoTokenizer` beside it.

Both reading and writing refuse whatever would make the library's ids differ from ours.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import countOf

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats import huggingface_config, huggingface_pieces, huggingface_stages
from ray_bpe.formats.added_tokens import Entry, numbered, with_entries
from ray_bpe.formats.export import Export, batches, joined, with_commas
from ray_bpe.formats.found import ONLY_BY_LIBRARY, Found, Given, read_text
from ray_bpe.formats.huggingface_config import Config, read_config
from ray_bpe.formats.huggingface_stages import Json, Stage, pre_tokenizer_of, refuse
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import spell, spell_all, spelled_merges, spelled_tokens, unspell
from ray_bpe.logs import log
from ray_bpe.pretokenize.pieces import BYTE_PIECES, pieces_of, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.vocabulary import Unit
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import Model, text_of
from ray_bpe.tokenizer.words import Merges

TOKENIZER_NAME, CONFIG_NAME = FORMATS["huggingface"].files
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # a byte, in a vocabulary of characters
_Pairs = Sequence[Sequence[str]]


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
    decoder: Stage | None = None


def render(export: Export) -> dict[str, bytes]:
    model, normalize = export.model, export.model.recipe.normalize
    if model.recipe.sentencepiece:
        stages, vocabulary = _over_pieces(export), export.vocabulary_of(pieces_of)
        pairs = huggingface_pieces.merge_pairs(export)
    elif export.starts_from_bytes:
        stages, vocabulary = _over_bytes(export), export.vocabulary
        pairs = map(_pairs_in, export.merge_lines())
    else:
        stages, vocabulary = _over_characters(export), export.vocabulary_of(_as_characters)
        pairs = map(partial(_character_pairs, model), batches(export.merges))
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": (entries := one_name_each(export)),
        "normalizer": {"type": normalize.upper()} if normalize else None,
        "post_processor": huggingface_stages.post_processor_of(model),
        **stages,
    }
    # These are the last keys of the last key. Special tokens are in the vocabulary too: the
    # library renumbers added tokens that are not.
    opening = [msgspec.json.encode(tokenizer)[:-2], b',"vocab":', *vocabulary, b',"merges":[']
    return {
        TOKENIZER_NAME: joined(opening, with_commas(pairs), [b"]}}\n"]),
        CONFIG_NAME: huggingface_config.render(model, entries),
    }


def one_name_each(export: Export) -> list[Entry]:
    """The library knows one name for an id."""
    kept: dict[int, Entry] = {}
    conventions = export.model.conventions
    uses = [*export.model.roles.values(), *conventions.chat_templates.values()]
    for entry in export.entries:
        if (first := kept.setdefault(entry.id, entry)) != entry:
            if any(entry.content in use for use in uses):
                raise FormatError(
                    f"Hugging Face knows the id {entry.id} only as {first.content!r}, and a role "
                    f"or a chat template uses its other name {entry.content!r}"
                )
            export.warnings.append(
                f"Hugging Face knows the id {entry.id} only as {first.content!r}, and reads its "
                f"other name {entry.content!r} as plain text."
            )
    return [e for e in kept.values() if huggingface_pieces.is_added_token(e, export.model)]


def _over_bytes(export: Export) -> Json:
    byte_level = huggingface_stages.byte_level_of(export.model.recipe)
    pre_tokenizer = pre_tokenizer_of(export.model.recipe, byte_level)
    model = _bpe(export, byte_fallback=False)
    respellings = _respellings(export)
    in_turn = {"type": "Sequence", "decoders": [*respellings, byte_level]}
    decoder = in_turn if respellings else byte_level
    return {"pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}


def _over_characters(export: Export) -> Json:
    """Words start as characters, and one that has no token as `<0xE4>` and the like."""
    if export.has_loose_merges:
        raise FormatError(
            "byte fallback merged parts of characters, and Hugging Face decodes only single bytes"
        )
    tokens = export.model.tokens
    texts = (text_of(token) or "" for token in tokens if token.startswith(b"<0x"))
    if lookalike := next(filter(_BYTE_TOKEN.fullmatch, texts), None):
        raise FormatError(f"Hugging Face would take the token {lookalike!r} for a byte")
    if export.model.whole_words or countOf(map(text_of, tokens), None) > 128:
        raise FormatError(
            "Hugging Face cannot hold whole words or parts of characters with this unit"
        )
    return {
        "pre_tokenizer": pre_tokenizer_of(export.model.recipe, None),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": _bpe(export, byte_fallback=True),
    }


def _over_pieces(export: Export) -> Json:
    model, unknown_id = export.model, export.model.unknown_id
    bpe = _bpe_with(
        None if unknown_id is None else model.tokens[unknown_id].decode(),
        byte_fallback=bool(model.byte_ids),
        # No merge makes a user-defined symbol, so one that a Split isolates must be looked up.
        whole_words=model.whole_words or huggingface_pieces.splits_at_symbols(model),
    )
    return huggingface_pieces.stages_of(export) | {"model": bpe | {"fuse_unk": True}}


def _pairs_in(lines: bytes) -> bytes:
    """Make lines of `merges.txt` into JSON's `["a","b"],["ab","c"]`."""
    escaped = lines[:-1].replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return b'["%b"]' % escaped.replace(b" ", b'","').replace(b"\n", b'"],["')


def _character_pairs(model: Model, merges: Merges) -> bytes:
    sides = (_as_characters([model.tokens[i] for i in ids]) for ids in merges[:, :2].T.tolist())
    return msgspec.json.encode(list(zip(*sides, strict=True)))[1:-1]


def _as_characters(tokens: Sequence[bytes]) -> list[str]:
    return [f"<0x{t[0]:02X}>" if (text := text_of(t)) is None else text for t in tokens]


def _bpe(export: Export, *, byte_fallback: bool) -> Json:
    model, spelled = export.model, _as_characters if byte_fallback else spell_all
    apart, unknown = model.ids_apart(), None
    for entry in export.entries:
        if entry.id not in apart and spelled([model.tokens[entry.id]]) != [entry.content]:
            raise FormatError(f"Hugging Face would give the token {entry.content!r} another id")
    if model.unknown_id is not None and (token := model.tokens[model.unknown_id]):
        (unknown,) = (_as_characters if model.unknown_id in apart else spelled)([token])
    return _bpe_with(unknown, byte_fallback=byte_fallback, whole_words=model.whole_words)


def _bpe_with(unknown: str | None, *, byte_fallback: bool, whole_words: bool) -> Json:
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": unknown,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": byte_fallback,
        "ignore_merges": whole_words,
    }


def _respellings(export: Export) -> list[Json]:
    """The library reads an added token such as `<é>` as GPT-2's spelling of other bytes.

    Return the decoders that first give such tokens the spelling of their own.
    """
    model, decoders = export.model, []
    apart = model.ids_apart()
    for entry in (entry for entry in export.entries if entry.id in apart):
        text, misread = entry.content, _misread(entry.content)
        if model.whole_words and _is_whole_word(entry):
            raise FormatError(f"Hugging Face would give {misread!r} the id of {text!r}")
        if misread != text.encode():
            whole = "".join(f"\\x{{{ord(character):x}}}" for character in text)
            pattern = {"Regex": rf"\A{whole}\z"}
            decoders.append(
                {"type": "Replace", "pattern": pattern, "content": spell(text.encode())}
            )
    return decoders


def _misread(text: str) -> bytes:
    with suppress(FormatError):
        return unspell(text)
    return text.encode()


def _is_whole_word(entry: Entry) -> bool:
    """Say whether a pretoken can be looked up under this name, without matching the token."""
    text, misread = entry.content, _misread(entry.content)
    is_unmatched_word = entry.single_word and text.isalnum()
    return bool(text_of(misread)) and (misread != text.encode() or is_unmatched_word)


def recipe_in(file: Location) -> Recipe:
    document = msgspec.json.decode(read_text(file), type=_Document)
    return huggingface_stages.read_recipe(document.normalizer, document.pre_tokenizer)[0]


def read(found: Found, given: Given) -> Model:
    document = msgspec.json.decode(found.text(), type=_Document)
    if (kind := msgspec.json.decode(document.model, type=_ModelType).kind) != "BPE":
        raise FormatError(f"it holds a {kind} model, not a BPE: {ONLY_BY_LIBRARY}")
    bpe = msgspec.json.decode(document.model, type=_Bpe)
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if getattr(bpe, setting):
            refuse(f"the setting {setting}")
    has_pieces = huggingface_pieces.has_pieces(document.normalizer, document.pre_tokenizer)
    config = read_config(found.file) if found.file.name == TOKENIZER_NAME else Config()
    entries = numbered(config.entries(document.added_tokens), bpe.vocab, found)
    # Of several added tokens with one id, the library knows only the last.
    entries = list({entry.id: entry for entry in entries}.values())
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe.merges]
    model = (_of_pieces if has_pieces else _of_bytes)(document, bpe, pairs, entries)
    conventions = huggingface_stages.read_conventions(document.post_processor, model)
    model = replace(model, conventions=conventions)
    if config.conventions.template and not conventions.template:
        log.warning(
            "Beside %s, transformers 5 passes over add_bos_token and add_eos_token, and so does "
            "ray-bpe: only a post_processor adds tokens.",
            found,
        )
    return config.applied_to(model, with_template=False)


def _of_bytes(document: _Document, bpe: _Bpe, pairs: _Pairs, entries: list[Entry]) -> Model:
    recipe, unit = huggingface_stages.read_recipe(document.normalizer, document.pre_tokenizer)
    if unit != "byte" and not bpe.byte_fallback:
        refuse("a BPE with neither ByteLevel nor byte_fallback")
    merges = spelled_merges(bpe.vocab, pairs)
    merged = {i for merge in merges for i in merge[:3]}
    apart = {e.content for e in entries if not _is_ordinary_too(e, bpe, merged, unit)}
    vocabulary = {name: i for name, i in bpe.vocab.items() if name not in apart}
    tokens = spelled_tokens(vocabulary, (), unspell if unit == "byte" else _characters_or_byte)
    model = Model(tokens, merges, {}, recipe, unit, bpe.ignore_merges)
    model = with_entries(model, entries if recipe.normalize else _without_idle_flags(entries))
    return replace(model, unknown_id=_unknown_id(bpe, model))


def _of_pieces(document: _Document, bpe: _Bpe, pairs: _Pairs, entries: list[Entry]) -> Model:
    stages = document.normalizer, document.pre_tokenizer, document.decoder
    recipe = huggingface_pieces.read_recipe(*stages, [e.content for e in entries if e.normalized])
    # With byte_fallback and no byte piece at all, the library goes on to the unknown token.
    falls_back = bpe.byte_fallback and not bpe.vocab.keys().isdisjoint(BYTE_PIECES)
    if not falls_back and not (bpe.fuse_unk and bpe.unk_token in bpe.vocab):
        refuse("pieces with neither byte_fallback nor fuse_unk")
    if not falls_back and recipe.steps and ("▁" not in bpe.vocab or "{N}" in str(recipe.steps)):
        refuse("a pre_tokenizer that may split a run of unknown characters")
    merges = spelled_merges(bpe.vocab, pairs)
    merged = {i for merge in merges for i in merge[:3]}
    apart = {e.content for e in entries if e.id not in merged and len(e.content) > 1}
    vocabulary = {name: i for name, i in bpe.vocab.items() if name not in apart}
    learned = [name for name, i in vocabulary.items() if i in merged]
    model = Model(
        spelled_tokens(vocabulary, (), token_of),
        merges,
        {},
        huggingface_pieces.with_training_options(recipe, learned, falls_back),
        "unicode",
        bpe.ignore_merges,
        unknown_id=bpe.vocab.get(bpe.unk_token or ""),
        byte_ids=tuple(bpe.vocab.get(name, -1) for name in BYTE_PIECES * falls_back),
    )
    return with_entries(model, entries)


def _is_ordinary_too(entry: Entry, bpe: _Bpe, merged: set[int], unit: Unit) -> bool:
    """Say whether text that does not match the added token can still encode to its id."""
    text = entry.content
    is_byte = len(_misread(text) if unit == "byte" else text.encode()) == 1 and text > " "
    is_whole_word = bpe.ignore_merges and _is_whole_word(entry)
    return text in bpe.vocab and (entry.id in merged or is_byte or is_whole_word)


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
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.encode()
