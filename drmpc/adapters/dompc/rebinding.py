"""Copies of a user's functions in which the MPC, and each part of it that runs, is that of a stand-in."""

import io
from types import CellType, FunctionType
from typing import TYPE_CHECKING, NoReturn

import casadi as ca
import cloudpickle

from drmpc.adapters.dompc.isolation import TimeFunction, twin
from drmpc.adapters.dompc.references import is_running
from drmpc.adapters.dompc.stand_in import STRUCTURES
from drmpc.adapters.pickling import Relinker

if TYPE_CHECKING:
    from do_mpc.controller import MPC

Functions = dict[str, TimeFunction]
_TEMPLATE_KEYS = (["_tvp"], ["_p"])


def running_parts(mpc: "MPC") -> dict[str, object]:
    """The objects that `make_step` changes, by name."""
    return {"mpc": mpc, "data": mpc.data} | {name: vars(mpc)[name] for name in STRUCTURES}


def _parts(mpc: "MPC") -> dict[str, object]:
    return running_parts(mpc) | {"model": mpc.model}


class Elsewhere:
    """Takes the place of a simulator, an estimator or another controller, which no episode advances."""

    def __init__(self, kind: str, settings: object) -> None:
        self._kind = kind
        self.settings = settings

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"it reads {name!r} of a {vars(self).get('_kind')}, which only your own loop advances"
        )

    def __getitem__(self, key: object) -> NoReturn:
        self.__getattr__(str(key))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, functions: Functions, mpc: "MPC", with_templates: bool) -> None:
        super().__init__(file)
        self._names = {id(part): name for name, part in _parts(mpc).items()}
        self._with_templates = with_templates
        own = [function for function in functions.values() if isinstance(function, FunctionType)]
        self._modules = {id(function.__globals__) for function in own}

    def persistent_id(self, value: object) -> str | None:
        if not self._with_templates and _is_template(value):
            return "template"
        return self._names.get(id(value))

    def reducer_override(self, value: object) -> object:
        if is_running(value):
            return Elsewhere, (type(value).__name__, getattr(value, "settings", None))
        if isinstance(value, CellType):
            return _reduced_cell(value)
        if isinstance(value, FunctionType):
            return self._reduced_function(value)
        return super().reducer_override(value)

    def _reduced_function(self, function: FunctionType) -> object:
        """Helpers beside the user's functions are copied too, and functions that share a variable still do."""
        module = function.__globals__
        is_own = id(module) in self._modules or any(
            id(value) in self._names for value in list(module.values())
        )
        reduced = super().reducer_override(twin(function) if is_own else function)
        if reduced is NotImplemented:
            return reduced
        make, (*arguments, _new_cells), *state = reduced
        return (make, (*arguments, function.__closure__), *state)


def _is_template(value: object) -> bool:
    return type(value).__name__ == "DMStruct" and value.keys() in _TEMPLATE_KEYS  # type: ignore[attr-defined]


def _reduced_cell(cell: CellType) -> tuple[object, ...]:
    """The cell is made before its contents, which may refer to it."""
    try:
        return _new_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:  # The variable has no value yet.
        return _new_cell, ()


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    cell.cell_contents = contents[0]


def detached(functions: Functions, mpc: "MPC", *, with_templates: bool = True) -> bytes:
    """The functions with all that they refer to, except `mpc`. Call it under `SYMBOLIC_LOCK`.

    Without the templates, which each call refills, the result only serves to see whether a call left a trace.
    """
    with io.BytesIO() as file, ca.global_pickle_context():
        _Pickler(file, functions, mpc, with_templates).dump(functions)
        return file.getvalue()


def attached(saved: bytes, mpc: "MPC") -> Functions:
    """New copies of the functions, which read `mpc`. Call it under `SYMBOLIC_LOCK`."""
    with ca.global_unpickle_context():
        return Relinker(saved, _parts(mpc)).load()
