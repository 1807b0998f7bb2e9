"""The stages of a `tokenizer.json` in SentencePiece's style, translated to a recipe and back.

Spaces become `▁` in the normaliser, or in the pre-tokenizer Metaspace. Either may also put one
first: Prepend before every stretch between added tokens, and Metaspace only where there is none.
"""

import base64
import re
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

from ray_bpe.errors import FormatError
from ray_bpe.formats.added_tokens import Entry
from ray_bpe.formats.dialects import from_huggingface, to_huggingface
from ray_bpe.formats.export import Export, batches
from ray_bpe.formats.huggingface_stages import Json, Stage, flattened, normal_form, refuse
from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.piece_cuts import WORDS_AT_SPACES
from ray_bpe.pretokenize.pieces import piece_of, pieces_of, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.sentencepiece import FAMILIES, SentencePiece
from ray_bpe.tokenizer.model import Model
from ray_bpe.tokenizer.scored import lacking_characters

_MARK = "▁"
_LITERALS = re.compile(r"(?:\\\W|[^\\.^$*+?()\[\]{}])+")  # texts, with `|` between them
_DIGITS = {r"\p{N}": True, r"\p{N}+": False}  # by step: whether each stands alone
_DIGIT_IN_A_PIECE = re.compile("[0-9].|.[0-9]", re.DOTALL).search


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


_ESCAPE, _PREPEND = _replace("String", " ", _MARK), {"type": "Prepend", "prepend": _MARK}
_SQUEEZE = [_replace("Regex", r"\A +", ""), _replace("Regex", " {2,}", " ")]
_TRIM, _APPEND = _replace("Regex", r"▁+\z", ""), _replace("Regex", r"(?<=[\s\S])\z", _MARK)
_DOUBLE = _replace("Regex", r"\A▁", "▁▁")  # before Metaspace, transformers' way to say Prepend
# The normalisers that we follow: whether each adds a dummy prefix, and removes extra spaces.
_NORMALIZERS: list[tuple[list[Json], bool, bool]] = [
    ([], False, False),
    ([_ESCAPE], False, False),
    ([_PREPEND], True, False),
    ([_PREPEND, _ESCAPE], True, False),
    ([_ESCAPE, _PREPEND], True, False),
    ([_ESCAPE, _DOUBLE], True, False),
    ([*_SQUEEZE, _ESCAPE, _TRIM], False, True),
    ([*_SQUEEZE, _ESCAPE, _PREPEND, _TRIM], True, True),
]


def has_pieces(normalizer: Stage | None, pre_tokenizer: Stage | None) -> bool:
    kinds = {stage.type for stage in flattened(pre_tokenizer)}
    marks = {stage.replacement for stage in flattened(pre_tokenizer) if stage.type == "Metaspace"}
    marks_spaces = bool(marks - {" "}) or _stage(_ESCAPE) in flattened(normalizer)
    return marks_spaces and "ByteLevel" not in kinds


def read_recipe(
    normalizer: Stage | None,
    pre_tokenizer: Stage | None,
    decoder: Stage | None,
    normalized: list[str],
) -> Recipe:
    """`normalized` are the added tokens that are looked for between the two first stages."""
    normalizers, stages = flattened(normalizer), flattened(pre_tokenizer)
    forms = Stage("Sequence")
    while normalizers and normalizers[0].type in ("NFC", "NFKC"):
        forms.normalizers.append(normalizers.pop(0))
    known = (rest for some, *rest in _NORMALIZERS if list(map(_stage, some)) == normalizers)
    if not (found := next(known, None)):
        names = ", ".join(stage.type for stage in normalizers)
        raise FormatError(
            f"ray-bpe cannot honour these normalizers as Hugging Face runs them ({names}): open "
            "the tokenizer.model or model.json that it was made from"
        )
    metaspace = stages.pop(0) if stages and stages[0].type == "Metaspace" else None
    if metaspace and metaspace.replacement != _MARK:
        refuse(f"a Metaspace that replaces spaces by {metaspace.replacement!r}")
    prefix = _prefix_of(metaspace)
    if _stage(_DOUBLE) in normalizers and (prefix != "always" or normalized):
        refuse("a Replace that doubles the first `▁`, beside normalized tokens or no Metaspace")
    if _stage(_ESCAPE) not in normalizers and {" ", _MARK} & set("".join(normalized)):
        refuse("a normalized added token that holds a space or `▁`, before Metaspace")
    steps = [WORDS_AT_SPACES] * bool(metaspace and metaspace.split)
    # No space is left, so Gemma's Split at spaces does nothing.
    steps += (_step_of(stage) for stage in stages if stage.pattern != {"String": " "})
    options = msgspec.structs.replace(
        FAMILIES["llama2"],
        add_dummy_prefix=found[0],
        remove_extra_whitespaces=found[1],
        library="huggingface",
        strip=_strip_of(flattened(decoder)),
    )
    return Recipe(tuple(steps), normal_form(forms), options, prefix)


def with_training_options(recipe: Recipe, pieces: list[str], byte_fallback: bool) -> Recipe:
    """The file has none, so the learned pieces must show how an extension is to go on."""
    assert recipe.sentencepiece
    options = msgspec.structs.replace(
        recipe.sentencepiece,
        byte_fallback=byte_fallback,
        split_digits=not any(map(_DIGIT_IN_A_PIECE, pieces)),
        allow_whitespace_only_pieces=_MARK * 2 in pieces and WORDS_AT_SPACES not in recipe.steps,
    )
    return recipe._replace(sentencepiece=options)


