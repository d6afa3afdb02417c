"""What Numba must know of `lanes`. Each decorator gives a function of that module its machine code."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

Function = TypeVar("Function", bound=Callable[..., object])
Combine = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]
_DOUBLE = ir.DoubleType()
_INDEX = ir.IntType(32)
_WORD = ir.IntType(64)
_ALIGNMENT = 8  # In bytes: that of one double.


class LanesType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes{width}")


@register_model(LanesType)
class _Vector(models.PrimitiveModel):
    def __init__(self, manager: object, kind: LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(_DOUBLE, kind.width))


def _define(function: Function, typer: Callable[..., object], lower: Callable[..., object]) -> Function:
    type_callable(function)(lambda context: typer)
    lower_builtin(function, types.VarArg(types.Any))(lower)
    return function


def _shuffled(builder: ir.IRBuilder, vector: ir.Value, places: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(places))(places))


def _spread(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INDEX(0))
    return _shuffled(builder, first, [0] * width)


def _vectors(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> list[ir.Value]:
    """The arguments as lanes of the result's width."""
    width = signature.return_type.width
    return [
        value
        if isinstance(kind, LanesType)
        else _spread(builder, context.cast(builder, value, kind, types.float64), width)
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _pointer(
    context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value], width: int
) -> ir.Value:
    """To the lanes of an array at an index, which are the first two arguments."""
    array_type, index_type = signature.args[:2]
    assert array_type.layout == "C" and array_type.dtype == types.float64
    is_tuple = isinstance(index_type, types.BaseTuple)
    indices = cgutils.unpack_tuple(builder, values[1]) if is_tuple else [values[1]]
    assert len(indices) == array_type.ndim and all(index.type == _WORD for index in indices)
    array = context.make_array(array_type)(context, builder, values[0])
    first = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(first, ir.VectorType(_DOUBLE, width).as_pointer())


def _mask(builder: ir.IRBuilder, count: ir.Value, width: int) -> ir.Value:
    places = ir.VectorType(_WORD, width)(list(range(width)))
    return builder.icmp_signed("<", places, _spread(builder, count, width))


def loads(width: int) -> Callable[[Function], Function]:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        pointer = _pointer(context, builder, signature, values, width)
        if len(values) == 2:
            return builder.load(pointer, align=_ALIGNMENT)
        zeros = ir.VectorType(_DOUBLE, width)(None)
        mask = _mask(builder, values[2], width)
        name = f"masked.load.v{width}f64.p0"
        return _intrinsic(builder, name, zeros.type, pointer, _INDEX(_ALIGNMENT), mask, zeros)

    return lambda function: _define(function, lambda array, index, count=None: LanesType(width), lower)


def stores(function: Function) -> Function:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        width = signature.args[2].width
        pointer = _pointer(context, builder, signature, values, width)
        if len(values) == 3:
            builder.store(values[2], pointer, align=_ALIGNMENT)
        else:
            mask = _mask(builder, values[3], width)
            name = f"masked.store.v{width}f64.p0"
            _intrinsic(builder, name, ir.VoidType(), values[2], pointer, _INDEX(_ALIGNMENT), mask)
        return context.get_dummy_value()

    return _define(function, lambda array, index, lanes, count=None: types.none, lower)


def spreads(width: int) -> Callable[[Function], Function]:
    return lambda function: _define(
        function, lambda value: LanesType(width), lambda *given: _vectors(*given)[0]
    )


def fuses(function: Function) -> Function:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        vectors = _vectors(context, builder, signature, values)
        return _intrinsic(builder, f"fmuladd.v{signature.return_type.width}f64", vectors[0].type, *vectors)

    return _define(function, lambda left, right, addend: right, lower)


def selects(function: Function) -> Function:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        left, right, then, otherwise = _vectors(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered(">", left, right), then, otherwise)

    return _define(function, lambda left, right, then, otherwise: left, lower)


def add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fadd(left, right)


def larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def combines(combine: Combine) -> Callable[[Function], Function]:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return combine(builder, *values)

    return lambda function: _define(function, lambda left, right: left if left == right else None, lower)


def reduces(combine: Combine) -> Callable[[Function], Function]:
    """The halves are combined until one lane is left, so the order is the same on every processor."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        vector = values[0]
        while vector.type.count > 1:
            places = list(range(vector.type.count))
            half = len(places) // 2
            vector = combine(
                builder, *(_shuffled(builder, vector, part) for part in (places[:half], places[half:]))
            )
        return builder.extract_element(vector, _INDEX(0))

    return lambda function: _define(function, lambda lanes: types.float64, lower)


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    def typer(left: types.Type, right: types.Type) -> types.Type | None:
        return next((kind for kind in (left, right) if isinstance(kind, LanesType)), None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return getattr(builder, instruction)(*_vectors(context, builder, signature, values))

    type_callable(function)(lambda context: typer)
    for kinds in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        lower_builtin(function, *kinds)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
type_callable(abs)(lambda context: lambda lanes: lanes if isinstance(lanes, LanesType) else None)


@lower_builtin(abs, LanesType)
def _absolute(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    return _intrinsic(builder, f"fabs.v{signature.return_type.width}f64", values[0].type, *values)
