"""Objects that Python and compiled code share, and calls from one compiled unit to another or back to Python.

A `Struct` reaches compiled code as one pointer, however many arrays it holds. Numba's own containers cost a
microsecond for each array in each call, which is as long as some solves take.

A `Hook` field holds a compiled function that is `bound` to a struct, or any Python function. Compiled code calls both
alike, and exceptions pass through it. What is behind a hook is compiled once, and not again as part of each caller.
"""

import ctypes
import hashlib
import inspect
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args, get_type_hints

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from drmpc._shared._struct_types import HOOK_WORDS, HookType, StructType, compiles_to_hook_call
from drmpc._shared.types import Array, Indices

# The annotations that a field may have, beside int, float, bool and another struct. Arrays must be contiguous.
Vector = Annotated[Array, types.float64[::1]]
Matrix = Annotated[Array, types.float64[:, ::1]]
Cube = Annotated[Array, types.float64[:, :, ::1]]
Integers = Annotated[Indices, types.int64[::1]]
IntegerTable = Annotated[Indices, types.int64[:, ::1]]
# As indices, these need no test for negative ones.
Offsets = Annotated[NDArray[np.uint64], types.uint64[::1]]
Hook = Annotated[Callable[[int], int], HookType()]
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_BY_ADDRESS: "weakref.WeakValueDictionary[int, Struct]" = weakref.WeakValueDictionary()


class Struct:
    """Its annotated attributes are fields, which compiled code can read. It can also set all but arrays and hooks.

    Fields start as 0 and empty arrays. A struct or a hook must be set before it is used. Attributes that are
    not annotated in the class are for Python alone. A struct cannot be pickled, and is for one thread at a time.
    """

    _numba_type_: ClassVar[StructType]
    _size: ClassVar[int]

    def __init_subclass__(cls) -> None:
        fields = {}
        size = 0
        for name, annotation in get_type_hints(cls, include_extras=True).items():
            if not name.startswith("_"):
                kind = _numba_type(annotation)
                fields[name] = (kind, size)
                setattr(cls, name, _field(name, kind, size))
                size += _words(kind)
        cls._size = size
        cls._numba_type_ = StructType(_type_name(cls, fields), fields)

    def __init__(self, **fields: object) -> None:
        self._memory = (ctypes.c_int64 * self._size)()
        self._address = ctypes.addressof(self._memory)
        self._integers = memoryview(self._memory).cast("B").cast("q")
        self._doubles = memoryview(self._memory).cast("B").cast("d")
        self._held: dict[int, Struct] = {}  # Compiled code may swap them, so all that were ever set are kept.
        _BY_ADDRESS[self._address] = self
        for name, value in fields.items():
            setattr(self, name, value)


class bound:
    """A hook that runs `function(struct, argument)`, which is compiled and returns an int.

    Attributes:
        words: The address of its machine code and that of the struct, or None if Numba is switched off.
    """

    def __init__(self, function: Any, struct: Struct) -> None:
        self._struct = struct
        self._function = function
        self.words: list[int] | None = None
        if not numba.config.DISABLE_JIT:
            signature = (struct._numba_type_, types.int64)
            self._function = function.compile(signature)  # Python then calls it with no test of the types.
            compiled = function.overloads[signature]
            assert types.unliteral(compiled.signature.return_type) == types.int64
            self.words = [
                compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name),
                struct._address,
            ]

    def __call__(self, argument: int) -> int:
        return self._function(self._struct, argument)


@compiles_to_hook_call
def call(hook: Hook, argument: int) -> int:
    """How compiled code calls a hook."""
    return hook(argument)


def _type_name(struct: type, fields: object) -> str:
    """Numba renews a cached function only if its own file changes, or an argument's type does.

    So the name follows every file beside the struct's own, where the functions that use it must be.
    """
    stamps = (_stamps(Path(file).parent) for file in (__file__, inspect.getfile(struct)))
    return f"{struct.__name__}.{hashlib.sha256(repr((*stamps, fields)).encode()).hexdigest()[:12]}"


@cache
def _stamps(folder: Path) -> list[int]:
    return sorted(path.stat().st_mtime_ns for path in folder.glob("*.py"))


def _numba_type(annotation: Any) -> types.Type:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    return get_args(annotation)[1] if get_args(annotation) else annotation._numba_type_


def _words(kind: types.Type) -> int:
    """An array takes its address and its shape."""
    if isinstance(kind, types.Array):
        return 1 + kind.ndim
    return HOOK_WORDS if isinstance(kind, HookType) else 1


def _field(name: str, kind: types.Type, word: int) -> object:
    """The attribute through which Python reads and writes a field."""
    if isinstance(kind, types.Array | HookType):
        return _Reference(name, kind, word)

    def set_integer(struct: Struct, value: int) -> None:
        struct._integers[word] = int(value)

    def set_double(struct: Struct, value: float) -> None:
        struct._doubles[word] = value

    def set_struct(struct: Struct, value: Struct) -> None:
        assert value._numba_type_ == kind, name
        struct._held[value._address] = value
        struct._integers[word] = value._address

    if isinstance(kind, StructType):
        return property(
            lambda struct: struct._held.get(struct._integers[word]) or _BY_ADDRESS[struct._integers[word]],
            set_struct,
        )
    if kind == types.float64:
        return property(lambda struct: struct._doubles[word], set_double)
    if kind == types.boolean:
        return property(lambda struct: struct._integers[word] != 0, set_integer)
    return property(lambda struct: struct._integers[word], set_integer)


class _Reference:
    """An array or a hook. It stays in the struct's `__dict__`, which keeps it alive and is where Python reads it."""

    def __init__(self, name: str, kind: types.Type, word: int) -> None:
        self._name = name
        self._word = word
        self._array = (kind.ndim, np.dtype(kind.dtype.name)) if isinstance(kind, types.Array) else None

    def __set__(self, struct: Struct, value: Any) -> None:
        if self._array is not None:
            assert (value.ndim, value.dtype) == self._array and value.flags.c_contiguous, self._name
            words = [value.ctypes.data, *value.shape]
        elif isinstance(value, bound) and value.words is not None:
            words = value.words
        else:
            words = [0, id(value)]
        struct._memory[self._word : self._word + len(words)] = words
        vars(struct)[self._name] = value
