"""`ray-bpe inspect TOKENIZER`: what it holds. The summary's fields are those of the JSON."""

import functools
from collections import Counter
from typing import Any

import msgspec
import regex

from ray_bpe.evaluation.quoting import quoted, table
from ray_bpe.formats.folder import digest
from ray_bpe.tokenizer.model import Model, text_of
from ray_bpe.tokenizer.piece_decoder import with_bytes

_SCRIPTS = """Latin Han Hiragana Katakana Hangul Cyrillic Greek Arabic Hebrew Devanagari Bengali
Thai Tamil Telugu Kannada Malayalam Gujarati Gurmukhi Oriya Sinhala Khmer Lao Myanmar Tibetan
Georgian Armenian Ethiopic"""
_SCRIPT = regex.compile(
    "|".join(rf"(?P<{name}>\p{{{name}}})" for name in _SCRIPTS.split())
    + r"|(?P<other>[^\p{Common}\p{Inherited}])"
)
LISTED = 10
_SHOWN_CHARACTERS = 60


class Spelled(msgspec.Struct):
    id: int
    text: str | None  # None if it holds part of a character
    hex: str

    @staticmethod
    def of(model: Model, id: int) -> "Spelled":
        return Spelled(id, text_of(model.tokens[id]), model.tokens[id].hex())

    def __str__(self) -> str:
        return quoted(bytes.fromhex(self.hex), _SHOWN_CHARACTERS)


def properties_of(model: Model) -> dict[str, Any]:
    """Return all but the vocabulary that decides how a text or a chat is encoded."""
    recipe, conventions = model.recipe, model.conventions
    pieces = msgspec.structs.asdict(recipe.sentencepiece) if recipe.sentencepiece else {}
    template = conventions.template
    return {
        "recipe": recipe.description,
        "steps": list(recipe.steps),
        "normalize": recipe.normalize,
        "prefix_space": recipe.prefix_space,
        "sentencepiece": {key: _brief(value) for key, value in pieces.items()} or None,
        "unit": model.unit,
        "whole_words": model.whole_words,
        "unknown_id": model.unknown_id,
        "roles": model.roles,
        "template": template and [slot.token or f"${slot.text}" for slot in template.single],
        "pair_template": template and [slot.token or f"${slot.text}" for slot in template.pair],
        "chat_templates": conventions.chat_templates,
        "settings": conventions.settings,
        "flags": dict(model.flags),
    }


def _brief(option: Any) -> Any:
    """A table of characters stands as its digest."""
    return (digest(option)[:16] if option else None) if isinstance(option, bytes) else option


def flattened(properties: dict[str, Any]) -> dict[str, Any]:
    """Give each item of a mapping a key of its own, such as `roles.eos_token`."""
    flat: dict[str, Any] = {}
    for key, value in properties.items():
        flat |= (
            {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        )
    return flat


def shown_value(value: Any) -> str:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text[: 2 * _SHOWN_CHARACTERS] + "…" * (len(text) > 2 * _SHOWN_CHARACTERS)


class Summary(msgspec.Struct):
    vocab_size: int
    merges: int
    properties: dict[str, Any]
    special_tokens: dict[str, int]
    added_tokens: dict[str, int]
    by_script: dict[str, int]  # of the other tokens, the commonest first
    by_length: dict[int, int]  # in bytes
    longest: list[Spelled]

    @staticmethod
    def of(model: Model) -> "Summary":
        texts = with_bytes(model)
        ids = [*model.ordinary_tokens().values(), *(i for i in model.byte_ids if i >= 0)]
        longest = sorted(ids, key=lambda i: -len(texts[i]))[:LISTED]
        return Summary(
            vocab_size=len(model.tokens),
            merges=len(model.merges),
            properties=properties_of(model),
            special_tokens=dict(model.specials),
            added_tokens=dict(model.added),
            by_script=dict(Counter(_script_of(texts[i]) for i in ids).most_common()),
            by_length=dict(sorted(Counter(len(texts[i]) for i in ids).items())),
            longest=[Spelled.of(model, i) for i in longest],
        )

    def __str__(self) -> str:
        rows = [["vocab_size", f"{self.vocab_size:,}"], ["merges", f"{self.merges:,}"]]
        rows += ([k, shown_value(v)] for k, v in flattened(self.properties).items() if v)
        for key, ids in (
            ("special_tokens", self.special_tokens),
            ("added_tokens", self.added_tokens),
        ):
            named = [f"{quoted(text.encode())} {i}" for text, i in ids.items()]
            rows += [[key, some_of(named, len(named))]] * bool(named)
        lengths = Counter[str]()
        for length, count in self.by_length.items():
            top = 1 << (length - 1).bit_length()
            lengths[str(length) if top <= 4 else f"{top // 2 + 1} to {top}"] += count
        tables = [table([], rows)]
        for heading, counts in ("Script", self.by_script), ("Bytes", lengths):
            total = sum(counts.values())
            rows = [[name, f"{n:,}", f"{n / total:.1%}"] for name, n in counts.items()]
            tables.append(table([heading, "Tokens", "Share"], rows, slice(1, None)))
        rows = [[str(t.id), f"{len(t.hex) // 2:,}", str(t)] for t in self.longest]
        tables.append(table(["Id", "Bytes", "Longest"], rows, slice(2)))
        return "\n\n".join(tables)


def some_of(texts: list[str], total: int) -> str:
    return "  ".join(texts[:LISTED]) + f"  and {total - LISTED:,} more" * (total > LISTED)


def _script_of(token: bytes) -> str:
    if (text := text_of(token)) is None:
        return "part of a character"
    if scripts := {*map(_script_of_character, text)} - {None}:
        return "several scripts" if len(scripts) > 1 else str(*scripts)
    has_digits = any(map(str.isnumeric, text))
    return "whitespace" if text.isspace() else "digits" if has_digits else "punctuation and symbols"


@functools.cache
def _script_of_character(character: str) -> str | None:
    name = found.lastgroup if (found := _SCRIPT.match(character)) else None
    return "another script" if name == "other" else name
