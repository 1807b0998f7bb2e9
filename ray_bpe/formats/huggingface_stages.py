"""The stages of a `tokenizer.json`, translated to a recipe and a template, and back.

The stages are the normaliser, the pre-tokenizer and the post-processor.
"""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import msgspec
import regex

from ray_bpe.errors import FormatError
from ray_bpe.formats.added_tokens import entries_of
from ray_bpe.formats.dialects import from_huggingface, skipped_character, to_huggingface
from ray_bpe.formats.found import ONLY_BY_LIBRARY
from ray_bpe.pretokenize.patterns import preset_name, steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.vocabulary import Normalize, Unit
from ray_bpe.tokenizer.model import Conventions, Model, Slot, Template

Json = dict[str, Any]

_PUNCTUATION = r"[\p{P}$+<=>^`|~]"  # the library counts every ASCII symbol as punctuation
# Unlike ByteLevel, this stage can add the space before any split.
_ADD_SPACE = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}


class _Piece(msgspec.Struct):
    id: str
    type_id: int = 0


class _Ids(msgspec.Struct):
    ids: list[int]


_Pieces = list[dict[Literal["Sequence", "SpecialToken"], _Piece]]


class Stage(msgspec.Struct):
    """The fields of all the kinds of stage that we follow."""

    type: str
    normalizers: list["Stage"] = []
    pretokenizers: list["Stage"] = []
    processors: list["Stage"] = []
    add_prefix_space: bool = True
    use_regex: bool = True
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    individual_digits: bool = False
    single: _Pieces = []
    pair: _Pieces = []
    special_tokens: dict[str, _Ids] = {}
    cls: tuple[str, int] = ("", -1)
    sep: tuple[str, int] = ("", -1)
    decoders: list["Stage"] = []
    content: str = ""
    prepend: str = ""
    replacement: str = "▁"
    prepend_scheme: str = "always"
    split: bool = True
    start: int = 0


def refuse(feature: str) -> NoReturn:
    raise FormatError(f"ray-bpe cannot honour {feature}: {ONLY_BY_LIBRARY}")


def read_recipe(normalizer: Stage | None, pre_tokenizer: Stage | None) -> tuple[Recipe, Unit]:
    stages = flattened(pre_tokenizer)
    byte_level = stages.pop() if stages and stages[-1].type == "ByteLevel" else None
    if any(stage.type == "ByteLevel" for stage in stages):
        refuse("a pre_tokenizer after ByteLevel, which sees the bytes' spellings and not the text")
    adds_space = bool(stages) and stages[0] == msgspec.convert(_ADD_SPACE, Stage)
    stages = stages[adds_space:]
    if byte_level and byte_level.add_prefix_space:
        if stages:
            refuse("add_prefix_space after a split, which puts a space before every piece")
        adds_space = True
    steps = tuple(map(_step_of, stages))
    if byte_level and byte_level.use_regex:
        steps += steps_of("gpt2")
    recipe = Recipe(steps, normal_form(normalizer), prefix_space="always" if adds_space else None)
    return recipe, "byte" if byte_level else "unicode"


def read_conventions(post_processor: Stage | None, model: Model) -> Conventions:
    stages = [stage for stage in flattened(post_processor) if stage.type != "ByteLevel"]
    if not stages:
        return Conventions()
    if len(stages) > 1:
        refuse("several post_processors that add tokens")
    (stage,) = stages
    names = {entry.id: entry.content for entry in reversed(entries_of(model))}

    def token(i: int, type_id: int = 0) -> Slot:
        if i not in names:
            refuse(f"a post_processor that adds the id {i}, which is no added token")
        return Slot(names[i], type_id=type_id)

    def slots(pieces: _Pieces) -> tuple[Slot, ...]:
        found: list[Slot] = []
        for kind, piece in (item for tagged in pieces for item in tagged.items()):
            if kind == "Sequence":
                found.append(Slot(text="B" if piece.id == "B" else "A", type_id=piece.type_id))
            else:
                ids = stage.special_tokens.get(piece.id, _Ids([-1])).ids
                found += (token(i, piece.type_id) for i in ids)
        return tuple(found)

    if stage.type == "TemplateProcessing":
        template = Template(slots(stage.single), slots(stage.pair))
        return Conventions(template=template if template.tokens else None)
    if stage.type not in ("BertProcessing", "RobertaProcessing"):
        refuse(f"the post_processor {stage.type}")
    start, end = token(stage.cls[1]), token(stage.sep[1])
    single = start, Slot(text="A"), end
    if stage.type == "BertProcessing":
        pair = (*single, Slot(text="B", type_id=1), token(stage.sep[1], 1))
        return Conventions(template=Template(single, pair))
    # RoBERTa's and BART's folders leave the roles to their classes in transformers.
    usual = {"bos": start.token, "cls": start.token, "eos": end.token, "sep": end.token}
    usual |= {role: f"<{role}>" for role in ("mask", "pad", "unk")}
    roles = {f"{role}_token": text for role, text in usual.items() if text and text in model.named}
    return Conventions(roles, Template(single, (*single, end, Slot(text="B"), end)))


