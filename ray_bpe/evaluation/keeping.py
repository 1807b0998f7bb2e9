"""What pruning spares whatever the corpus, and the list of what it took.

A chat model is prompted with the text of its template, which an ordinary corpus may never hold.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import jinja2

from ray_bpe.evaluation.quoting import quoted, readings
from ray_bpe.evaluation.usage import Usage
from ray_bpe.formats.chat_templates import chat_environment, without_generation_tags
from ray_bpe.kernels.strings import Strings
from ray_bpe.tokenizer.encoder import Encoder
from ray_bpe.tokenizer.model import Model, text_of

REMOVED_FILE = "removed_tokens.tsv"
_ROLES = ("system", "user", "assistant", "tool")
_TURNS = [{"role": role, "content": "a"} for role in ("system", *["user", "assistant"] * 2)]
_TOOL = {"type": "function", "function": {"name": "a", "description": "a", "parameters": {}}}
_CALL = {"type": "function", "id": "a" * 9, "function": {"name": "a", "arguments": {"a": "a"}}}
_USE = [
    {**_TURNS[2], "tool_calls": [_CALL]},
    {"role": "tool", "content": "a", "tool_call_id": "a" * 9},
]
_CHATS: list[dict[str, Any]] = [
    {"messages": _TURNS},
    {"messages": _TURNS[1:]},
    {"messages": _TURNS[1:2], "add_generation_prompt": True},
    {"messages": [_TURNS[1], *_USE], "tools": [_TOOL], "add_generation_prompt": True},
]


def ids_to_keep(model: Model, listed: str) -> set[int]:
    """Each line of `listed` is a token, or else text that must be encoded as before."""
    wanted = {data for line in listed.split("\n") for data in readings(line, model)}
    ordinary = model.ordinary_tokens() if listed else {}
    ids = {ordinary[data] for data in wanted & ordinary.keys()}
    texts = [text for data in wanted - ordinary.keys() if (text := text_of(data))]
    for template in model.conventions.chat_templates.values():
        texts += _texts_of(without_generation_tags(template), model.roles)
    if texts:
        ids.update(Encoder(model, warns=False).encode(Strings.of_texts(texts)).tolist())
    if texts and model.recipe.sentencepiece:  # within a prompt, a text gets no dummy space
        within = Encoder(replace(model, specials={}, added=model.named), warns=False)
        for text in texts:
            ids.update(within.encode(Strings.of_text(text), continues=True).tolist())
    return ids


def _texts_of(template: str, roles: dict[str, str]) -> Iterator[str]:
    """Its literals cover every branch, and some chats show the tokens that span two literals."""
    yield from _ROLES
    environment = chat_environment()
    try:
        tree = environment.parse(template)
    except jinja2.TemplateSyntaxError:
        yield template
        return
    yield from (node.data for node in tree.find_all(jinja2.nodes.TemplateData))
    constants = (node.value for node in tree.find_all(jinja2.nodes.Const))
    yield from (
        value.encode(errors="ignore").decode() for value in constants if isinstance(value, str)
    )
    for chat in _CHATS:
        with contextlib.suppress(Exception):  # a template may refuse a chat, in any way
            yield environment.from_string(template).render(**roles, **chat).encode().decode()


def render_removed(model: Model, removed: Iterable[int], formed: Usage) -> bytes:
    """The rows go by id, which puts first what the tokenizer's own corpus needed most."""
    uses, documents = formed.frequencies, formed.document_frequencies
    rows = (f"{quoted(model.tokens[i])}\t{i}\t{uses[i]}\t{documents[i]}\n" for i in sorted(removed))
    return "".join(chain(["token\told_id\tuses\tdocuments\n"], rows)).encode()
