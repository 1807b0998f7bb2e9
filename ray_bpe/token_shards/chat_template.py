"""Laying out a conversation with a chat template, and finding the assistant's text in it.

A template is a stranger's code, so it runs in Jinja's sandbox. It sees what transformers shows it,
but its clock stands still: shards must not depend on the day.
"""

import json
from datetime import datetime
from itertools import pairwise
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ray_bpe.errors import ConfigError
from ray_bpe.token_shards.encoding import ChatTemplate

Message = dict[str, Any]

_EDGE = "\ud800"  # of the assistant's text. Valid text has no surrogate, so none can forge this
_CLOCK = "strftime_now"
_OF_LOOPS = frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem"))
_OF_DICTS = frozenset(dir(dict))
_REASONING = ("reasoning_content", "thinking", "reasoning")


class ChatError(Exception):
    """Its arguments are what is wrong with one conversation, and the remedy."""


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        sources, date = template.sources, template.date
        self._templates = {name: _compiled(source, bool(date)) for name, source in sources.items()}
        self._first, self._eos = template.first_token, template.tokens.get("eos_token", "")
        self._variables = {**_SANDBOX.globals, **template.tokens, "documents": None}
        if date:
            self._variables[_CLOCK] = datetime.fromisoformat(date).strftime

    def parts(self, messages: list[Message], tools: Any) -> list[str]:
        """Return the text in an even number of parts. Every second one is the assistant's."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        template, is_marked = self._templates[name]
        messages = [m if len(m) == 2 and m.get("content") else _usual(m) for m in messages]
        text = self._render(template, messages, tools)
        parts = text.split(_EDGE) if is_marked else self._turns(text, template, messages, tools)
        if len(parts) % 2 == 0:
            raise ChatError("leaves a {% generation %} block open", "mend the chat template")
        if self._first and not "".join(parts).startswith(self._first):
            parts[0] = self._first + parts[0]
        return [*parts, ""]

    def _turns(
        self, text: str, template: jinja2.Template, messages: list[Message], tools: Any
    ) -> list[str]:
        """A turn is what its message adds to the prompt for it, if later ones leave that prompt."""
        edges = [0]
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = self._render(template, messages[:i], tools, is_prompt=True)
            is_last = i + 1 == len(messages)
            answered = text if is_last else self._render(template, messages[: i + 1], tools)
            is_found = text.startswith(prompt) and answered.startswith(prompt)
            end = self._end_of_turn(text, answered, len(prompt)) if is_found else 0
            if not edges[-1] <= len(prompt) < end:
                raise ChatError(
                    "has an assistant's turn that cannot be found in the template's text",
                    "put those turns in {% generation %} blocks of a --chat-template",
                )
            edges += len(prompt), end
        return [text[start:end] for start, end in pairwise([*edges, len(text)])]

    def _end_of_turn(self, text: str, answered: str, start: int) -> int:
        """Return 0 if it is in doubt. `answered` is the text of the conversation up to there."""
        # Some templates end the whole with the EOS.
        for unchanged in answered, answered.removesuffix(self._eos):
            if text.startswith(unchanged):
                return len(unchanged)
        # Others, such as Qwen3's, drop the reasoning of earlier turns. Then the EOS shows the end.
        if not self._eos or answered.count(self._eos, start) != 1:
            return 0
        ending, at = answered[answered.index(self._eos, start) :], text.find(self._eos, start)
        is_last = at == text.rfind(self._eos)  # and so perhaps the end of the whole
        return at + len(ending) if not is_last and text.startswith(ending, at) else 0

    def _render(
        self, template: jinja2.Template, messages: Any, tools: Any, is_prompt: bool = False
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": is_prompt}
        context = Context(_SANDBOX, self._variables | given, None, template.blocks)
        try:
            return "".join(template.root_render_func(context))
        except Exception as error:  # a template can raise any
            raise ChatError(
                f"fails in the chat template ({str(error)!r:.200})", "mend it"
            ) from None


def _compiled(source: str, has_date: bool) -> tuple[jinja2.Template, bool]:
    """Also say whether it marks the assistant's text."""
    try:
        tree = _SANDBOX.parse(source)
        if not has_date and any(name.name == _CLOCK for name in tree.find_all(nodes.Name)):
            raise ConfigError(
                "the chat template reads the date, and the same command must give the same shards "
                "on any day: pass --chat-date YYYY-MM-DD"
            )
        is_marked = any(text.data == _EDGE for text in tree.find_all(nodes.TemplateData))
        return _SANDBOX.from_string(tree), is_marked
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(
            f"the chat template is not valid Jinja at line {error.lineno} ({error.message}): "
            "give another with --chat-template"
        ) from None


def _usual(message: Message) -> Message:
    """A null is no field, as a table cannot leave one out. Reasoning goes by several names."""
    message = {key: value for key, value in message.items() if value is not None}
    for reasoning in (message[key] for key in _REASONING if key in message):
        return {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edge = nodes.Output([nodes.TemplateData(_EDGE)])
        return nodes.Scope([edge, *body, edge]).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The usual look-ups are plain data, and checking them would take most of the time."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_DICTS:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _OF_LOOPS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape the characters of HTML."""
    layout: Any = {"separators": options.get("separators"), "sort_keys": options.get("sort_keys")}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_SANDBOX.filters["tojson"], _SANDBOX.globals["raise_exception"] = _to_json, _raise
