"""Runs the kernels' own tests again in a new process, and fails unless every kernel was called."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

# Each holds some kernels to a plain oracle, without starting another process.
TESTS = [
    "tests/kernels",
    "tests/corpus/test_csv_kernel.py",
    "tests/corpus/test_json_kernel.py",
    "tests/cli/test_streaming.py::test_ids_are_parsed_as_python_splits_them",
    "tests/pretokenize",
    "tests/tokenizer/test_encoder_cache.py",
    "tests/tokenizer/test_merge_table.py",
    "tests/tokenizer/test_pieces.py",
    "tests/tokenizer/test_tokenizer.py",
    "tests/bpe/core/test_rounds.py",
    "tests/bpe/test_parity_rounds.py::test_rounds_equal_the_naive_loop",
    "tests/bpe/test_superwords.py::test_runs_equal_the_naive_stages",
    "tests/evaluation/test_eval.py::test_figures_equal_the_naive_ones",
    "tests/evaluation/test_lines.py::test_eval_lists_them_wherever_the_text_is_cut",
    "tests/jobs/test_prune.py::test_it_equals_the_naive_loop",
    "tests/jobs/test_sentencepiece.py::test_training_equals_sentencepiece",
    "tests/token_shards/test_documents.py::test_plain_documents_come_out_whole_wherever_they_are_cut",
]
# These spend their time in Python, on kernels that the others call too.
SKIPPED = ["generated_steps", "damaged_pattern", "wherever_the_text_is_cut"]


def run_with(settings, then, skipped=()):
    """`settings` are environment variables, and `then` is code to run after the tests."""
    program = f"import kernel_tests; kernel_tests.main({skipped!r})\n{then}"
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | settings | {"PYTHONPATH": path},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def main(skipped):
    from ray_bpe import jit
    from ray_bpe.jit import ahead

    assert "ray_bpe.kernels.strings" not in sys.modules, "its kernels would go unrecorded"
    declare, declared, called = jit.kernel, set(), set()

    def recorded(function):
        name, kernel = f"{function.__module__}.{function.__name__}", declare(function)
        declared.add(name)
        return lambda *args, **kwargs: called.add(name) or kernel(*args, **kwargs)

    jit.kernel = recorded
    ahead.every_kernel()
    chosen = " and ".join(f"not ({words})" for words in (*SKIPPED, *skipped))
    assert pytest.main(["-q", "-x", "-p", "no:cacheprovider", "-k", chosen, *TESTS]) == 0
    assert len(declared) > 40
    assert called == declared, f"add a test of {sorted(declared - called)} to TESTS"