def _stage(described: Json) -> Stage:
    return msgspec.convert(described, Stage)


def _prefix_of(metaspace: Stage | None) -> Literal["first", "always"] | None:
    if not metaspace or not metaspace.add_prefix_space or metaspace.prepend_scheme == "never":
        return None
    return "first" if metaspace.prepend_scheme == "first" else "always"


def _strip_of(decoders: list[Stage]) -> Literal["text", "token"] | None:
    if any(stage.type == "Metaspace" and _prefix_of(stage) for stage in decoders):
        return "token"
    return "text" if any(stage.type == "Strip" and stage.start for stage in decoders) else None


def _step_of(stage: Stage) -> str:
    """Any other pattern might tell `▁` from the space that we have in its place."""
    if stage.type == "Digits":
        return next(step for step, alone in _DIGITS.items() if alone == stage.individual_digits)
    pattern = stage.pattern.get("Regex", "")
    if stage.type != "Split" or stage.behavior != "Isolated" or not _LITERALS.fullmatch(pattern):
        refuse(f"this {stage.type} among pre_tokenizers that see `▁`")
    return from_huggingface(token_of(pattern).decode())


def splits_at_symbols(model: Model) -> bool:
    """Say whether user-defined symbols must be found by a Split, and not as added tokens.

    The library would normalise such a token's own text, or else each stretch after one anew.
    """
    options = model.recipe.sentencepiece
    if not (options and options.library == "sentencepiece" and model.added):
        return False
    return _normalizers_of(options) != [_ESCAPE]


def is_added_token(entry: Entry, model: Model) -> bool:
    """A user-defined symbol with a plain space is none either: SentencePiece never finds it."""
    options = model.recipe.sentencepiece
    if entry.special or not (options and options.library == "sentencepiece"):
        return True
    return " " not in entry.content and not splits_at_symbols(model)


def merge_pairs(export: Export) -> Iterator[bytes]:
    """Yield the merges as JSON's `["a","b"],["ab","c"]`, in batches."""
    names = map(msgspec.json.encode, pieces_of(export.model.tokens))
    parts = Strings.of([b"[", b",", b"],", *names])
    for some in batches(export.merges):
        chosen = np.tile(np.array([0, 3, 1, 3, 2], np.int32), (len(some), 1))
        chosen[:, 1::2] += some[:, :2]
        yield parts.concatenate(chosen.ravel())[:-1].tobytes()


def stages_of(export: Export) -> Json:
    model, recipe = export.model, export.model.recipe
    options = recipe.sentencepiece
    assert options
    if model.unused_ids or set(lacking_characters(model)) - model.added.keys():
        raise FormatError("Hugging Face cannot join pieces through unused or missing ones")
    if options.precompiled_charsmap:
        export.warnings.append(
            f"Hugging Face applies {options.normalization_rule_name} in its own way, so with "
            "tokenizer.json a text with combining marks, decomposed Hangul or CR LF may get other "
            "ids than SentencePiece's."
        )
    forms = [{"type": recipe.normalize.upper()}] if recipe.normalize else []
    steps, splits = list(recipe.steps), []
    if recipe.prefix_space or WORDS_AT_SPACES in steps:
        splits.append(_metaspace(recipe.prefix_space or "never", WORDS_AT_SPACES in steps))
    for step in (step for step in steps if step != WORDS_AT_SPACES):
        digits = {"type": "Digits", "individual_digits": _DIGITS.get(step)}
        splits.append(
            digits if step in _DIGITS else _split(piece_of(to_huggingface(step).encode()))
        )
    if splits_at_symbols(model):
        longest_first = sorted(model.added, key=len, reverse=True)
        splits.append(_split("|".join(map(re.escape, longest_first))))
    return {
        "normalizer": {"type": "Sequence", "normalizers": forms + _normalizers_of(options)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
        "decoder": {"type": "Sequence", "decoders": _decoders_of(options)},
    }


def _normalizers_of(options: SentencePiece) -> list[Json]:
    table = base64.b64encode(options.precompiled_charsmap).decode()
    squeezes, is_suffix = options.remove_extra_whitespaces, options.treat_whitespace_as_suffix
    return [
        *[{"type": "Precompiled", "precompiled_charsmap": table}] * bool(table),
        *_SQUEEZE * squeezes,
        _ESCAPE,
        *[_PREPEND] * (options.add_dummy_prefix and not is_suffix),
        *[_TRIM] * squeezes,
        *[_APPEND] * (options.add_dummy_prefix and is_suffix),
    ]


def _decoders_of(options: SentencePiece) -> list[Json]:
    fallback = [{"type": "ByteFallback"}] * options.byte_fallback
    if options.strip == "token":
        return [_metaspace("always", False), *fallback]
    strips = options.add_dummy_prefix or options.remove_extra_whitespaces
    strips = strips if options.library == "sentencepiece" else bool(options.strip)
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return [_replace("String", _MARK, " "), *fallback, {"type": "Fuse"}, *[strip] * strips]


def _metaspace(scheme: str, splits: bool) -> Json:
    return {"type": "Metaspace", "replacement": _MARK, "prepend_scheme": scheme, "split": splits}


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
