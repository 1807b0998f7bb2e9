"""Merge rules in Go's gob encoding, as itsubaki/gpt saves them.

A file is messages, each led by its length: definitions of types, then one value of

    struct { Dict map[[2]int]int; Order [][2]int }

It holds neither the pattern nor the end token. Go fixes the first, and puts the second last.
"""

from typing import Any

from ray_bpe.errors import FormatError
from ray_bpe.formats.export import Export
from ray_bpe.formats.found import Found, Given
from ray_bpe.logs import log
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.tokenizer.model import (
    END_OF_TEXT,
    FIRST_MERGE_ID,
    MergeRules,
    Model,
    byte_tokens,
    merges_of,
    model_of,
    rules_of,
)

_INT_TYPE, _RULES_TYPE, _PAIR_TYPE, _DICT_TYPE, _ORDER_TYPE = 2, 64, 65, 66, 67
_INT64_BYTES = 8

# A layout is `int`, `bytes`, a dict for a struct, a list for a slice or map of its one item, or a
# tuple for items that follow each other with nothing between.
_COMMON = {"name": bytes, "id": int}
_DEFINITION = {
    "array": {"common": _COMMON, "item": int, "length": int},
    "slice": {"common": _COMMON, "item": int},
    "struct": {"common": _COMMON, "fields": [_COMMON]},
    "map": {"common": _COMMON, "key": int, "item": int},
}
_RULES = {"Dict": [([int], int)], "Order": [[int]]}

_DEFINITIONS: dict[int, dict[str, Any]] = {
    _RULES_TYPE: {
        "struct": {
            "common": {
                "name": b"DefaultDict[github.com/itsubaki/gpt/tokenizer.Pair]",
                "id": _RULES_TYPE,
            },
            "fields": [{"name": b"Dict", "id": _DICT_TYPE}, {"name": b"Order", "id": _ORDER_TYPE}],
        }
    },
    _DICT_TYPE: {
        "map": {
            "common": {"name": b"map[tokenizer.Pair]int", "id": _DICT_TYPE},
            "key": _PAIR_TYPE,
            "item": _INT_TYPE,
        }
    },
    _PAIR_TYPE: {"array": {"common": {"id": _PAIR_TYPE}, "item": _INT_TYPE, "length": 2}},
    _ORDER_TYPE: {
        "slice": {"common": {"name": b"[]tokenizer.Pair", "id": _ORDER_TYPE}, "item": _PAIR_TYPE}
    },
}


def read(found: Found, given: Given) -> Model:
    return parse(found.file.read(), found, given.specials[0] if given.specials else END_OF_TEXT)


def render(export: Export) -> dict[str, bytes]:
    return {"merge_rules.gob": render_model(export.model)}


def render_model(model: Model) -> bytes:
    if problem := _what_go_would_misread(model):
        raise FormatError(f"gob cannot hold this tokenizer, since Go {problem}")
    if END_OF_TEXT not in model.specials:
        log.warning("A gob file holds no end token: give its readers %r.", *model.specials)
    return render_rules(rules_of(model))


def parse(data: bytes, source: object, end_token: str = END_OF_TEXT) -> Model:
    rules = parse_rules(data, source)
    model = model_of(rules, Recipe(steps_of("simple")), end_token).validate()
    if problem := _what_go_would_misread(model):
        raise FormatError(f"{source} is not a tokenizer that Go can use, since Go {problem}")
    return model


def render_rules(rules: MergeRules) -> bytes:
    entries = [((left, right), result) for left, right, result, _ in merges_of(rules)]
    value: dict[str, Any] = {"Dict": entries}
    if entries:  # Go leaves out an empty slice, but not an empty map.
        value["Order"] = [pair for pair, _ in entries]
    messages = [_encode((int, _DEFINITION), (-i, kind)) for i, kind in _DEFINITIONS.items()]
    messages.append(_encode((int, _RULES), (_RULES_TYPE, value)))
    return b"".join(_encode(bytes, message) for message in messages)


def parse_rules(data: bytes, source: object) -> dict[tuple[int, int], int]:
    try:
        value = _read_value(_Reader(data))
        entries, order = value.get("Dict", []), list(map(tuple, value.get("Order", [])))
        ids = {tuple(pair): result for pair, result in entries}
        if any(len(pair) != 2 for pair in order):
            raise FormatError("a pair does not have two ids")
        if len(ids) != len(entries) or sorted(ids) != sorted(order):
            raise FormatError("its Dict and its Order list different pairs")
    except FormatError as error:
        raise FormatError(
            f"{source} is not a whole gob file of merge rules ({error}): check the path, or save "
            "the rules again"
        ) from None
    return {(left, right): ids[left, right] for left, right in order}


