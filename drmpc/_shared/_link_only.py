"""A Numba pipeline for functions that only other compiled functions call.

Numba optimises each function and makes its machine code, and does both again for the copy in each caller. Leaving
the first out halves the time that the solvers take to compile.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    """It keeps a function's assembly for its callers to link."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        return

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> "_Library":
        """Numba asks for it only to `set_env`, in machine code that does not exist here."""
        return self

    def set_env(self, name: str, environment: object) -> None:
        return


class LinkOnly(Compiler):
    def __init__(self, typing: object, target: Any, _: object, *others: object) -> None:
        super().__init__(typing, target, _Library(target.codegen(), "helper"), *others)
