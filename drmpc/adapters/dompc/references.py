"""What a user's functions refer to, found without calling them, so that a branch taken only later counts too."""

import dis
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

from drmpc.adapters.dompc.foreign import is_do_mpc

# Their code reads nothing of the user's but what it is handed.
_LIBRARIES = {
    *sys.stdlib_module_names,
    "casadi",
    "do_mpc",
    "drmpc",
    "jax",
    "numpy",
    "pandas",
    "scipy",
    "torch",
}
_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR")
# With these, any string may name an attribute.
_BY_STRING = {
    "getattr",
    "setattr",
    "attrgetter",
    "vars",
    "__dict__",
}


class References:
    """Follows closures, attributes, and the globals and methods that the code names.

    Attributes:
        objects: All that was reached, by id. Objects of do-mpc and CasADi are not looked into.
        names: Every name and string in it.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.objects: dict[int, object] = {}
        self.names: set[str] = set()
        self._attributes: set[str] = set()
        self._namespaces: list[Mapping[str, object]] = []
        pending = list(roots)
        while pending:
            self._visit(pending)
            pending = [value for value in self._named() if id(value) not in self.objects]

    @property
    def attributes(self) -> set[str]:
        """The names that the code may look up on an object."""
        return self.names if self.names & _BY_STRING else self._attributes

    def _visit(self, pending: list[object]) -> None:
        while pending:
            value = pending.pop()
            if id(value) not in self.objects:
                self.objects[id(value)] = value
                pending += self._parts(value)

    def _named(self) -> Iterator[object]:
        """The members of classes and modules that some code names, or that Python calls by itself."""
        for namespace in self._namespaces:
            for name, value in list(namespace.items()):
                is_special = name.startswith("__") and isinstance(value, FunctionType)
                if name in self.names or is_special:
                    yield value

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, str):
            self.names.add(value)
            return []
        if isinstance(value, FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._namespaces.append(vars(value))
            return []
        if isinstance(value, type):
            self._namespaces += [vars(base) for base in value.__mro__ if not _is_library(base.__module__)]
            return []
        if is_running(value) or _package(type(value).__module__) in ("casadi", "do_mpc"):
            return []
        return [type(value), *gc.get_referents(value)]

    def _parts_of_function(self, function: FunctionType) -> list[object]:
        parts = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
        if _is_library(function.__globals__.get("__name__")):
            return [*parts]
        names: set[str] = set()
        for code in _nested(function.__code__):
            names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
            self._attributes |= {
                step.argval for step in dis.get_instructions(code) if step.opname in _LOOK_UPS
            }
        self.names |= names
        return [*parts, *(function.__globals__[name] for name in names if name in function.__globals__)]


def is_running(value: object) -> bool:
    """Whether it is one of do-mpc's controllers, estimators or simulators, or the log of one."""
    return is_do_mpc(value, "IteratedVariables") or is_do_mpc(value, "Data")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES
