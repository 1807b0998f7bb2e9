"""The kernels' own tests again, with bounds checks on and for a CPU with no vector extensions."""

import os
import subprocess
import sys

from helpers import ROOT


def test_kernels_pass_with_bounds_checks_on_a_generic_cpu():
    files = [
        "tests/corpus/test_json_kernel.py",
        "tests/kernels/test_utf8.py",
        "tests/pretokenize",
        "tests/bpe/core/test_rounds.py",
        "tests/tokenizer/test_encoder_cache.py",
        "tests/tokenizer/test_merge_table.py",
        "tests/tokenizer/test_tokenizer.py",
    ]
    probe = (
        "import numpy as np, pytest, sys; from ray_bpe.kernels.strings import Strings\n"
        "with pytest.raises(IndexError): Strings.of([b'a']).concatenate(np.array([9], np.int32))\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", probe, "-q", "-x", "-p", "no:cacheprovider", *files],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
