"""What a run of `tokenize` is to write, as far as that is known before any text is read."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from ray_bpe.corpus.files import no_fields_error
from ray_bpe.corpus.sources import Listed
from ray_bpe.corpus.splits import Split, make_splits, segments_of
from ray_bpe.counts.mix import weighting
from ray_bpe.errors import ConfigError, did_you_mean
from ray_bpe.formats.foreign import ForeignModel
from ray_bpe.formats.found import read_text
from ray_bpe.logs import plural
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.settings.specs import TokenizeSpec
from ray_bpe.storage import versioned
from ray_bpe.storage.credentials import redact
from ray_bpe.storage.location import Location
from ray_bpe.token_shards import parts
from ray_bpe.token_shards.documents import Rules
from ray_bpe.token_shards.encoding import ChatTemplate
from ray_bpe.token_shards.folder import TokenizerRecord
from ray_bpe.token_shards.layouts import LAYOUTS, MOST_INDEXED_TOKENS, Packing
from ray_bpe.token_shards.scatter import Order
from ray_bpe.token_shards.worker import Task
from ray_bpe.tokenizer.model import END_OF_TEXT, Model

_DEFAULT_SPLITS = 16
_SMALLEST_DEFAULT_SHARD, _LARGEST_DEFAULT_SHARD = 16_000_000, 256_000_000
_SMALLEST_SPLIT = 64_000
# How models name these two kinds of token.
_ENDS_A_TEXT = re.compile(r"end.?of.?(text|sentence)|^</s>$|^\Weos\W$", re.IGNORECASE).search
_ENDS_A_TURN = re.compile(r"im_end|eot|turn|^<\|end\|>$", re.IGNORECASE).search
_ON_THE_HUB = re.compile(r"hf://(?!datasets/|spaces/)([^/@]+/[^/@]+)(?:/(?:[^/]+\.json)?)?")
_FIELDS_OF_VERSION_1 = 4  # of `Rules` and of `Packing`


class Plan:
    def __init__(self, spec: TokenizeSpec, model: Model, sources: Sequence[Listed]) -> None:
        assert spec.layout and spec.tokenizer
        _check_has_fields(sources, spec.keep)
        _check_has_tokens(model, spec)
        self.spec, self.sources = spec, [source for source, _, _ in sources]
        self.tokenizer = TokenizerRecord.of(redact(spec.tokenizer), model)
        self.bos = _bos_token(model, spec.bos_token) if spec.add_bos else None
        self.eos = None if spec.no_eos or spec.chat_field else _eos_token(model, spec.eos_token)
        self.rules = self._rules(model)
        usual_size = _default_shard_size(sources)
        self.packing = self._packing(model, size := spec.shard_size or usual_size)
        is_shuffled = spec.shuffle or bool(spec.total_tokens)
        in_parts = "int32" if spec.chat_field else self.packing.id_type
        self.order = Order(spec.seed, is_shuffled, spec.validation or 0, in_parts)
        needs_all = is_shuffled or spec.validation or spec.is_mixed or self.packing.cuts_documents
        self.is_even = bool(spec.even_shards or needs_all)
        fingerprint = partial(_fingerprint, self._settings(), self.rules, model.missing_bytes())
        split_size = max(min(size, usual_size) if self.is_even else size, _SMALLEST_SPLIT)
        least_size = 0 if self.is_even else self.packing.least_fraction * split_size
        self.tasks = _tasks(sources, split_size, least_size, fingerprint)
        mix = weighting(self.sources, spec.temperature) if spec.is_mixed else None
        beyond_splits = [mix, spec.total_tokens] if self.is_even else []
        self.fingerprint = versioned.fingerprint(
            [t.fingerprint for t in self.tasks], *beyond_splits
        )

    def _rules(self, model: Model) -> Rules:
        spec, chat = self.spec, None
        bos_id, eos_id = (model.named[token] if token else None for token in (self.bos, self.eos))
        if spec.chat_field:
            chat = _chat_template(spec, model, self.bos)
        elif spec.layout == "nanogpt":  # it has one token between documents, which goes first
            bos_id, eos_id = eos_id if bos_id is None else bos_id, None
        extras = bos_id, chat, spec.provenance, bool(spec.validation)
        return Rules(model, eos_id, spec.match_specials, spec.keep, *extras)

    def _packing(self, model: Model, size: int) -> Packing:
        spec = self.spec
        assert spec.layout
        id_type = LAYOUTS[spec.layout].id_type(len(model.tokens), spec.id_bits)
        most_tokens = size // id_type.itemsize
        if spec.layout == "nanogpt":
            most_tokens = min(most_tokens, MOST_INDEXED_TOKENS)
        name = spec.tokenizer_name or (_loadable_name(spec) if spec.layout == "datatrove" else "")
        padding = model.roles.get("pad_token") or self.eos or model.roles.get("eos_token", "")
        rows = spec.pack, model.named.get(padding, 0) if spec.pack else 0
        extras = bool(spec.chat_field), spec.provenance, *rows
        return Packing(spec.layout, id_type.name, most_tokens, name, *extras)

    def _settings(self) -> str:
        """What earlier releases lacked counts only where it is used."""
        model, old = self.rules.model, _FIELDS_OF_VERSION_1
        newer: list[Any] = [*self.rules[old:], *self.packing[old:]]
        is_used = self.rules.bos_id is not None or any(newer)
        order = self.order if self.order.is_shuffled or self.order.validation else ()
        return versioned.fingerprint(
            self.tokenizer.digest,
            Pretokenizer(model.recipe, model.added_tokens()).stored_settings(),
            self.rules[1:old],
            self.packing[:old],
            *(newer if is_used else ()),
            *((parts.VERSION, order) if self.is_even else ()),
        )


def _chat_template(spec: TokenizeSpec, model: Model, bos: str | None) -> ChatTemplate:
    from ray_bpe.token_shards.chat_template import Renderer  # which loads Jinja

    if isinstance(model, ForeignModel):
        raise ConfigError(
            f"{model.name} is run by its own library, so the assistant's tokens cannot be marked: "
            "render the chats to a field, and pass that as --text-field with --match-specials"
        )
    stored = model.conventions.chat_templates
    sources = {name: source for name, source in stored.items() if name in ("default", "tool_use")}
    if spec.chat_template:
        file = Location.of(spec.chat_template, spec.input_storage_options)
        sources = {"default": read_text(file)}
    if "default" not in sources:
        raise ConfigError("the tokenizer has no chat template: give one with --chat-template")
    eos = spec.eos_token and _eos_token(model, spec.eos_token)
    given = {"bos_token": spec.bos_token, "eos_token": eos}
    tokens = model.roles | {role: token for role, token in given.items() if token}
    Renderer(template := ChatTemplate(sources, tokens, bos or "", spec.chat_date))  # a check
    return template


def _loadable_name(spec: TokenizeSpec) -> str:
    """nanotron gives the name to `AutoTokenizer`, which takes a folder or a model on the hub."""
    given = spec.tokenizer or ""
    if on_the_hub := _ON_THE_HUB.fullmatch(given):
        return on_the_hub[1]
    location = Location.of(given, spec.input_storage_options)
    if not location.is_local:
        raise ConfigError(
            f".ds.metadata must name a tokenizer that AutoTokenizer loads, and {redact(given)} is "
            "none: pass --tokenizer-name with its folder where you train, or its name on the hub"
        )
    if location.is_folder():
        return location.path if "://" in given else given
    return location.parent.path if (location.parent / "tokenizer.json").exists() else given


def _bos_token(model: Model, given: str | None) -> str:
    if (token := given or model.roles.get("bos_token")) is None:
        raise ConfigError("the tokenizer names no BOS for --add-bos: name it with --bos-token")
    return token


def _eos_token(model: Model, given: str | None) -> str:
    """By default it is the one that the tokenizer's folder names, where Megatron looks too."""
    token, named = given or model.roles.get("eos_token"), model.named
    if token is None:
        count = plural(len(model.specials), "special token")
        raise ConfigError(
            f"the tokenizer has {count}, and names no EOS: name the token that ends a document "
            "with --eos-token, or pass --no-eos"
        )
    if token not in named:
        remedy = did_you_mean(token, named) if named else "give it with --special too"
        raise ConfigError(f"the tokenizer has no special token {token!r}; {remedy}")
    chats = "".join(model.conventions.chat_templates.values())
    ends_turns = _ENDS_A_TURN(token) or token in chats or "eos_token" in chats
    rival = next((t for t in model.specials if _ENDS_A_TEXT(t) and named[t] != named[token]), None)
    if rival and ends_turns and not given and token != END_OF_TEXT:
        raise ConfigError(
            f"the tokenizer's EOS, {token!r}, ends the turns of a chat, and it has {rival!r} too: "
            "name the one that ends a document with --eos-token"
        )
    return token


