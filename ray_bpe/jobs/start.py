"""The model that training starts from, with its roles and templates, and the tokens that follow it.

A vocabulary is laid out as [special tokens] bytes, merges [special and added tokens]. An extension
has the whole old vocabulary in place of the first two parts. SentencePiece's has its reserved
pieces there, between whose ids the learned ones fill any gap.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, dropwhile, groupby, islice
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ray_bpe.counts.store import read_index
from ray_bpe.errors import ConfigError
from ray_bpe.formats.added_tokens import (
    Entry,
    as_piece,
    can_share_id,
    entries_of,
    made_special,
    with_entries,
)
from ray_bpe.formats.reading import locate, read_model
from ray_bpe.formats.table import Features
from ray_bpe.jobs import start_pieces
from ray_bpe.pretokenize.patterns import steps_of
from ray_bpe.pretokenize.pieces import token_of
from ray_bpe.pretokenize.recipe import Recipe
from ray_bpe.settings.sentencepiece import parse_items
from ray_bpe.settings.specs import TrainSpec
from ray_bpe.storage.location import Location
from ray_bpe.tokenizer.model import END_OF_TEXT, Conventions, Model, Slot, Template, byte_tokens

RESERVED = re.compile(r"<\|reserved_\d+\|>")


class Start(NamedTuple):
    base: Model
    last: tuple[Entry, ...]  # they follow the merges, and their ids count from there
    old: Model | None = None  # the tokenizer that is extended

    @property
    def last_ids(self) -> int:
        return len({entry.id for entry in self.last})


def start_of(spec: TrainSpec) -> Start:
    start = _extending(spec) if spec.from_tokenizer else _from_nothing(spec)
    if start.base.recipe.sentencepiece:
        start_pieces.check_method(spec)
    return _settled(start)


def edited(model: Model, spec: TrainSpec) -> Model:
    """Give it the tokens, roles and templates that an extension would, and learn nothing."""
    model = made_special(model, _asked_for(spec))
    base, last, _ = _settled(Start(model, tuple(_new_entries(spec, model))))
    model = with_entries(base, (entry.at(len(base.tokens) + entry.id) for entry in last))
    return replace(model, conventions=conventions_of(spec, base))


def _settled(start: Start) -> Start:
    ordinary = start.base.ordinary_tokens()
    if start.base.recipe.sentencepiece:
        if twice := [entry.content for entry in start.last if token_of(entry.content) in ordinary]:
            raise ConfigError(f"{twice[0]!r} is a piece already: leave it out")
        return start
    for entry in start.last:
        if entry.special and entry.content.encode() in ordinary:
            raise ConfigError(
                f"the special token {entry.content!r} is a token already: use another"
            )
    # An added token that is an ordinary one already keeps that id, as it does in Hugging Face.
    shared = [e for e in start.last if e.content.encode() in ordinary and can_share_id(e.content)]
    base = with_entries(start.base, (e.at(ordinary[e.content.encode()]) for e in shared))
    return Start(base, _closed_up([e for e in start.last if e not in shared]), start.old)


def spare_names(used: set[bytes]) -> Iterator[str]:
    return (name for i in count() if (name := f"<|reserved_{i}|>").encode() not in used)


def padded(model: Model, multiple: int | None) -> Model:
    """Fill it up with spare special tokens."""
    if not (lacking := -len(model.tokens) % (multiple or 1)):
        return model
    used = {*model.tokens, *map(str.encode, model.named)}
    return model.with_specials(islice(spare_names(used), lacking))


def _from_nothing(spec: TrainSpec) -> Start:
    given = Recipe.given_in(spec)
    counted = None if given.steps else _recipe_of_counts(spec)
    like = Model.untrained(counted or Recipe(steps_of("gpt2")))
    if spec.like:
        like = _open(spec, spec.like, overriding=True)
    if spec.sentencepiece or (like.recipe.sentencepiece and not given.steps):
        return _of_pieces(spec, like)
    recipe = Recipe(given.steps or like.recipe.steps, given.normalize or like.recipe.normalize)
    if given.prefix_space or (like.recipe.prefix_space and not like.recipe.sentencepiece):
        recipe = recipe._replace(prefix_space="always")
    like = made_special(replace(like, recipe=recipe), _asked_for(spec))
    first_ordinary = min(like.ordinary_tokens().values(), default=0)
    entries = [*entries_of(like), *_new_entries(spec, like)]
    first: list[Entry] = []
    last: list[Entry] = []
    for entry in entries:
        leads = entry.id < first_ordinary or (spec.specials_first and entry.special)
        (first if leads else last).append(entry)
    empty = Model((), (), {}, recipe, spec.unit or like.unit, conventions=like.conventions)
    base = with_entries(empty, _closed_up(first))
    tokens = (*base.tokens, *byte_tokens(spec.initial_alphabet or "raw"))
    return Start(replace(base, tokens=tokens), tuple(last))


def _of_pieces(spec: TrainSpec, like: Model) -> Start:
    """With a family's name, `like` gives only its further tokens and its conventions."""
    if spec.add_prefix_space:
        raise ConfigError("SentencePiece calls it add_dummy_prefix: drop --add-prefix-space")
    family, _ = parse_items(spec.sentencepiece)
    like = made_special(like, _asked_for(spec))
    if spec.like and like.recipe.sentencepiece and not (family or spec.normalize):
        name = Location.of(spec.like, spec.input_storage_options)
        base = start_pieces.without_pieces(start_pieces.with_given_options(spec, like, name))
    else:
        base = start_pieces.reserved_pieces(spec, like.recipe.sentencepiece)
        roles = base.conventions.roles | like.conventions.roles
        base = replace(base, conventions=msgspec.structs.replace(like.conventions, roles=roles))
    base = made_special(base, _asked_for(spec))
    further = [as_piece(e, base) for e in entries_of(like) if e.content not in base.named]
    ahead = with_entries(base, (e.at(i) for i, e in enumerate(further, len(base.tokens))))
    entries = [*further, *_new_entries(spec, ahead)]
    first = [entry for entry in entries if entry.special and spec.specials_first]
    base = with_entries(base, (entry.at(i) for i, entry in enumerate(first, len(base.tokens))))
    last = (entry for entry in entries if entry.content not in base.named)
    return Start(base, tuple(entry.at(i) for i, entry in enumerate(last)))


