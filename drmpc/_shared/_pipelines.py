"""Numba's pipeline without the work that it would do twice or for nothing.

Numba optimises each function and makes its machine code, and does both again for the copy in each caller. Leaving
the first out halves the time that the solvers take to compile.
"""

from typing import Any

from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, Flags


class _EntryLibrary(JITCodeLibrary):
    """It optimises a function once, together with all that it calls, and not alone before that."""

    _linking_libraries: list[Any]

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def finalize(self) -> None:
        self._linking_libraries = _callers_first(self._linking_libraries)
        super().finalize()


class _HelperLibrary(_EntryLibrary):
    """It keeps a function's assembly for its callers to link, which optimise it and make its machine code."""

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> "_HelperLibrary":
        """Numba asks for it only to `set_env`, in machine code that does not exist here."""
        return self

    def set_env(self, name: str, environment: object) -> None:
        return


def _callers_first(libraries: list[Any]) -> list[Any]:
    """With all that the helpers among them call. The linker drops a function that nothing has called yet."""
    callees_first: dict[Any, None] = {}

    def visit(library: Any) -> None:
        if library not in callees_first:
            for callee in library._linking_libraries if isinstance(library, _HelperLibrary) else ():
                visit(callee)
            callees_first[library] = None

    for library in libraries:
        visit(library)
    return list(reversed(callees_first))


class _Flags(Flags):
    """Numba compares them for each overload that it tries of each operator. Here that takes no time."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Flags) and self._values == other._values


class _Lean(Compiler):
    def compile_extra(self, function: object) -> object:
        self.state.flags = _Flags(self.state.flags)
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        # Nothing that is compiled here has a closure, and the annotated source would only fill the memory.
        idle: set[type] = {untyped_passes.InlineClosureLikes, typed_passes.AnnotateTypes}
        if not self.state.flags.nrt:
            # With no arrays made, there are no array expressions to fuse and no references to release.
            idle |= {typed_passes.NopythonRewrites, typed_passes.IRLegalization}
        pipeline.passes = [(step, name) for step, name in pipeline.passes if step not in idle]
        pipeline.finalize()
        return [pipeline]


class Entry(_Lean):
    """For a function that Python calls."""

    def __init__(self, typing: object, target: Any, _: object, *others: object) -> None:
        library = _EntryLibrary(target.codegen(), "entry")
        library.enable_object_caching()
        super().__init__(typing, target, library, *others)


class LinkOnly(_Lean):
    """For a function that only compiled functions call."""

    def __init__(self, typing: object, target: Any, _: object, *others: object) -> None:
        super().__init__(typing, target, _HelperLibrary(target.codegen(), "helper"), *others)
