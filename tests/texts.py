"""Text of what scanners and readers get wrong, and how it should divide."""

from itertools import pairwise

from ray_bpe.kernels.strings import Strings
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.syntax import compile_pattern

HARD = [
    *"aabAB  \n\n\r\t\v\f\x1c\0''sdtmlverSL/.,12345",
    *["'ll", "'RE", "   ", "é", "É", "中", "ǅ", "ʰ", "\u0301", "ſ", "हि", "ß", "\ufeff"],
    *["\u00a0", "\u3000", "\x85", "\u2028", "٣", "Ⅳ", "²", "𝐀", "😀", "—", "\U0010ffff"],
]
PATTERNS = {name: preset.steps[0] for name, preset in PRESETS.items() if preset.dialect}
DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
TINY_AYA_DIGITS = r"\d{1,3}(?=(?:\d{3})*\b)"
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"


def hard_text(rng, longest=200, extra=()):
    """A few kinds of characters at a time, so that runs and neighbours of each kind occur."""
    kinds = [*rng.sample(HARD, rng.randint(2, 12)), *extra]
    return "".join(rng.choices(kinds, k=rng.randint(0, longest)))


def expected_pretokens(text, steps):
    """Follow the definition: each step's matches, and what it skips, are pieces."""
    pieces = [text] if text else []
    for step in steps:
        pattern, divided = compile_pattern(step), []
        for piece in pieces:
            edges = {0, len(piece), *(at for m in pattern.finditer(piece) for at in m.span())}
            divided += [piece[start:end] for start, end in pairwise(sorted(edges))]
        pieces = divided
    return pieces


def pretokens(pretokenizer, *documents):
    found = pretokenizer.pretokenize(Strings.of_texts(documents))
    return [pretoken.decode() for pretoken in found.to_list()]


def regex_of(preset):
    (step,) = PRESETS[preset].steps
    return step
