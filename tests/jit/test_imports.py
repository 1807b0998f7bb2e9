"""What is imported gets compiled, so optional kernels are imported only by those who call them."""

import subprocess
import sys

import pytest

OPTIONAL = [
    "pretokenize.masks",
    "pretokenize.compiler.scanner",
    "pretokenize.normalizer",
    "pretokenize.spacing",
    "pretokenize.pair_scanner",
    "tokenizer.encode_kernels",
]
PROGRAM = """
import sys
from ray_bpe import Tokenizer
from ray_bpe.pretokenize import cuts, patterns, pretokenizer, recipe

def prepare(preset, normalize=None):
    steps = patterns.steps_of(preset)
    cuts.TextCuts(pretokenizer.Pretokenizer(recipe.Recipe(steps, normalize), []))

eval(sys.argv[1])
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("prepare('gpt2')", ["masks"]),
        ("prepare('deepseek3', 'nfc')", ["scanner", "normalizer"]),
        ("Tokenizer.from_merges({}).decode([97])", []),
        ("Tokenizer.from_merges({}, pattern='tekken').encode('a')", ["scanner", "encode_kernels"]),
    ],
)
def test_only_the_kernels_in_use_are_imported(code, expected):
    modules = subprocess.check_output([sys.executable, "-c", PROGRAM, code], text=True).split()
    assert [name.split(".")[-1] for name in OPTIONAL if f"ray_bpe.{name}" in modules] == expected
