r"""A pattern respelled for other regex engines, which read the same characters otherwise.

We match as Python's `regex` does; Hugging Face follows Oniguruma, and tiktoken uses fancy-regex. To
Oniguruma `x{1,3}+` repeats `x{1,3}`, `$` is any line's end and `\w` has other members. A pattern is
therefore parsed and written anew, and a construct that is not known to agree is refused by name.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NoReturn

import regex

from ray_bpe.errors import FormatError
from ray_bpe.pretokenize.compiler import parser
from ray_bpe.pretokenize.compiler.choices import Choices
from ray_bpe.pretokenize.compiler.parser import Anchor, Character, Flags, Group, Node, Repeat, Set
from ray_bpe.pretokenize.compiler.references import check_references, groups_in, name_of
from ray_bpe.pretokenize.patterns import PRESETS, preset_name, usual_spellings
from ray_bpe.pretokenize.syntax import V0, V1
from ray_bpe.settings.vocabulary import SUPERWORDS_REGEX

# tokenizers 1.0 takes Llama 3's pattern with these digit branches for the original, and groups
# digits in threes. A group around the branch hides the likeness.
_LLAMA_LOOKALIKE = regex.compile(
    r"(?<=\|)\\p\{N\}(?:\{1,2\}|\+)(?=" + regex.escape(r"| ?[^\s\p{L}\p{N}]+[\r\n]*|") + ")"
)
_CATEGORY = regex.compile(r"L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cfo]?")
_SHARED_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
_PYTHON_WORD = _SHARED_WORD + r"\u200c\u200d"
_ONIGURUMA_WORD = _SHARED_WORD + "²³¹¼½¾"  # within a set, its `\w` lacks these six
_PYTHON_ANCHORS = {"^": r"\A", r"\A": r"\A", "$": r"(?=\n?\z)", r"\Z": r"\z", r"\z": r"\z"}
_ONIGURUMA_ANCHORS = {r"\A": r"\A", "$": r"(?![^\n])", r"\z": r"\Z"}
_SHARED_OPENINGS = ("", "(", "(?:", "(?i:", "(?>", *parser.LOOKAHEADS, *parser.LOOKBEHINDS)
# Engines fold case alike for plain ASCII, but for the Turkish i and letters that have a ligature.
_CASELESS = regex.compile(r"(?i)(?!.*(?:i|s[st]|f[fl]))(?:['a-z|]|\[[a-z]+\](?![^|]))+")
_MISREAD_BY_TIKTOKEN = ("$", r"\Z", r"\<", r"\>", "[", "&&", "~~", r"\g", V0, V1)


def to_huggingface(pattern: str) -> str:
    if name := preset_name(pattern):
        pattern = PRESETS[name].steps[0].replace("{1,3}+", "{1,3}")
    return _LLAMA_LOOKALIKE.sub(r"(?:\g<0>)", _Translation(pattern, from_python=True).text)


def from_huggingface(pattern: str) -> str:
    """The spelling of a preset's step gives that step. DeepSeek's has its newlines unescaped."""
    if step := _preset_steps().get(pattern.replace("\r\n", r"\r\n")):
        return step
    translated = _Translation(pattern, from_python=False).text
    return usual_spellings((translated,))[0]


@functools.cache
def _preset_steps() -> dict[str, str]:
    return {to_huggingface(step): step for preset in PRESETS.values() for step in preset.steps}


def are_alike(pattern: str, other: str | None) -> bool:
    """Say whether `other` is `pattern`, as given or as it comes back from a `tokenizer.json`."""
    if name := preset_name(pattern):
        return name == preset_name(other)
    try:
        return other == pattern or other == from_huggingface(to_huggingface(pattern))
    except FormatError:
        return False


def check_matches_everything(pattern: str | None) -> None:
    """Refuse a pattern that skips text, for formats whose libraries keep only its matches."""
    if pattern is None:
        raise FormatError("the model has no pattern, and this format's readers need one")
    if (character := skipped_character(pattern)) is not None:
        # Superwords are made of the text that their pattern skips, so it must stay as it is.
        other = "" if pattern == SUPERWORDS_REGEX else ", or make the pattern match all text"
        raise FormatError(
            f"the pattern may skip text, such as {character!r}, which readers of such files would "
            f"drop: use tokenizer.json, whose readers keep it{other}"
        )


def check_for_tiktoken(pattern: str | None) -> None:
    check_matches_everything(pattern)
    if pattern and not preset_name(pattern):
        for construct in _Translation(pattern, from_python=True).rewritten:
            if construct in _MISREAD_BY_TIKTOKEN:
                raise FormatError(f"tiktoken reads `{construct}` in the pattern in another way")


@functools.lru_cache(maxsize=8)
def skipped_character(pattern: str) -> str | None:
    """Return a character at which the pattern may not match. None proves that it skips no text."""
    if preset_name(pattern):
        return None
    _Translation(pattern, from_python=True)  # no proof holds for an engine that reads it otherwise
    with contextlib.suppress(parser.UnsupportedError):
        return Choices(pattern).skipped_character()
    # The whole is too large to compile, but the branches that are a plain run may still cover all.
    tree, sets = parser.parse_step(pattern)
    runs = "|".join(branch[0].text for branch in tree.branches if _is_run(branch))
    with _refusing_by_name():
        return Choices((V1 if sets.nests else V0) + runs).skipped_character()


def _is_run(branch: tuple[Node, ...]) -> bool:
    nodes = [node.body if isinstance(node, Repeat) else node for node in branch]
    return len(nodes) == 1 and isinstance(nodes[0], Character | Set)


def _refuse(construct: str) -> NoReturn:
    raise FormatError(f"the pattern has {construct!r}, on which regex engines do not agree")


@contextlib.contextmanager
def _refusing_by_name() -> Iterator[None]:
    try:
        yield
    except parser.UnsupportedError as what:
        raise FormatError(f"the pattern has {what}, on which regex engines do not agree") from None


class _Translation:
    """From Python's dialect to one that the other two share, or back from Oniguruma's."""

    def __init__(self, pattern: str, *, from_python: bool) -> None:
        self._from_python = from_python
        self._word = _PYTHON_WORD if from_python else _ONIGURUMA_WORD
        with _refusing_by_name():
            if from_python:
                tree, _ = parser.parse_step(pattern)
            else:
                tree = parser.parse(pattern, parser.ONIGURUMA_SETS)
            check_references(tree)
        self._has_names = any(map(name_of, groups_in(tree)))
        # The constructs that needed another spelling.
        self.rewritten = [version for version in (V0, V1) if pattern.startswith(version)]
        self.text = self._group(tree, after_digit=False)
        only_places = all(parser.is_place(node) for branch in tree.branches for node in branch)
        if parser.may_be_empty(tree) and not (only_places and all(tree.branches)):
            raise FormatError(
                "the pattern can match empty text, after which regex engines go on differently"
            )

    def _node(self, node: Node, after_digit: bool) -> str:
        if isinstance(node, Group):
            return self._group(node, after_digit)
        if isinstance(node, Repeat):
            return self._repeat(node)
        if isinstance(node, Set):
            return self._set(node)
        if isinstance(node, Anchor):
            return self._anchor(node.text, after_digit)
        if isinstance(node, parser.Reference):
            return self._reference(node)
        if isinstance(node, Flags) or node.text == "{":
            _refuse(node.text)
        if node.text in (r"\w", r"\W"):
            return f"[{self._word}]" if node.text == r"\w" else f"[^{self._word}]"
        return self._character(node.text)

    def _reference(self, node: parser.Reference) -> str:
        """To Oniguruma `\\g` calls a group, and beside named groups there are no numbers."""
        is_number, is_call = node.group.isdigit(), node.text.startswith(r"\g")
        if (is_number and self._has_names) or (is_call and not self._from_python):
            _refuse(node.text)
        self.rewritten += [r"\g"] * is_call
        return rf"\k<{node.group}>"

    def _anchor(self, text: str, after_digit: bool) -> str:
        if text == r"\b" and after_digit:  # as in the patterns that group digits from the right
            return f"(?![{self._word}])"
        anchors = _PYTHON_ANCHORS if self._from_python else _ONIGURUMA_ANCHORS
        self.rewritten.append(text)
        return anchors.get(text) or _refuse(text)

    def _branch(self, nodes: tuple[Node, ...], after_digit: bool) -> str:
        texts: list[str] = []
        for node in nodes:
            if node.text == "$" and texts[-1:] == [r"\s++"]:  # the text's end, in every dialect
                texts.append(r"(?!\S)" if self._from_python else "$")
            else:
                texts.append(self._node(node, after_digit))
            after_digit = _takes_only_digits(node) and (
                after_digit or not parser.may_be_empty(node)
            )
        return "".join(texts)

    def _group(self, group: Group, after_digit: bool) -> str:
        opening = group.opening
        if name := name_of(group):
            opening = f"(?<{name}>"
        elif opening not in _SHARED_OPENINGS:
            _refuse(opening)
        body = "|".join(self._branch(branch, after_digit) for branch in group.branches)
        if opening == "(?i:" and not _CASELESS.fullmatch(body):
            _refuse(group.text)
        if opening in parser.LOOKBEHINDS and not all(
            len(branch) == 1 and isinstance(branch[0], Character | Set) for branch in group.branches
        ):
            _refuse(group.text)
        return f"{opening}{body})" if opening else body

    def _repeat(self, repeat: Repeat) -> str:
        times, mode, counted = repeat.times, repeat.mode, repeat.times.startswith("{")
        is_lazy_count = counted and "," not in times and mode == "?"
        if parser.may_be_empty(repeat.body) or times == "{,}" or is_lazy_count:
            _refuse(repeat.text)
        repeated = self._node(repeat.body, after_digit=False) + times.replace("{,", "{0,")
        if counted and mode == "+":
            return f"(?>{repeated})" if self._from_python else f"(?:{repeated})+"
        return repeated + mode

    def _set(self, node: Set) -> str:
        """Nested sets and `&&` mean the same to all. No other operator does."""
        texts, no_operators = [], "&~" if self._from_python else "|~"
        padded = (None, *node.members, None)
        for before, member, after in zip(padded, node.members, padded[2:], strict=False):
            if isinstance(member, Set):
                texts.append(self._set(member))
            elif _is_disputed(before, member, after):
                _refuse(node.text)
            elif member == before and member in no_operators:
                self.rewritten.append(member * 2)
                texts.append("\\" + member)
            else:
                texts.append(self._character(member))
        return f"[{'^' * node.negated}{''.join(texts)}]"

    def _character(self, token: str) -> str:
        """Translate a literal or an escape, in a set or outside."""
        if token == r"\w":
            return _PYTHON_WORD if self._from_python else _SHARED_WORD
        if token in ("[", r"\<", r"\>"):
            self.rewritten.append(token)
            return r"\[" if token == "[" else token[1]
        if token[0] != "\\" or regex.fullmatch(r"\\([ -/:-@\[-`{-~]|[sSdDtnrfv])", token):
            return token
        # Oniguruma knows a property only with braces.
        is_property = token[1] in "pP" and (self._from_python or token.endswith("}"))
        if is_property and _is_shared_property(name := token[2:].strip("{}")):
            return f"{token[:2]}{{{name}}}"
        # To Oniguruma, \x80 and above are single bytes of UTF-8.
        codes = r"x(\w\w)|U(\w{8})" if self._from_python else r"x([0-7]\w)"
        if code := regex.fullmatch(rf"\\(?|u(\w{{4}})|x\{{(\w+)\}}|{codes})", token):
            if not regex.fullmatch(r"(?i)0*+(?!d[89a-f]..$)(10|[\da-f])?[\da-f]{0,4}", code[1]):
                _refuse(token)
            point = int(code[1], 16)
            return chr(point) if point > 0xFFFF else f"\\u{point:04x}"
        _refuse(token)


def _takes_only_digits(node: Node) -> bool:
    if isinstance(node, Repeat):
        return _takes_only_digits(node.body)
    if isinstance(node, Group):
        return all(_takes_only_digits(inner) for branch in node.branches for inner in branch)
    return node.text in (r"\d", r"\p{Nd}", "[0-9]")


def _is_disputed(before: str | Set | None, member: str, after: str | Set | None) -> bool:
    """Say whether engines differ on this member of a set. None is the set's start or end."""
    if member == "-" and before and after:
        return any(end in ("-", "&&") or parser.is_class(end) for end in (before, after))
    if member == "&&":
        return "&" in (before, after)
    is_stray_operator = member == after == "&" and before in (None, "-")
    return is_stray_operator or member in ("]", "--", "||", "~~") or member.startswith("[:")


def _is_shared_property(name: str) -> bool:
    """Categories and scripts are shared. Engines define names such as `Punct` differently."""
    if name == "Alphabetic" or _CATEGORY.fullmatch(name):
        return True
    try:
        regex.compile(rf"\p{{Script={name}}}")
    except regex.error:
        return False
    return name.isalpha()
