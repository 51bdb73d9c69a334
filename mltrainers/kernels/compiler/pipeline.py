"""A Numba pipeline for functions that only kernels call. It halves the compile time.

Numba optimizes each function and emits its machine code, then repeats both steps in every
transitive caller. Here a function remains unoptimized LLVM IR until a kernel links it.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn

from llvmlite.binding import ModuleRef
from numba import types
from numba.core.codegen import CodeLibrary, JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import CompilerBase, DefaultPassBuilder, StateDict
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import InlineClosureLikes

from mltrainers.kernels.compiler.worker import raise_if_exiting


class _LinkOnlyLibrary(JITCodeLibrary):
    """The IR of one function. Callees are recorded, not linked, so a kernel links each once."""

    def __init__(self, codegen: JITCPUCodegen, name: str) -> None:
        super().__init__(codegen, name)
        # An ordered set: each callee follows a caller, or the linker would drop it as unused.
        self.callees: dict[CodeLibrary, None] = {}

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees[library] = None

    def _optimize_functions(self, module: ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=True, analysis_only=False)
class _LinkOnlyLowering(NativeLowering):
    _name = "link_only_lowering"

    def run_pass(self, state: StateDict) -> bool:
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        super().run_pass(state)
        # Callers look a function up by its entry point, which may be any unique built-in method.
        state["cr"] = lowered = state["cr"]._replace(cfunc=state.library.__sizeof__)
        libraries = [state.library, *state.library.callees]
        state.targetctx.insert_user_function(lowered.cfunc, lowered.fndesc, libraries)
        return True


class _LinkOnlyCompiler(CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        self.state.flags.no_rewrites = True  # Rewrites apply only to array expressions.
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_LinkOnlyLowering if pass_class is NativeLowering else pass_class, description)
            for pass_class, description in pipeline.passes
            if pass_class is not InlineClosureLikes
        ]
        pipeline.finalize()
        return [pipeline]


class LinkOnlyDispatcher(CPUDispatcher):
    """The dispatcher of a function that has no machine code of its own."""

    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        super().__init__(function, targetoptions=dict(options), pipeline_class=_LinkOnlyCompiler)

    def get_call_template(
        self, args: tuple[types.Type, ...], kws: Mapping[str, types.Type]
    ) -> tuple[object, ...]:
        raise_if_exiting()  # Numba unwinds from here as it does after a typing error.
        # LLVM folds constants after inlining, so literals need no specialization.
        return super().get_call_template(tuple(types.unliteral(arg) for arg in args), kws)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self.__name__} is an @inline function: only kernels can call it.")
