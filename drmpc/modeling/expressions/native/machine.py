"""The processor that code is compiled for, and the compiling."""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from drmpc._shared.cache import Cache

_KEPT_CODES = 256  # Copies of a model, and problems that differ only in bounds or horizon, share their code.
_LANES = {"+avx512f": 8, "+avx": 4}  # Doubles in one register
_LEAST_LANES = 2  # With SSE2 and NEON


class Processor(NamedTuple):
    """A processor, in LLVM's words."""

    triple: str
    name: str
    features: str

    @property
    def lanes(self) -> int:
        """The doubles in one vector register."""
        features = self.features.split(",")
        return max((lanes for feature, lanes in _LANES.items() if feature in features), default=_LEAST_LANES)

    def target(self, *, optimise: bool = True) -> llvm.TargetMachine:
        """Levels of optimisation above the first take longer, and give the same speed."""
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=int(optimise), jit=True)


@cache
def host() -> Processor:
    """What Numba compiles for, so that settings such as NUMBA_CPU_NAME hold for tapes too."""
    from numba.core.registry import cpu_target

    return Processor(*cpu_target.target_context.codegen().magic_tuple())


class MachineCode:
    """Compiled functions. Their `addresses` are valid while this object lives."""

    def __init__(self, assembly: str, names: Sequence[str], *, optimise: bool) -> None:
        # The global context would keep every constant for ever.
        context = llvm.create_context()
        module = llvm.parse_assembly(assembly, context)
        engine = llvm.create_mcjit_compiler(module, host().target(optimise=optimise))
        weakref.finalize(
            self, _dispose, engine, context
        ).atexit = False  # Other threads may run the code till the end.
        engine.finalize_object()
        self.addresses = np.array([engine.get_function_address(name) for name in names], np.int64)


def _dispose(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    """In this order, or LLVM reads freed memory. The garbage collector would take them in any."""
    engine.close()
    context.close()


_codes: Cache[tuple[str, bool], MachineCode] = Cache(_KEPT_CODES)


def compile_assembly(assembly: str, names: Sequence[str], *, optimise: bool) -> MachineCode:
    """The functions of these `names`, which `assembly` defines."""
    return _codes.get((assembly, optimise), lambda: MachineCode(assembly, names, optimise=optimise))
