"""What SentencePiece's training starts from: its options, and the reserved pieces at their ids."""

from dataclasses import replace
from itertools import count
from typing import Any

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.formats.added_tokens import Entry, with_entries
from ray_bpe.pretokenize.character_map import named_map
from ray_bpe.pretokenize.piece_cuts import WORDS_AT_SPACES
from ray_bpe.pretokenize.pieces import BYTE_PIECES
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.fields import check_distinct, settings_of
from ray_bpe.settings.sentencepiece import (
    OF_NORMALIZING,
    OF_RESERVING,
    OPTIONS,
    ROLES,
    SentencePiece,
    parse_items,
)
from ray_bpe.settings.specs import TrainSpec
from ray_bpe.tokenizer.model import Conventions, Model

_OF_OTHER_METHODS = (
    *("unit", "initial_alphabet", "primary_vocab_ratio"),
    *("parity", "superwords_after", "tie_break"),
)


def check_method(spec: TrainSpec) -> None:
    for key in _OF_OTHER_METHODS:
        if getattr(spec, key) != settings_of(TrainSpec)[key].default:
            raise ConfigError(f"{key} does not apply to SentencePiece's BPE: drop it")


def reserved_pieces(spec: TrainSpec, counted: SentencePiece | None) -> Model:
    """Return a model of them alone. The options are a family's, or else those of the counts."""
    if spec.normalize:
        raise ConfigError(
            "SentencePiece normalises in its own way: in place of --normalize, set "
            "--sentencepiece normalization_rule_name"
        )
    family, given = parse_items(spec.sentencepiece)
    options = _with_map(msgspec.structs.replace(family or counted or SentencePiece(), **given))
    placed = {role: i for role in ROLES if (i := getattr(options, f"{role}_id")) >= 0}
    roles = {f"{role}_token": getattr(options, f"{role}_piece") for role in placed}
    if len({*placed.values()}) < len(placed):
        raise ConfigError(f"unk_id, bos_id, eos_id and pad_id must differ: they are {placed}")
    symbols = (*options.control_symbols, *options.user_defined_symbols)
    symbols += BYTE_PIECES * options.byte_fallback
    check_distinct("the piece", (options.unk_piece, *symbols))
    check_distinct("the piece", roles.values())
    ids = dict(zip(roles.values(), placed.values(), strict=True))
    free = (i for i in count() if i not in placed.values())
    ids |= {text: next(free) for text in symbols if text not in ids}
    byte_ids = tuple(ids.pop(name) for name in BYTE_PIECES * options.byte_fallback)
    names = dict(zip(byte_ids, map(str.encode, BYTE_PIECES), strict=False))
    model = Model(
        tuple(names.get(i, b"") for i in range(max(byte_ids, default=-1) + 1)),
        (),
        {},
        Recipe(sentencepiece=options),
        "unicode",
        unknown_id=options.unk_id,
        conventions=Conventions(roles),
        byte_ids=byte_ids,
    )
    is_user_defined = {*options.user_defined_symbols}.__contains__
    entries = (
        Entry(id=i, content=t, special=not is_user_defined(t), normalized=is_user_defined(t))
        for t, i in ids.items()
    )
    return with_entries(model, entries)


def with_given_options(spec: TrainSpec, model: Model, name: object) -> Model:
    """Set the options of `--from` or `--like` that the tokenizer itself leaves open."""
    own = model.recipe.sentencepiece
    if not own:
        raise ConfigError(f"{name} is no model of SentencePiece's: drop --sentencepiece")
    if model.whole_words or model.recipe.steps not in ((), (WORDS_AT_SPACES,)):
        raise ConfigError(
            f"{name} splits text in a way that SentencePiece's training cannot follow: start from "
            "its tokenizer.model"
        )
    family, given = parse_items(spec.sentencepiece)
    wanted: dict[str, Any] = {key: getattr(family, key) for key in OPTIONS if family} | given
    may_normalize = spec.like and own.library == "sentencepiece"
    for key in (*OF_RESERVING, *(() if may_normalize else OF_NORMALIZING)):
        if wanted.get(key, getattr(own, key)) != getattr(own, key):
            remedy = "use --special or --added" if key.endswith("symbols") else "leave it as it is"
            raise ConfigError(f"{name} settles SentencePiece's {key}: {remedy}")
    options = msgspec.structs.replace(own, **wanted)
    if options.normalization_rule_name != own.normalization_rule_name:
        options = _with_map(options)
    return replace(model, recipe=model.recipe._replace(sentencepiece=options))


def without_pieces(model: Model) -> Model:
    """Keep the reserved pieces that come before the others, and the byte pieces, at their ids."""
    first = min(model.ordinary_tokens().values(), default=len(model.tokens))
    kept = {*range(first), *model.byte_ids, model.unknown_id} - {-1}
    size = max((i for i in kept if i is not None), default=-1) + 1
    lacking = [byte for byte, i in enumerate(model.byte_ids) if i < 0]
    tokens = [token if i in kept else b"" for i, token in enumerate(model.tokens[:size])]
    byte_ids = list(model.byte_ids)
    for byte in lacking:
        byte_ids[byte] = len(tokens)
        tokens.append(BYTE_PIECES[byte].encode())
    specials, added = (
        {t: i for t, i in ids.items() if i in kept} for ids in (model.specials, model.added)
    )
    flags = {t: tuple(f for f in some if f != "ordinary") for t, some in model.flags.items()}
    return Model(
        tuple(tokens),
        (),
        specials,
        model.recipe,
        "unicode",
        added=added,
        flags={text: some for text, some in flags.items() if some and text in specials | added},
        unknown_id=model.unknown_id,
        conventions=model.conventions,
        byte_ids=tuple(byte_ids),
    )


def _with_map(options: SentencePiece) -> SentencePiece:
    table = named_map(options.normalization_rule_name)
    return msgspec.structs.replace(options, precompiled_charsmap=table)
