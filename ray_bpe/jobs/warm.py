"""This module runs `ray-bpe warm`: it fills the cache with every kernel and the presets' tables."""

import logging

from ray_bpe.errors import ConfigError, StorageError
from ray_bpe.jit import cache
from ray_bpe.jit.ahead import every_kernel, start_compiling
from ray_bpe.jit.compile_pool import COMPILE_POOL
from ray_bpe.jit.kernel_code import all_levels
from ray_bpe.logs import plural
from ray_bpe.pretokenize.patterns import PRESETS
from ray_bpe.pretokenize.pretokenizer import Pretokenizer
from ray_bpe.pretokenize.recipe import Recipe

log = logging.getLogger(__name__)


def run_warm() -> None:
    folder, kernels, levels = cache.named_folder(), every_kernel(), all_levels()
    if cache.writable_folder() != folder:
        raise ConfigError(
            f"{folder} cannot be written: set {cache.FOLDER_VARIABLE} to a folder that can"
        )
    start_compiling(kernels, levels)
    for preset in PRESETS.values():
        Pretokenizer(Recipe(preset.steps), ())
    COMPILE_POOL.finish()
    for kernel in kernels:
        for level in levels:
            kernel.code(level)  # mends a damaged entry, and raises what a builder failed with
            if not cache.has(kernel.entry_name(level)):
                raise StorageError(f"{folder} did not keep {kernel.name}: check its free space")
    log.info("%s holds %s for %s.", folder, plural(len(kernels), "kernel"), ", ".join(levels))
