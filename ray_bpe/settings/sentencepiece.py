"""SentencePiece's options under its own names, and the families that set several at once."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.limits import MAX_VOCAB_SIZE

MAP_NAMES = ("nmt_nfkc", "nfkc", "nmt_nfkc_cf", "nfkc_cf")
ROLES = ("unk", "bos", "eos", "pad")
_Text = Annotated[str, Meta(min_length=1)]
_IdOrNone = Annotated[int, Meta(ge=-1, lt=MAX_VOCAB_SIZE)]


class SentencePiece(msgspec.Struct, frozen=True, omit_defaults=True):
    """How text is prepared for a model of pieces, and how such a model is trained."""

    normalization_rule_name: str = "nmt_nfkc"
    add_dummy_prefix: bool = True
    remove_extra_whitespaces: bool = True
    treat_whitespace_as_suffix: bool = False
    sentence: Literal["line", "document"] = "line"  # the only option that is not SentencePiece's
    max_sentence_length: Annotated[int, Meta(ge=10, le=1 << 30)] | None = None
    pretokenization_delimiter: str = ""
    split_by_unicode_script: bool = True
    split_by_number: bool = True
    split_by_whitespace: bool = True
    split_digits: bool = False
    allow_whitespace_only_pieces: bool = False
    max_sentencepiece_length: Annotated[int, Meta(ge=1, le=512)] = 16
    character_coverage: Annotated[float, Meta(ge=0.98, le=1)] = 0.9995
    required_chars: str = ""
    hard_vocab_limit: bool = False
    byte_fallback: bool = False
    control_symbols: tuple[_Text, ...] = ()
    user_defined_symbols: tuple[_Text, ...] = ()
    unk_id: Annotated[int, Meta(ge=0, lt=MAX_VOCAB_SIZE)] = 0
    bos_id: _IdOrNone = 1
    eos_id: _IdOrNone = 2
    pad_id: _IdOrNone = -1
    unk_piece: _Text = "<unk>"
    bos_piece: _Text = "<s>"
    eos_piece: _Text = "</s>"
    pad_piece: _Text = "<pad>"
    unk_surface: str = " \u2047 "
    # The rest comes from files, and is no option.
    precompiled_charsmap: bytes = b""
    library: Literal["sentencepiece", "huggingface"] = "sentencepiece"  # whose ids it gives
    # What Hugging Face's decoder drops: the text's first space, or all those of its first token.
    strip: Literal["text", "token"] | None = None


_FIELDS = {field.name: field.type for field in msgspec.structs.fields(SentencePiece)}
OPTIONS = tuple(_FIELDS)[: list(_FIELDS).index("precompiled_charsmap")]
OF_NORMALIZING, OF_COUNTING = OPTIONS[:4], OPTIONS[: OPTIONS.index("max_sentencepiece_length")]
OF_RESERVING = OPTIONS[OPTIONS.index("byte_fallback") : OPTIONS.index("unk_surface")]

_LLAMA_2 = SentencePiece(
    normalization_rule_name="identity",
    remove_extra_whitespaces=False,
    split_digits=True,
    allow_whitespace_only_pieces=True,
    character_coverage=0.99995,
    byte_fallback=True,
)
_RUNS = tuple(c * n for c in "\n▁\t" for n in range(1, 32) if c * n != "▁")
FAMILIES = {
    "default": SentencePiece(),
    "llama2": _LLAMA_2,
    "gemma": msgspec.structs.replace(
        _LLAMA_2,
        add_dummy_prefix=False,
        user_defined_symbols=_RUNS,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        bos_piece="<bos>",
        eos_piece="<eos>",
    ),
}

_NO_SAMPLING = "all the text is used: to sample it, give its source max_bytes"
_OF_UNIGRAM = "it does not apply to BPE"
# Each is refused, unless it has the value that says what we do anyway.
_NOT_FOLLOWED: dict[str, tuple[str | None, str]] = {
    "model_type": ("bpe", "only BPE is trained"),
    "input": (None, "name the files as inputs"),
    "input_format": ("text", "to weight text, give its source a weight"),
    "model_prefix": (None, "use --output"),
    "vocab_size": (None, "use --vocab-size"),
    "num_threads": (None, "use --workers"),
    "minloglevel": (None, "leave it out"),
    "input_sentence_size": ("0", _NO_SAMPLING),
    "shuffle_input_sentence": (None, _NO_SAMPLING),
    "train_extremely_large_corpus": (None, "a corpus of any size needs no option"),
    "auto_character_coverage": ("false", "set character_coverage"),
    "normalization_rule_tsv": ("", "take the rules from a model that has them, with --like"),
    "denormalization_rule_tsv": ("", "leave it out"),
    "escape_whitespaces": ("true", "training needs it"),
    "vocabulary_output_piece_score": ("true", "tokenizer.vocab always has the scores"),
    "self_test_sample_size": ("0", "leave it out"),
    "accept_language": (None, "leave it out"),
    "use_all_vocab": ("false", _OF_UNIGRAM),
    "seed_sentencepiece_size": (None, _OF_UNIGRAM),
    "seed_sentencepieces_file": (None, _OF_UNIGRAM),
    "shrinking_factor": (None, _OF_UNIGRAM),
    "num_sub_iterations": (None, _OF_UNIGRAM),
    "enable_differential_privacy": ("false", "leave it out"),
    "differential_privacy_noise_level": ("0", "leave it out"),
    "differential_privacy_clipping_threshold": ("0", "leave it out"),
}


def as_items(value: Any) -> Iterator[Any]:
    """Spell the mappings of a config file or of Python as the flag's items."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(item, Mapping):
            yield item
            continue
        for key, given in item.items():
            if isinstance(given, list | tuple):
                csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(given)
                given = line.getvalue().removesuffix("\r\n")
            if given is not None:
                yield given if key == "family" else f"{key}={given}"


def parse_items(items: Iterable[str]) -> tuple[SentencePiece | None, dict[str, Any]]:
    """Return the family that is named, if any, and the options that are set."""
    family, options = None, dict[str, Any]()
    for item in items:
        key, is_option, text = item.partition("=")
        if not is_option:
            if item not in FAMILIES:
                raise ConfigError(
                    f"sentencepiece: {item!r} is neither KEY=VALUE nor a family; "
                    + did_you_mean(item, FAMILIES)
                )
            if family:
                raise ConfigError("sentencepiece names two families: keep one")
            family = FAMILIES[item]
        elif key in options:
            raise ConfigError(f"sentencepiece sets {key} twice: keep one")
        elif key in OPTIONS:
            options[key] = _parsed(key, text)
        elif key not in _NOT_FOLLOWED:
            raise ConfigError(f"sentencepiece has no option {key!r}; {did_you_mean(key, OPTIONS)}")
        elif text.lower() != _NOT_FOLLOWED[key][0]:
            raise ConfigError(f"SentencePiece's {item} is not followed: {_NOT_FOLLOWED[key][1]}")
    return family, options


def _parsed(key: str, text: str) -> Any:
    if key == "normalization_rule_name" and text not in (names := ("identity", *MAP_NAMES)):
        raise ConfigError(f"{key}: {text!r} is unknown; {did_you_mean(text, names)}")
    try:
        value = next(csv.reader([text]), []) if key.endswith("_symbols") else text
        return msgspec.convert(value, _FIELDS[key], strict=False)
    except (msgspec.ValidationError, csv.Error) as error:
        raise ConfigError(f"sentencepiece: {key} cannot be {text!r}: {error}") from None