def _recipe_of_counts(spec: TrainSpec) -> Recipe | None:
    """A user's table has none. Counts that disagree with the first are refused later."""
    places = (Location.of(url, spec.input_storage_options) for url in spec.counts)
    sources = (source for at in places if at.is_folder() for source in read_index(at) or ())
    return next((Recipe.of_counts(source.settings) for source in sources), None)


def _extending(spec: TrainSpec) -> Start:
    old = _open(spec, spec.from_tokenizer or "")
    name = Location.of(spec.from_tokenizer or "", spec.input_storage_options)
    if spec.initial_alphabet is not None or spec.specials_first:
        flag = "--specials-first" if spec.specials_first else "--initial-alphabet"
        raise ConfigError(f"{name} has its ids already: drop {flag}")
    if spec.unit not in (None, old.unit):
        raise ConfigError(f"{name} has the unit {old.unit!r}: drop --unit")
    if spec.primary_vocab_ratio not in (None, 1):
        raise ConfigError("an extension cannot use byte fallback: drop --primary-vocab-ratio")
    if spec.sentencepiece or old.recipe.sentencepiece:
        old = start_pieces.with_given_options(spec, old, name)
    size = len(old.tokens)
    if (spec.first_new_id or size) < size:
        raise ConfigError(f"{name} uses the ids below {size}: raise --first-new-id to that or more")
    if not (old.specials or spec.first_new_id) and (spec.vocab_size or spec.add):
        _check_has_no_specials(name, size)
    # With a token for every byte that text can hold, the extension loses none.
    tokens = (*old.tokens, *[b""] * ((spec.first_new_id or size) - size), *old.missing_bytes())
    unknown_id = old.unknown_id if old.recipe.sentencepiece else None
    base = made_special(replace(old, tokens=tokens, unknown_id=unknown_id), _asked_for(spec))
    return Start(base, _closed_up(_new_entries(spec, base)), old)


def _check_has_no_specials(old: Location, size: int) -> None:
    """Only a file that would list them shows that its model has none."""
    if not locate(old, None).stores(Features.ADDED):
        raise ConfigError(
            f"{old} stores no special tokens, so new tokens could take their ids: give them with "
            f"--special-id, or pass --first-new-id with the model's vocab_size ({size} if it has "
            "none)"
        )


