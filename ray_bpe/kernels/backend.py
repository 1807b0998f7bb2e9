"""This module compiles a kernel to an object file, which `loader.py` can run in any process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from ray_bpe.kernels.entry import entry_module, numba_type
from ray_bpe.kernels.frontend import translate
from ray_bpe.kernels.signatures import parameters_of


def object_code(function: Callable[..., Any], symbol: str, level: str) -> bytes:
    """Return code for CPUs of this level, whose one public function is the entry, `symbol`."""
    with global_compiler_lock:
        parameters = parameters_of(function)
        kernel = translate(function, tuple(map(numba_type, parameters)))
        module = kernel.library.linked()
        module.link_in(llvm.parse_assembly(str(entry_module(symbol, parameters, kernel))))
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        module.verify()
        _optimise(module, _machine(level))
        _check_self_contained(module, function.__name__)
        return bytes(_machine(level).emit_object(module))


@functools.cache
def _machine(level: str) -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu=level, opt=3, reloc=relocation, jit=True)


def _optimise(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def _check_self_contained(module: Any, name: str) -> None:
    """Numba's helpers and the addresses of Python objects would be wrong in another process."""
    process = ctypes.CDLL(None)
    for value in (*module.functions, *module.global_variables):
        is_external = value.is_declaration and not value.name.startswith("llvm.")
        if value.name.startswith("numba.dynamic") or (
            is_external and not hasattr(process, value.name)
        ):
            raise TypeError(f"the kernel {name} needs {value.name}, which only Numba's runtime has")
