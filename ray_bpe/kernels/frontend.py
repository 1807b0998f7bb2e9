"""This module has Numba turn Python functions into LLVM IR, and stops it there.

Left alone, Numba optimises each function three times and gives it machine code, and then does the
same again in each caller. Here a kernel and all its parts are optimised once, together.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from numba import typeof, types
from numba.core import codegen, compiler, compiler_machinery, typed_passes, untyped_passes
from numba.core.registry import cpu_target
from numba.core.typing.templates import make_intrinsic_template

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
    """This holds the IR of one function as it was written, and the libraries that it calls."""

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