def _open(spec: TrainSpec, url: str, overriding: bool = False) -> Model:
    """With `overriding`, the given recipe need not agree with one that the file stores."""
    location = Location.of(url, spec.input_storage_options)
    found = locate(location, None)
    # Where a format stores no special tokens, the given ones are its own, and keep their ids.
    # A token for padding alone is likelier to be new than to be the model's first.
    names_some = spec.special_tokens or spec.bos_token or spec.eos_token
    are_own = names_some and not found.stores(Features.SPECIALS)
    return read_model(
        location,
        pattern=None if overriding and found.stores(Features.PATTERN) else Recipe.given_in(spec),
        specials=_asked_for(spec) if are_own else None,
        special_ids=spec.ids_of_specials,
    )


def _asked_for(spec: TrainSpec) -> list[str]:
    return [*(spec.special_tokens or ()), *spec.roles.values()]


def _new_entries(spec: TrainSpec, model: Model) -> list[Entry]:
    """List the tokens that are asked for and that the model lacks, with ids that follow its own."""
    specials = spec.special_tokens
    if specials is None:
        specials = () if model.specials else (END_OF_TEXT,)
    specials = (*specials, *spec.roles.values())
    if both := {*specials, *model.specials}.intersection(spec.added_tokens):
        raise ConfigError(f"{min(both)!r} is a special token, so it cannot be --added too")
    named, normalized = model.named, model.recipe.normalize is not None
    entries = [Entry(content=text) for text in dict.fromkeys(specials)]
    entries += (Entry(content=t, special=False, normalized=normalized) for t in spec.added_tokens)
    used = {text.encode() for text in (*named, *specials, *spec.added_tokens)}
    entries += (Entry(content=name) for name in islice(spare_names(used), spec.reserved))
    entries = [as_piece(entry, model) for entry in entries]
    new = (entry for entry in entries if entry.content not in named)
    return [entry.at(i) for i, entry in enumerate(new, len(model.tokens))]


def _closed_up(entries: list[Entry]) -> tuple[Entry, ...]:
    """Number the entries from 0 with no gap. Names that share an id still do."""
    groups = groupby(entries, attrgetter("id"))
    return tuple(entry.at(i) for i, (_, group) in enumerate(groups) for entry in group)


def conventions_of(spec: TrainSpec, base: Model) -> Conventions:
    old = base.conventions
    given = spec.roles
    roles = old.roles | given
    if given.get("eos_token") == END_OF_TEXT:
        del roles["eos_token"]  # it goes without saying
    template = old.template and _following_roles(old.template, old.roles, given)
    if spec.add_bos:
        if "bos_token" not in roles or roles["bos_token"] not in (*base.named, *given.values()):
            raise ConfigError("--add-bos needs a special token to add: name it with --bos-token")
        template = _starting_with(roles["bos_token"], template)
    chat_templates = old.chat_templates
    if spec.chat_template:
        from ray_bpe.formats.chat_templates import read_chat_template  # Jinja is slow to import

        file = Location.of(spec.chat_template, spec.input_storage_options)
        chat_templates = chat_templates | {"default": read_chat_template(file)}
    return Conventions(roles, template, chat_templates, old.settings)


def _following_roles(template: Template, old: dict[str, str], given: dict[str, str]) -> Template:
    """Add the tokens that now have the roles. One token may have had both, so its place decides."""

    def updated(slots: tuple[Slot, ...]) -> Iterator[Slot]:
        roles = ["bos_token", "eos_token"]
        for slot in slots:
            roles = ["eos_token", "bos_token"] if slot.text else roles
            role = next((r for r in roles if slot.token and old.get(r) == slot.token), "")
            yield msgspec.structs.replace(slot, token=given.get(role, slot.token))

    return Template(tuple(updated(template.single)), tuple(updated(template.pair)))


def _starting_with(token: str, old: Template | None) -> Template:
    """The token replaces whatever an old template has before the first text."""
    if old is None:
        return Template.starting_with(token)
    single, pair = (
        (Slot(token), *dropwhile(lambda slot: slot.token, slots))
        for slots in (old.single, old.pair)
    )
    return Template(single, pair)
