"""What Numba must know of `structs`: their types, and the machine code for a field and for a hook's call.

A struct is a row of 64-bit words. A number or another struct takes one, and an array one more for each axis.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
    unbox,
)

Function = TypeVar("Function", bound=Callable[..., object])
# The address of compiled code and that of its struct, or else 0 and the address of a Python function.
HOOK_WORDS = 2
_WORD = ir.IntType(64)
_WORD_BYTES = 8


class StructType(types.Type):
    """`fields` has each one's type and first word."""

    def __init__(self, name: str, fields: dict[str, tuple[types.Type, int]]) -> None:
        self.fields = fields
        super().__init__(name)


class HookType(types.Type):
    def __init__(self) -> None:
        super().__init__("Hook")


@register_model(StructType)
@register_model(HookType)
class _Pointer(models.PrimitiveModel):
    """Both are the address of their first word."""

    def __init__(self, manager: object, kind: types.Type) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(StructType)
def _unbox(kind: StructType, struct: ir.Value, boxing: Any) -> NativeValue:
    address = boxing.pyapi.object_getattr_string(struct, "_address")
    word = boxing.pyapi.long_as_longlong(address)
    boxing.pyapi.decref(address)
    return NativeValue(boxing.builder.inttoptr(word, _WORD.as_pointer()))


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> types.Type | None:
        return struct.fields[name][0] if name in struct.fields else None


def _place(builder: ir.IRBuilder, first: ir.Value, word: int, kind: ir.Type = _WORD) -> ir.Value:
    return builder.bitcast(builder.gep(first, [_WORD(word)]), kind.as_pointer())


@lower_getattr_generic(StructType)
def _get(context: Any, builder: ir.IRBuilder, struct: StructType, first: ir.Value, name: str) -> ir.Value:
    # Code on structs has short loops, and vectorises the long ones by hand. This keeps LLVM from unrolling them.
    builder.function.attributes.add("optsize")
    kind, word = struct.fields[name]
    if isinstance(kind, HookType):
        return _place(builder, first, word)
    if kind == types.boolean:
        return cgutils.is_not_null(builder, builder.load(_place(builder, first, word)))
    if not isinstance(kind, types.Array):
        return builder.load(_place(builder, first, word, context.get_value_type(kind)))
    data = builder.load(_place(builder, first, word, context.get_data_type(kind.dtype).as_pointer()))
    shape = [builder.load(_place(builder, first, word + 1 + axis)) for axis in range(kind.ndim)]
    strides = [_WORD(_WORD_BYTES)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=_WORD_BYTES, meminfo=None)
    return array._getvalue()


@lower_setattr_generic(StructType)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value], name: str) -> None:
    struct, given = signature.args
    kind, word = struct.fields[name]
    assert not isinstance(kind, types.Array | HookType), f"only Python can set {name}"
    value = context.cast(builder, values[1], given, kind)
    if kind == types.boolean:
        value = builder.zext(value, _WORD)
    builder.store(value, _place(builder, values[0], word, value.type))


def compiles_to_hook_call(function: Function) -> Function:
    """Decorates `function(hook, argument)`."""
    type_callable(function)(lambda context: lambda hook, argument: types.int64)
    lower_builtin(function, HookType, types.Any)(_call)
    return function


def _call(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    hook = values[0]
    argument = context.cast(builder, values[1], signature.args[1], types.int64)
    code = builder.load(_place(builder, hook, 0))
    target = builder.load(_place(builder, hook, 1, cgutils.voidptr_t))
    result = cgutils.alloca_once(builder, _WORD)
    with builder.if_else(cgutils.is_null(builder, code), likely=False) as (in_python, compiled):
        with in_python:
            builder.store(_call_python(context, builder, target, argument), result)
        with compiled:
            kinds = (types.voidptr, types.int64)
            convention = context.call_conv
            pointer = builder.inttoptr(code, convention.get_function_type(types.int64, kinds).as_pointer())
            status, value = convention.call_function(builder, pointer, types.int64, kinds, (target, argument))
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            builder.store(value, result)
    return builder.load(result)


def _call_python(context: Any, builder: ir.IRBuilder, function: ir.Value, argument: ir.Value) -> ir.Value:
    """If the function raises, the compiled caller ends with that exception."""
    python = context.get_python_api(builder)
    lock = python.gil_ensure()
    boxed = python.long_from_longlong(argument)
    returned = python.call_function_objargs(function, [boxed])
    python.decref(boxed)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, returned)):
        python.gil_release(lock)
        context.call_conv.return_exc(builder)
    value = python.long_as_longlong(returned)
    python.decref(returned)
    python.gil_release(lock)
    return value
