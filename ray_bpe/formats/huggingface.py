"""This module writes Hugging Face's `tokenizer.json`, and the settings for `AutoTokenizer`."""

import re
from contextlib import suppress

import msgspec

from ray_bpe.errors import FormatError
from ray_bpe.formats import huggingface_config
from ray_bpe.formats.added_tokens import Entry
from ray_bpe.formats.export import Export, pairs_of
from ray_bpe.formats.huggingface_stages import (
    Json,
    byte_level_of,
    normalizer_of,
    post_processor_of,
    pre_tokenizer_of,
)
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import unspell
from ray_bpe.tokenizer.model import text_of

TOKENIZER_NAME, CONFIG_NAME = FORMATS["huggingface"].files
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # a byte, in a vocabulary of characters


def render(export: Export) -> dict[str, bytes]:
    model = export.model
    stages = _over_bytes(export) if export.starts_from_bytes else _over_characters(export)
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _one_name_each(export),
        "normalizer": normalizer_of(model.recipe),
        "post_processor": post_processor_of(model),
        **stages,
    }
    return {
        TOKENIZER_NAME: msgspec.json.encode(tokenizer) + b"\n",
        CONFIG_NAME: huggingface_config.render(model),
    }


def _one_name_each(export: Export) -> list[Entry]:
    """The library knows one name for an id."""
    kept: dict[int, Entry] = {}
    for entry in export.entries:
        if (first := kept.setdefault(entry.id, entry)) != entry:
            export.warnings.append(
                f"Hugging Face knows the id {entry.id} only as {first.content!r}, and reads its "
                f"other name {entry.content!r} as plain text."
            )
    return list(kept.values())


def _over_bytes(export: Export) -> Json:
    byte_level = byte_level_of(export.model.recipe)
    pre_tokenizer = pre_tokenizer_of(export.model.recipe, byte_level)
    model = _bpe(export, export.vocabulary, export.pairs, byte_fallback=False)
    _check_tokens_that_spell_bytes(export)
    return {"pre_tokenizer": pre_tokenizer, "decoder": byte_level, "model": model}


def _over_characters(export: Export) -> Json:
    """Words start as characters, and one that has no token as `<0xE4>` and the like."""
    if export.has_loose_merges:
        raise FormatError(
            "byte fallback merged parts of characters, and Hugging Face decodes only single bytes"
        )
    texts = list(map(text_of, export.model.tokens))
    if lookalike := next(filter(BYTE_TOKEN.fullmatch, filter(None, texts)), None):
        raise FormatError(f"Hugging Face would take the token {lookalike!r} for a byte")
    if export.model.whole_words or texts.count(None) > 128:
        raise FormatError(
            "Hugging Face cannot hold whole words or parts of characters with this unit"
        )
    spellings = [
        f"<0x{token[0]:02X}>" if text is None else text
        for token, text in zip(export.model.tokens, texts, strict=True)
    ]
    vocabulary, pairs = export.vocabulary_of(spellings), pairs_of(export.merges, spellings)
    return {
        "pre_tokenizer": pre_tokenizer_of(export.model.recipe, None),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": _bpe(export, vocabulary, pairs, byte_fallback=True),
    }


def _bpe(
    export: Export, vocabulary: dict[str, int], pairs: list[tuple[str, str]], *, byte_fallback: bool
) -> Json:
    unknown = None
    if export.model.unknown_id is not None:
        unknown = {i: name for name, i in vocabulary.items()}.get(export.model.unknown_id)
    # Special tokens are in the vocabulary too: the library renumbers added tokens that are not.
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": unknown,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": byte_fallback,
        "ignore_merges": export.model.whole_words,
        "vocab": vocabulary,
        "merges": pairs,
    }


def _check_tokens_that_spell_bytes(export: Export) -> None:
    """The library reads an added token such as `<é>` as GPT-2's spelling of other bytes."""
    model = export.model
    apart = model.ids_apart()
    for entry in export.entries:
        text = entry.content
        misread = text.encode()
        with suppress(FormatError):
            misread = unspell(text)
        # With whole words, the library looks each pretoken up among all the vocabulary's names.
        is_unmatched_word = entry.single_word and text.isalnum() and entry.id in apart
        if (
            model.whole_words
            and text_of(misread)
            and (misread != text.encode() or is_unmatched_word)
        ):
            raise FormatError(f"Hugging Face would give {misread!r} the id of {text!r}")
        if misread != text.encode():
            export.warnings.append(
                f"Hugging Face gives the token {text!r} its id, but decodes that as {misread!r}."
            )
