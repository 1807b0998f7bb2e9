"""This module makes the model that training starts from, and lists the tokens that follow it.

A vocabulary is laid out as [special tokens] bytes, merges [special and added tokens]. An extension
has the whole old vocabulary in place of the first two parts.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, groupby, islice
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ray_bpe.errors import ConfigError
from ray_bpe.formats.added_tokens import Entry, can_share_id, entries_of, with_entries
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.config import Config
from ray_bpe.settings.vocabulary import RecipeOptions
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Model, byte_tokens

log = logging.getLogger(__name__)

RESERVED = re.compile(r"<\|reserved_\d+\|>")


class Start(NamedTuple):
    base: Model
    last: tuple[Entry, ...]  # they follow the merges, and their ids count from there
    old: Model | None = None  # the tokenizer that is extended

    @property
    def last_ids(self) -> int:
        return len({entry.id for entry in self.last})


def start_of(config: Config) -> Start:
    start = _extending(config) if config.from_tokenizer else _from_nothing(config)
    ordinary = start.base.ordinary_tokens()
    for entry in start.last:
        if entry.special and entry.content.encode() in ordinary:
            raise ConfigError(
                f"the special token {entry.content!r} is a token already: use another"
            )
    # An added token that is an ordinary one already keeps that id, as it does in Hugging Face.
    shared = [e for e in start.last if e.content.encode() in ordinary and can_share_id(e.content)]
    base = with_entries(
        start.base, (entry.at(ordinary[entry.content.encode()]) for entry in shared)
    )
    return Start(base, _closed_up([e for e in start.last if e not in shared]), start.old)


def spare_names(used: set[bytes]) -> Iterator[str]:
    return (name for i in count() if (name := f"<|reserved_{i}|>").encode() not in used)


def _from_nothing(config: Config) -> Start:
    given = config.given_recipe
    like = Model.untrained(Recipe(steps_of("gpt2")))
    if config.like:
        like = _open(config, config.like, overriding=True)
    recipe = Recipe(given.steps or like.recipe.steps, given.normalize or like.recipe.normalize)
    like = _with_roles_special(replace(like, recipe=recipe), config)
    first_ordinary = min(like.ordinary_tokens().values(), default=0)
    entries = [*entries_of(like), *_new_entries(config, like)]
    first: list[Entry] = []
    last: list[Entry] = []
    for entry in entries:
        leads = entry.id < first_ordinary or (config.specials_first and entry.special)
        (first if leads else last).append(entry)
    empty = Model((), (), {}, recipe, config.unit or like.unit, conventions=like.conventions)
    base = with_entries(empty, _closed_up(first))
    tokens = (*base.tokens, *byte_tokens(config.initial_alphabet or "raw"))
    return Start(replace(base, tokens=tokens), tuple(last))


def _extending(config: Config) -> Start:
    old = _open(config, config.from_tokenizer or "")
    name = Location.of(config.from_tokenizer or "", config.input_storage_options)
    if config.initial_alphabet is not None or config.specials_first:
        flag = "--specials-first" if config.specials_first else "--initial-alphabet"
        raise ConfigError(f"{name} has its ids already: drop {flag}")
    if config.unit not in (None, old.unit):
        raise ConfigError(f"{name} has the unit {old.unit!r}: drop --unit")
    if config.primary_vocab_ratio not in (None, 1):
        raise ConfigError("an extension cannot use byte fallback: drop --primary-vocab-ratio")
    size = len(old.tokens)
    if (config.first_new_id or size) < size:
        raise ConfigError(f"{name} uses the ids below {size}: raise --first-new-id to that or more")
    if not (old.specials or config.first_new_id) and (config.vocab_size or config.add):
        log.warning(
            "New tokens take the ids from %d. If the model has special tokens there, as Llama 3 "
            "has its BOS and EOS, give them with --special, or keep their ids free with "
            "--first-new-id.",
            size,
        )
    # With a token for every byte that text can hold, the extension loses none.
    tokens = (*old.tokens, *[b""] * ((config.first_new_id or size) - size), *old.missing_bytes())
    base = _with_roles_special(replace(old, tokens=tokens, unknown_id=None), config)
    return Start(base, tuple(_new_entries(config, base)), old)


def _open(config: Config, url: str, overriding: bool = False) -> Model:
    """With `overriding`, the given recipe need not agree with one that the file stores."""
    location = Location.of(url, config.input_storage_options)
    found, options = locate(location, None), config.options(RecipeOptions)
    # Where a format stores no special tokens, the given ones are its own, and keep their ids.
    are_own = not found.stores(Features.SPECIALS) and (options.special_tokens or options.roles)
    return read_model(
        location,
        pattern=None if overriding and found.stores(Features.PATTERN) else config.given_recipe,
        specials=[*(options.special_tokens or ()), *options.roles.values()] if are_own else None,
        special_ids=options.ids_of_specials,
    )


def _with_roles_special(model: Model, config: Config) -> Model:
    """An added token becomes special when it is asked for as one."""
    asked = {*(config.special_tokens or ()), *config.options(RecipeOptions).roles.values()}
    promoted = (e for e in entries_of(model) if e.content in asked and not e.special)
    return with_entries(model, (msgspec.structs.replace(e, special=True) for e in promoted))


def _new_entries(config: Config, model: Model) -> list[Entry]:
    """List the tokens that are asked for and that the model lacks, with ids that follow its own."""
    specials = config.special_tokens
    if specials is None:
        specials = () if model.specials else (END_OF_TEXT,)
    specials = (*specials, *config.options(RecipeOptions).roles.values())
    if both := {*specials, *model.specials}.intersection(config.added_tokens):
        raise ConfigError(f"{min(both)!r} is a special token, so it cannot be --added too")
    named, normalized = model.named, model.recipe.normalize is not None
    entries = [Entry(content=text) for text in dict.fromkeys(specials)]
    entries += (Entry(content=t, special=False, normalized=normalized) for t in config.added_tokens)
    used = {text.encode() for text in (*named, *specials, *config.added_tokens)}
    entries += (Entry(content=name) for name in islice(spare_names(used), config.reserved))
    new = (entry for entry in entries if entry.content not in named)
    return [entry.at(i) for i, entry in enumerate(new, len(model.tokens))]


def _closed_up(entries: list[Entry]) -> tuple[Entry, ...]:
    """Number the entries from 0 with no gap. Names that share an id still do."""
    groups = groupby(entries, attrgetter("id"))
    return tuple(entry.at(i) for i, (_, group) in enumerate(groups) for entry in group)
