"""Compiles a kernel to an object file, which `loader.py` can run in any process.

Numba turns the Python functions into LLVM IR, and is stopped there. Left alone, it would optimise
each function three times and give it machine code, and then do the same again in each caller. Here
a kernel and all its parts are optimised once, together.
"""

import copy
import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from numba import typeof, types
from numba.core import codegen, compiler, compiler_machinery, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import make_intrinsic_template

from ray_bpe.jit.entry import entry_module, numba_type
from ray_bpe.jit.loader import parameters_of

# Numba's other passes serve what kernels do not use, such as closures and reference counts.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class Library(codegen.AOTCodeLibrary):  # type: ignore[misc]
    """The IR of one function as it was written, and the libraries that it calls."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True

    def linked(self) -> Any:
        """Return a new module with this function and all that it needs."""
        module, libraries = self._final_module.clone(), [self]
        for library in libraries:
            called = library._linking_libraries if isinstance(library, Library) else ()
            libraries += [each for each in dict.fromkeys(called) if each not in libraries]
        for library in libraries[1:]:
            module.link_in(library._get_module_for_linking(), preserve=True)
        return module


class _Codegen(codegen.AOTCPUCodegen):  # type: ignore[misc]
    _library_class = Library


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("kernel")
        for step in _PASSES:
            manager.add_pass(step)
        manager.finalize()
        return [manager]


@functools.cache
def _target() -> Any:
    """Return a copy of Numba's context, so that the user's own Numba code is not affected."""
    cpu_target.target_context.refresh()
    return cpu_target.target_context.subtarget(
        _internal_codegen=_Codegen("ray_bpe"), cached_internal_func={}
    )


@functools.cache
def _typing() -> Any:
    """Return a copy of Numba's typing context that resolves each distinct call once."""
    context = copy.copy(cpu_target.typing_context)
    resolve = context.resolve_function_type
    remembered = functools.cache(lambda function, args: resolve(function, args, {}))
    context.resolve_function_type = lambda function, args, kwargs: (
        resolve(function, args, kwargs) if kwargs else remembered(function, tuple(args))
    )
    return context


@functools.cache
def translate(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return Numba's `CompileResult` for arguments of these types."""
    flags = compiler.Flags()
    flags.nrt, flags.error_model, flags.forceinline = False, "numpy", True
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    pipeline = _Pipeline(_typing(), _target(), None, arguments, None, flags, {})
    return pipeline.compile_extra(function)


@functools.cache
def type_of_intrinsic(define: Callable[..., Any]) -> Any:
    return types.Function(make_intrinsic_template(define, define, define.__name__, kwargs={}))


@functools.cache
def type_of_inline(function: Callable[..., Any]) -> Any:
    """Return the type of an intrinsic that calls the function, translated for its arguments."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def define(_: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        every = signature.parameters.items()
        arguments = (given[name] if name in given else typeof(p.default) for name, p in every)
        result = translate(function, tuple(arguments))

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, args)

        return result.signature, generate

    # Numba matches keywords and defaults against this, less its first parameter.
    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [context, *signature.parameters.values()]
    define.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return type_of_intrinsic(define)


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