def _what_go_would_misread(model: Model) -> str | None:
    end_id = FIRST_MERGE_ID + len(model.merges)
    if model.unit != "byte":
        return "starts from bytes, not characters: train with the byte unit"
    if model.recipe.preset != "simple" or model.recipe.normalize:
        return "always splits text with the pattern `simple`: train with that pattern"
    if model.whole_words:
        return "encodes by merges alone, and this vocabulary needs more: choose another format"
    if model.tokens[:FIRST_MERGE_ID] != byte_tokens("raw"):
        return "gives each byte its value as id: use the raw alphabet and special tokens last"
    if len(model.specials) != 1:
        return "knows one special token, the end token: train with exactly one"
    results = sorted(rules_of(model).values())
    if results != list(range(FIRST_MERGE_ID, end_id)) or len(model.tokens) != end_id + 1:
        return "numbers merges from 256 with no gap, then the end token: train in one run"
    return None


def _read_value(file: "_Reader") -> dict[str, Any]:
    """Type ids differ between producers, so the value's type is checked by its shape."""
    definitions: dict[int, dict[str, Any]] = {}
    while True:
        message = _Reader(file.read(bytes))
        type_id = message.read(int)
        if type_id >= 0:
            break
        definitions[-type_id] = message.read_last(_DEFINITION)
    if not _defines_rules(definitions, type_id):
        raise FormatError("it holds something else")
    file.read_last(())
    value: dict[str, Any] = message.read_last(_RULES)
    return value


def _defines_rules(definitions: dict[int, dict[str, Any]], type_id: int) -> bool:
    try:
        by_pair, in_order = definitions[type_id]["struct"]["fields"]
        mapping, order = definitions[by_pair["id"]]["map"], definitions[in_order["id"]]["slice"]
        pairs = [definitions[i]["array"] for i in (mapping["key"], order["item"])]
        return (
            (by_pair["name"], in_order["name"]) == (b"Dict", b"Order")
            and mapping["item"] == _INT_TYPE
            and all((pair["item"], pair["length"]) == (_INT_TYPE, 2) for pair in pairs)
        )
    except (KeyError, ValueError):
        return False


def _encode(layout: Any, value: Any) -> bytes:
    if layout is int:
        if not -(1 << 63) <= value < 1 << 63:
            raise FormatError(f"the id {value} does not fit Go's 64-bit int: renumber the rules")
        return _unsigned(2 * value if value >= 0 else -2 * value - 1)
    if layout is bytes:
        return _unsigned(len(value)) + bytes(value)
    if isinstance(layout, tuple):
        return b"".join(map(_encode, layout, value))
    if isinstance(layout, list):
        return _unsigned(len(value)) + b"".join(_encode(layout[0], item) for item in value)
    encoded, previous = b"", -1
    for number, name in enumerate(layout):
        if name in value:
            encoded += _unsigned(number - previous) + _encode(layout[name], value[name])
            previous = number
    return encoded + _unsigned(0)


def _unsigned(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    size = (number.bit_length() + 7) // 8
    return bytes([256 - size]) + number.to_bytes(size, "big")


class _Reader:
    """Every item takes a byte at least, so a false length runs out of data, not of memory."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def read(self, layout: Any) -> Any:
        if layout is int:
            number = self._unsigned()
            return ~(number >> 1) if number & 1 else number >> 1
        if layout is bytes:
            return self._take(self._unsigned())
        if isinstance(layout, tuple):
            return tuple(map(self.read, layout))
        if isinstance(layout, list):
            return [self.read(layout[0]) for _ in range(self._unsigned())]
        fields, names, number = {}, list(layout), -1
        while skip := self._unsigned():
            number += skip
            if number >= len(names):
                raise FormatError("it holds something else")
            fields[names[number]] = self.read(layout[names[number]])
        return fields

    def read_last(self, layout: Any) -> Any:
        value = self.read(layout)
        if self._position < len(self._data):
            raise FormatError("it has bytes left over")
        return value

    def _unsigned(self) -> int:
        first = self._take(1)[0]
        if first < 0x80:
            return first
        if 256 - first > _INT64_BYTES:
            raise FormatError("a number is wider than 64 bits")
        return int.from_bytes(self._take(256 - first), "big")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise FormatError("it ends too soon")
        return self._data[start : self._position]