def flattened(stage: Stage | None) -> list[Stage]:
    if stage is None:
        return []
    if stage.type != "Sequence":
        return [stage]
    members = (*stage.normalizers, *stage.pretokenizers, *stage.processors, *stage.decoders)
    return [inner for member in members for inner in flattened(member)]


def normal_form(normalizer: Stage | None) -> Normalize | None:
    kinds = [stage.type for stage in flattened(normalizer)]
    for kind in kinds:
        if kind not in ("NFC", "NFKC"):
            refuse(f"the normalizer {kind}")
    return "nfkc" if "NFKC" in kinds else "nfc" if kinds else None


def _step_of(stage: Stage) -> str:
    if stage.type == "Digits":
        return r"\p{N}" if stage.individual_digits else r"\p{N}+"
    if stage.type == "Punctuation" and stage.behavior in ("Isolated", "Contiguous"):
        return _PUNCTUATION + "+" * (stage.behavior == "Contiguous")
    if stage.type != "Split":
        refuse(f"the pre_tokenizer {stage.type}")
    if "Regex" in stage.pattern:
        step = from_huggingface(stage.pattern["Regex"])
    else:
        step = regex.escape(stage.pattern.get("String", ""))
    # Removing what does not match is harmless when everything matches.
    keeps_matches = stage.behavior == "Removed" and stage.invert
    if stage.behavior != "Isolated" and not (keeps_matches and skipped_character(step) is None):
        refuse(f"a Split with the behavior {stage.behavior}")
    return step


def byte_level_of(recipe: Recipe) -> Json:
    """The stage that spells bytes can also apply GPT-2's pattern, as a last step."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": bool(recipe.steps) and preset_name(recipe.steps[-1]) == "gpt2",
    }


def pre_tokenizer_of(recipe: Recipe, byte_level: Json | None) -> Json | None:
    steps = recipe.steps[:-1] if byte_level and byte_level["use_regex"] else recipe.steps
    # `Isolated` keeps the text between matches as pieces, as we do.
    stages: list[Json] = [
        {"type": "Split", "pattern": {"Regex": spelling}, "behavior": "Isolated", "invert": False}
        for spelling in map(to_huggingface, steps)
    ]
    if recipe.prefix_space and byte_level and not stages:
        byte_level = byte_level | {"add_prefix_space": True}
    elif recipe.prefix_space:
        stages.insert(0, _ADD_SPACE)
    stages += [byte_level] if byte_level else []
    if len(stages) > 1:
        return {"type": "Sequence", "pretokenizers": stages}
    return stages[0] if stages else None


def post_processor_of(model: Model) -> Json | None:
    template, named = model.conventions.template, model.named
    if template is None:
        return None

    def pieces(slots: Sequence[Slot]) -> list[Json]:
        return [
            {"Sequence" if s.text else "SpecialToken": _Piece(s.text or s.token or "", s.type_id)}
            for s in slots
        ]

    return {
        "type": "TemplateProcessing",
        "single": pieces(template.single),
        "pair": pieces(template.pair),
        "special_tokens": {t: {"id": t, "ids": [named[t]], "tokens": [t]} for t in template.tokens},
    }