def _check_has_tokens(model: Model, spec: TokenizeSpec) -> None:
    if lacking := {*spec.added_tokens, spec.bos_token} - {*model.named, None}:
        raise ConfigError(
            f"the tokenizer lacks {min(map(str, lacking))!r}, and only train adds tokens: remove "
            "it from added_tokens or bos_token"
        )


def _check_has_fields(sources: Sequence[Listed], keep: Sequence[str]) -> None:
    plain = (file for source in sources for file in source.files if file.format == "text")
    if keep and (file := next(plain, None)):
        raise no_fields_error("--keep", file)


def _default_shard_size(sources: Sequence[Listed]) -> int:
    """Smaller for a small corpus, so that several workers can share it."""
    size = sum(file.size for source in sources for file in source.files) // _DEFAULT_SPLITS
    return min(max(size, _SMALLEST_DEFAULT_SHARD), _LARGEST_DEFAULT_SHARD)


def _tasks(
    sources: Sequence[Listed], size: int, least: float, fingerprint: Callable[[str, Split], str]
) -> list[Task]:
    # With no bound on its names, a split does not depend on where the corpus lies.
    splits = [
        (source.name, split)
        for source, files, reading in sources
        for split in _without_small(
            make_splits(segments_of(files, reading, size), reading, size, math.inf), least
        )
    ]
    digits = max(5, len(str(len(splits))))
    return [
        Task(split, number, f"{number:0{digits}}", source, fingerprint(source, split))
        for number, (source, split) in enumerate(splits)
    ]


