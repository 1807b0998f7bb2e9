"""SentencePiece's `tokenizer.model`, and the list of its pieces in `tokenizer.vocab`.

Its control symbols and the unknown piece are our special tokens, and its user-defined symbols are
our added ones. The file has scores and no merges.
"""

from typing import Any

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from ray_bpe.errors import FormatError
from ray_bpe.formats import sentencepiece_proto as proto
from ray_bpe.formats.added_tokens import as_piece, numbered, with_entries
from ray_bpe.formats.export import Export
from ray_bpe.formats.found import ONLY_BY_LIBRARY, Found, Given
from ray_bpe.formats.huggingface_config import read_config
from ray_bpe.formats.table import FORMATS
from ray_bpe.formats.vocabulary import UNUSED, is_unused
from ray_bpe.pretokenize.character_map import CharacterMap
from ray_bpe.pretokenize.pieces import BYTE_PIECES, pieces_of, token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.sentencepiece import OPTIONS, ROLES, SentencePiece
from ray_bpe.tokenizer.model import Conventions, Model
from ray_bpe.tokenizer.scored import merged_by_score

MODEL_NAME, VOCAB_NAME = FORMATS["sentencepiece"].files
_OF_NORMALIZER = ("precompiled_charsmap", "add_dummy_prefix", "remove_extra_whitespaces")
# A file's limit on sentences is not taken over, since only a user may ask to drop text.
_OF_TRAINER = [k for k in proto.TRAINER_FIELDS if k in OPTIONS and k != "max_sentence_length"]
_LONGEST_SENTENCE = 1 << 30
_APART = (proto.UNKNOWN, proto.CONTROL, proto.USER_DEFINED, proto.BYTE)


def render(export: Export) -> dict[str, bytes]:
    model, options = export.model, export.model.recipe.sentencepiece
    if not options:
        raise FormatError("the tokenizer merges bytes, and SentencePiece's must be trained as such")
    if options.library != "sentencepiece":
        raise FormatError(
            "the tokenizer follows a tokenizer.json, whose ids are not always SentencePiece's: "
            "start from its tokenizer.model"
        )
    kinds = dict.fromkeys(model.unused_ids, proto.UNUSED) | dict.fromkeys(
        model.byte_ids, proto.BYTE
    )
    for entry in export.entries:
        if entry.id in kinds or entry.flags != as_piece(entry, model).flags:
            raise FormatError(f"SentencePiece cannot hold {entry.content!r} with its id or flags")
        kinds[entry.id] = proto.CONTROL if entry.special else proto.USER_DEFINED
    kinds[model.unknown_id or 0] = proto.UNKNOWN
    file, texts, scores = proto.ModelProto(), pieces_of(model.tokens), model.all_scores().tolist()
    for i in model.ids_apart():
        texts[i] = model.tokens[i].decode()
    for i in (i for i, token in enumerate(model.tokens) if not token):
        texts[i], kinds[i] = UNUSED % i, proto.UNUSED
    for i, (text, score) in enumerate(zip(texts, scores, strict=True)):
        file.pieces.add(piece=text.encode(), score=score, type=kinds.get(i))
    lines = map("%s\t%g\n".__mod__, zip(texts, scores, strict=True))
    _describe(file, model, options)
    return {MODEL_NAME: file.SerializeToString(), VOCAB_NAME: "".join(lines).encode()}


def _describe(file: Any, model: Model, options: SentencePiece) -> None:
    trainer = {key: getattr(options, key) for key in _OF_TRAINER}
    named, unknown = model.named, model.tokens[model.unknown_id or 0].decode()
    roles = model.roles | {"unk_token": unknown}
    for role in ROLES:
        text = roles.get(f"{role}_token", "")
        trainer[f"{role}_id"] = named.get(text, -1)
        trainer[f"{role}_piece"] = text or trainer[f"{role}_piece"]
    trainer |= {"model_type": proto.BPE, "vocab_size": len(model.tokens)}
    trainer["max_sentence_length"] = options.max_sentence_length or _LONGEST_SENTENCE
    normalizer = {key: getattr(options, key) for key in _OF_NORMALIZER}
    normalizer["name"] = options.normalization_rule_name
    file.MergeFrom(proto.ModelProto(trainer_spec=trainer, normalizer_spec=normalizer))


