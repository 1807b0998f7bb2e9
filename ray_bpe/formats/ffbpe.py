"""ffbpe's files: a JSON vocabulary, and merges as `LEFT RIGHT => COUNT` lines.

They record neither the pattern, nor the unit, nor which tokens are special.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Literal

import msgspec

from ray_bpe.errors import ConfigError, FormatError
from ray_bpe.formats.export import Export
from ray_bpe.formats.found import Found, Given
from ray_bpe.formats.vocabulary import check_has_every_byte, is_two_tokens, spell, unspell
from ray_bpe.limits import MAX_VOCAB_SIZE, MAX_WEIGHTED_BYTES
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.vocabulary import Unit
from ray_bpe.tokenizer.model import Merge, Model, text_of

FileFormat = Literal["gpt2", "unitoken"]
_Spelling = tuple[Callable[[bytes], str], Callable[[str], bytes]]  # to write a token, and read it

# Only the ASCII space separates: `unitoken` leaves other whitespace in tokens as it is.
_MERGE_LINE = re.compile("([^ ]+) ([^ ]+) => ([0-9]{1,19})")
_BYTE_GROUP = re.compile(rb"[\xc0-\xff][\x80-\xbf]*|[\x80-\xbf]|[\x00-\x7f]+")
_ESCAPES = {code: f"{{u{code:04x}}}" for code in (*range(0x20), 0x7F, *map(ord, "{}␣"))}
_ESCAPES[ord(" ")] = "␣"
_ESCAPE = re.compile(rb"\{x([0-9a-f]{2})\}|\{u([0-9a-f]{4})\}|[{}]")


def file_names(name: str, unit: Unit) -> tuple[str, str]:
    return f"vocab.{name}[{unit}].json", f"merges.{name}[{unit}].txt"


def read(found: Found, given: Given) -> Model:
    return parse(
        found.text().encode(),
        found.merges_text().encode(),
        "unitoken" if found.format == "unitoken" else "gpt2",
        unit="unicode" if found.file.name.endswith("[unicode].json") else "byte",
        recipe=given.recipe,
        specials=given.specials,
    )


def _named_files(format: FileFormat, export: Export) -> dict[str, bytes]:
    model = export.model
    if model.pattern is None:
        raise FormatError("the model has no pattern, and this format's readers need one")
    return dict(zip(file_names("tokenizer", model.unit), render(model, format), strict=True))


render_gpt2, render_unitoken = partial(_named_files, "gpt2"), partial(_named_files, "unitoken")


def render(model: Model, format: FileFormat | None) -> tuple[bytes, bytes]:
    """Return the vocabulary file and the merges file."""
    write, _ = _spelling(format, model.unit)
    if model.whole_words:
        raise FormatError(
            "ffbpe encodes by merges alone, and this vocabulary needs more: choose another format"
        )
    names = list(map(write, model.tokens))
    vocab: dict[str, int] = {}
    for i, name in enumerate(names):
        if name and vocab.setdefault(name, i) != i:
            raise FormatError(
                f"ffbpe's files cannot give {model.tokens[i]!r} two ids, {vocab[name]} and {i}: "
                "choose another format"
            )
    lines = (f"{names[left]} {names[right]} => {count}\n" for left, right, _, count in model.merges)
    return json.dumps(vocab, indent=2, ensure_ascii=False).encode(), "".join(lines).encode()


def parse(
    vocab: bytes,
    merges: bytes,
    format: FileFormat | None,
    *,
    unit: Unit,
    recipe: Recipe,
    specials: Sequence[str] | None,
) -> Model:
    """With `specials` None, the special tokens are those that no other text could encode to."""
    _, read = _spelling(format, unit)
    tokens = _parse_vocab(vocab, read)
    ids = {token: i for i, token in enumerate(tokens) if token}
    model = Model(tokens, _parse_merges(merges, read, ids), {}, recipe, unit)
    named = [special.encode() for special in specials or ()]
    unreachable = _unreachable_tokens(model, ids, set(named))
    special_ids = {}
    for token in unreachable if specials is None else named:
        text = text_of(token)
        if text is None or token not in ids:
            raise FormatError(
                f"{token!r} cannot be a special token of this vocabulary: check the special "
                "tokens, the format and the unit"
            )
        special_ids[text] = ids[token]
    return check_has_every_byte(replace(model, specials=special_ids).validate())


def _parse_vocab(vocab: bytes, read: Callable[[str], bytes]) -> tuple[bytes, ...]:
    try:
        ids = msgspec.json.decode(vocab, type=dict[str, int])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(
            f"the vocabulary is not a JSON object of tokens and ids ({error}): check the path"
        ) from None
    tokens: dict[int, bytes] = {}
    for name, i in ids.items():
        if not name or i in tokens or not 0 <= i < MAX_VOCAB_SIZE:
            raise FormatError(
                f"the vocabulary entry {name!r}: {i} is empty, repeats an id or is out of range: "
                "save the files again"
            )
        tokens[i] = read(name)
    return tuple(tokens.get(i, b"") for i in range(max(tokens, default=-1) + 1))


def _parse_merges(
    merges: bytes, read: Callable[[str], bytes], ids: dict[bytes, int]
) -> tuple[Merge, ...]:
    text = text_of(merges)
    if text is None or (text and not text.endswith("\n")):
        raise FormatError("the merges file is cut short or is not UTF-8 text: save the files again")
    parsed = []
    for number, line in enumerate(text.split("\n")[:-1], 1):
        match = _MERGE_LINE.fullmatch(line)
        if not match or int(match[3]) > MAX_WEIGHTED_BYTES:
            raise FormatError(
                f"line {number} of the merges is not `LEFT RIGHT => COUNT`: check the format"
            )
        left, right = read(match[1]), read(match[2])
        try:
            parsed.append(Merge(ids[left], ids[right], ids[left + right], int(match[3])))
        except KeyError as error:
            raise FormatError(
                f"line {number} of the merges needs the token {error}, which the vocabulary "
                "lacks: use two files that were saved together"
            ) from None
    return tuple(parsed)


def _unreachable_tokens(model: Model, ids: dict[bytes, int], named: set[bytes]) -> list[bytes]:
    """List the tokens before the bytes, and later ones that are no byte, character or merge."""
    merged = {merge.result for merge in model.merges}
    unmerged = [token for token, i in ids.items() if i not in merged]
    leading = list(takewhile(lambda token: len(token) > 1, unmerged))
    characters = set(model.characters().values())
    later = [t for t in unmerged[len(leading) :] if len(t) > 1 and ids[t] not in characters]
    for token in later:
        if token not in named and is_two_tokens(token, ids):
            raise FormatError(
                f"no merge makes the token {token!r}: check the unit and that the merges file is "
                "whole, or name it as a special token"
            )
    return leading + later


def _spelling(format: str | None, unit: Unit) -> _Spelling:
    """With no format, it is the one that ffbpe takes for the unit."""
    if format == "unitoken" or (format is None and unit != "byte"):
        return _to_unitoken, _from_unitoken
    if format not in ("gpt2", None):
        raise ConfigError(f"the format {format!r} is unknown: use gpt2 or unitoken")
    if unit != "byte":
        raise FormatError("ffbpe's gpt2 format is for the byte unit only: use unitoken")
    return spell, unspell


def _to_unitoken(token: bytes) -> str:
    return "".join(
        (text_of(group) or "").translate(_ESCAPES) or "".join(f"{{x{byte:02x}}}" for byte in group)
        for group in _BYTE_GROUP.findall(token)
    )


def _from_unitoken(name: str) -> bytes:
    def unescape(match: re.Match[bytes]) -> bytes:
        if match[1]:
            return bytes([int(match[1], 16)])
        if match[2] and not 0xD800 <= (code := int(match[2], 16)) < 0xE000:
            return chr(code).encode()
        raise FormatError(f"the token {name!r} has a brace that is no escape: check the format")

    return _ESCAPE.sub(unescape, name.replace("␣", " ").encode())