def _without_small(splits: list[Split], least: float) -> list[Split]:
    """Join each to the next, or the last to the one before."""
    kept = list[Split]()
    for split in splits:
        is_due = bool(kept) and kept[-1].stored_bytes < least
        kept.append(_joined(kept.pop(), split) if is_due else split)
    if len(kept) > 1 and kept[-1].stored_bytes < least:
        kept[-2:] = [_joined(*kept[-2:])]
    return kept


def _joined(earlier: Split, later: Split) -> Split:
    """Two segments of one file become one."""
    (*before, last), (first, *after) = earlier.segments, later.segments
    middle = [last._replace(end=first.end)] if first.start else [last, first]
    return later._replace(segments=(*before, *middle, *after))


def _fingerprint(
    settings: str, rules: Rules, missing: list[bytes], source: str, split: Split
) -> str:
    """What earlier releases lacked or did otherwise counts only where it can change the ids."""
    segments = [
        (*file.version, file.format, file.compression, start, end)
        for file, start, end, *_ in split.segments
    ]
    reading, model = dict(vars(split.reading)), rules.model
    separator, newer = reading.pop("separator"), list[object]()
    del reading["dataset_split"]
    if split.reading.one_split:
        newer.append(split.reading.one_split)
    is_plain = any(segment.file.may_be_plain for segment in split.segments)
    if is_plain and (separator or rules.match_specials or END_OF_TEXT not in model.specials):
        newer.append(separator)
    if reading["on_invalid"] == ("replace" if model.unknown_id is None else "skip"):
        newer += missing
    in_order = msgspec.defstruct("Reading", list(reading))(**reading)
    return versioned.fingerprint(settings, source, in_order, segments, *newer)
