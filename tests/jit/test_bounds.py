"""No kernel indexes outside an array, or needs a CPU with vector extensions."""

import kernel_tests

CHECKS_ARE_ON = """
import numpy as np, pytest
from ray_bpe.kernels.strings import Strings
with pytest.raises(IndexError):
    Strings.of([b"a"]).concatenate(np.int32([9]))
"""


def test_every_kernel_passes_with_bounds_checks_on_a_generic_cpu():
    kernel_tests.run_with({"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}, CHECKS_ARE_ON)