def read(found: Found, given: Given) -> Model:
    try:
        file = proto.ModelProto.FromString(found.file.read())
        pieces = [(piece.piece.decode(), piece.type, piece.score) for piece in file.pieces]
    except (DecodeError, UnicodeDecodeError):
        raise FormatError("it is damaged, or is no model of SentencePiece's") from None
    options = _options_in(file)
    ids = {text: i for i, (text, _, _) in enumerate(pieces)}
    unknown = [i for i, (_, kind, _) in enumerate(pieces) if kind == proto.UNKNOWN]
    if len(ids) < len(pieces) or "" in ids or len(unknown) != 1:
        raise FormatError("it has an empty or repeated piece, or not exactly one for unknown text")
    tokens = [text.encode() if kind in _APART else token_of(text) for text, kind, _ in pieces]
    specials, added, unused = dict[str, int](), dict[str, int](), []
    for i, (text, kind, _) in enumerate(pieces):
        if kind in (proto.UNKNOWN, proto.CONTROL, proto.USER_DEFINED):
            (added if kind == proto.USER_DEFINED else specials)[text] = i
        elif kind == proto.UNUSED and is_unused(text):
            tokens[i] = b""
        elif kind == proto.UNUSED:
            unused.append(i)
    placed = (role for role in ROLES if getattr(options, f"{role}_id") >= 0)
    roles = {f"{role}_token": getattr(options, f"{role}_piece") for role in placed}
    roles["unk_token"] = pieces[unknown[0]][0]
    model = Model(
        tuple(tokens),
        (),
        specials,
        Recipe(sentencepiece=options),
        "unicode",
        added=added,
        flags=dict.fromkeys(added, ("normalized",)),
        unknown_id=unknown[0],
        conventions=Conventions({r: t for r, t in roles.items() if t in specials or t in added}),
        byte_ids=tuple(ids.get(name, -1) for name in BYTE_PIECES * options.byte_fallback),
        scores=tuple(np.nan_to_num(np.array([p[2] for p in pieces], np.float32)).tolist()),
        unused_ids=tuple(unused),
    )
    if found.file.name == MODEL_NAME:
        config = read_config(found.file)
        further = numbered([e for e in config.entries() if e.content not in ids], ids, found)
        model = config.applied_to(with_entries(model, (as_piece(e, model) for e in further)))
    return merged_by_score(model)


def is_foreign(data: bytes) -> bool:
    """Say whether this is a whole model that only its library can run."""
    try:
        return bool(_foreign_feature(proto.ModelProto.FromString(data)))
    except DecodeError:
        return False


def _foreign_feature(file: Any) -> str | None:
    if not file.HasField("normalizer_spec"):
        return None
    if (kind := file.trainer_spec.model_type) != proto.BPE:
        return f"holds a {proto.MODEL_TYPES.get(kind, 'unknown')} model, not a BPE"
    if file.denormalizer_spec.precompiled_charsmap or not file.normalizer_spec.escape_whitespaces:
        return "has a denormaliser, or spaces that are not escaped"
    return None


def _options_in(file: Any) -> SentencePiece:
    trainer, normalizer = file.trainer_spec, file.normalizer_spec
    if not file.HasField("trainer_spec") or not file.HasField("normalizer_spec"):
        raise FormatError("it is cut short: its settings, which follow the pieces, are missing")
    if feature := _foreign_feature(file):
        raise FormatError(f"it {feature}: {ONLY_BY_LIBRARY}")
    values = {key: getattr(trainer, key) for key in _OF_TRAINER}
    values |= {key: list(values[key]) for key in ("control_symbols", "user_defined_symbols")}
    values |= {key: getattr(normalizer, key) for key in _OF_NORMALIZER}
    values["character_coverage"] = float(str(np.float32(trainer.character_coverage)))
    CharacterMap.of(table := normalizer.precompiled_charsmap)
    values["normalization_rule_name"] = normalizer.name if table else "identity"
    return msgspec.convert(values, SentencePiece)
