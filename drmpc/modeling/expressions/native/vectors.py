"""Writes LLVM's assembly language for vectors of doubles, in which each lane is one sample."""

import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from drmpc._shared.types import Array

Operand: TypeAlias = "Vector | float"
RUNAWAY = 1e30  # No plant's quantity is this large, and a few products of it overflow, to give inf - inf.


def _literal(number: float) -> str:
    return f"double 0x{struct.pack('>d', number).hex().upper()}"


class Module:
    """The text of some functions that work on vectors of `width` lanes."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.doubles = f"<{width} x double>"
        self.integers = f"<{width} x i64>"
        self.truths = f"<{width} x i1>"
        self._definitions: dict[str, str] = {}
        self._names: dict[int, tuple[str, object]] = {}  # With the object, so that its id stays its own

    def name_of(self, owner: object, kind: str) -> str:
        """A name for what belongs to this very object."""
        return self._names.setdefault(id(owner), (f"{kind}{len(self._names)}", owner))[0]

    def constants(self, values: Array) -> str:
        """The name of an array that holds them."""
        name = self.name_of(values, "array")
        if name not in self._definitions:
            entries = ", ".join(map(_literal, values.tolist()))
            self._definitions[name] = f"@{name} = internal constant [{len(values)} x double] [{entries}]"
        return name

    def declare(self, name: str, result: str, arguments: Sequence[str]) -> None:
        """A function that LLVM or the C library supplies."""
        self._definitions[name] = f"declare {result} @{name}({', '.join(arguments)})"

    def define(self, name: str, head: str, write: Callable[["Body"], None]) -> None:
        """A function with this `head`, whose body is written only the first time."""
        if name not in self._definitions:
            body = Body(self)
            write(body)
            self._definitions[name] = "\n".join([f"define {head} #0 {{", "entry:", *body.lines, "}"])

    def text(self) -> str:
        # Without the width, x86 passes wide vectors in halves.
        attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{64 * self.width}" }}'
        return "\n".join([*self._definitions.values(), attributes])


class Body:
    """The instructions of one function. Equal ones within a block are written once.

    Attributes:
        may_fuse: Whether a product and a sum that are written now may be rounded once, instead of twice.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.may_fuse = True
        self._known: dict[str, str] = {}

    def value(self, instruction: str) -> str:
        """The name of an instruction's result."""
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = f"%v{len(self.lines)}"
            self.lines.append(f"{name} = {instruction}")
        return name

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._known = {}

    def vector(self, operand: Operand) -> "Vector":
        """A number stands for itself in every lane."""
        if isinstance(operand, Vector):
            return operand
        return Vector(self, f"splat ({_literal(operand)})")

    def arithmetic(self, operation: str, left: Operand, right: Operand) -> "Vector":
        flags = "contract " if self.may_fuse else ""
        operands = f"{self.vector(left).name}, {self.vector(right).name}"
        return Vector(self, self.value(f"{operation} {flags}{self.module.doubles} {operands}"))

    def outlined(
        self, name: str, results: int, operands: Sequence["Vector"], write: Callable[..., Sequence["Vector"]]
    ) -> list["Vector"]:
        """The results of `write(*operands)`, from a function that is written once.

        Written out at each use, it would take many times as long to compile.
        """
        doubles = self.module.doubles
        packed_type = f"[{results} x {doubles}]"
        parameters = [f"%a{index}" for index in range(len(operands))]

        def write_function(body: Body) -> None:
            packed = "poison"
            for index, value in enumerate(write(*(Vector(body, parameter) for parameter in parameters))):
                packed = body.value(f"insertvalue {packed_type} {packed}, {doubles} {value.name}, {index}")
            body.lines.append(f"ret {packed_type} {packed}")

        self.module.define(name, f"internal {packed_type} @{name}({self._typed(parameters)})", write_function)
        packed = self.value(
            f"call {packed_type} @{name}({self._typed(operand.name for operand in operands)})"
        )
        return [
            Vector(self, self.value(f"extractvalue {packed_type} {packed}, {index}"))
            for index in range(results)
        ]

    def _typed(self, names: Iterable[str]) -> str:
        return ", ".join(f"{self.module.doubles} {name}" for name in names)

    def intrinsic(self, name: str, *operands: "Vector") -> "Vector":
        """One of LLVM's own operations, such as sqrt."""
        module = self.module
        name = f"llvm.{name}.v{module.width}f64"
        module.declare(name, module.doubles, [module.doubles] * len(operands))
        arguments = self._typed(operand.name for operand in operands)
        return Vector(self, self.value(f"call {module.doubles} @{name}({arguments})"))


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """Doubles. A comparison with NaN is false, except in `differs`."""

    body: Body
    name: str

    def __add__(self, other: Operand) -> "Vector":
        return self.body.arithmetic("fadd", self, other)

    def __sub__(self, other: Operand) -> "Vector":
        return self.body.arithmetic("fsub", self, other)

    def __mul__(self, other: Operand) -> "Vector":
        return self.body.arithmetic("fmul", self, other)

    def __truediv__(self, other: Operand) -> "Vector":
        return self.body.arithmetic("fdiv", self, other)

    def __neg__(self) -> "Vector":
        return Vector(self.body, self.body.value(f"fneg {self.body.module.doubles} {self.name}"))

    def __abs__(self) -> "Vector":
        return self.body.intrinsic("fabs", self)

    def __lt__(self, other: Operand) -> "Truths":
        return self._compare("olt", other)

    def __le__(self, other: Operand) -> "Truths":
        return self._compare("ole", other)

    def __gt__(self, other: Operand) -> "Truths":
        return self._compare("ogt", other)

    def equals(self, other: Operand) -> "Truths":
        return self._compare("oeq", other)

    def differs(self, other: Operand) -> "Truths":
        return self._compare("une", other)

    def is_nan(self) -> "Truths":
        return self.differs(self)

    def with_sign_of(self, other: "Vector") -> "Vector":
        return self.body.intrinsic("copysign", self, other)

    def bits(self) -> "Bits":
        module = self.body.module
        return Bits(self.body, self.body.value(f"bitcast {module.doubles} {self.name} to {module.integers}"))

    def pick(self, values: Array, offset: int) -> "Vector":
        """values[lane + offset], for lanes that hold whole numbers. Nothing checks that they are in range."""
        body = self.body
        module = body.module
        indices = f"<{module.width} x i32>"
        whole = body.value(f"fptosi {module.doubles} {self.name} to {indices}")
        start = body.value(f"getelementptr double, ptr @{module.constants(values)}, i64 {offset}")
        picked = "poison"
        for lane in range(module.width):
            index = body.value(f"extractelement {indices} {whole}, i32 {lane}")
            address = body.value(f"getelementptr double, ptr {start}, i32 {index}")
            value = body.value(f"load double, ptr {address}")
            picked = body.value(f"insertelement {module.doubles} {picked}, double {value}, i32 {lane}")
        return Vector(body, picked)

    def _compare(self, relation: str, other: Operand) -> "Truths":
        body = self.body
        operands = f"{self.name}, {body.vector(other).name}"
        return Truths(body, body.value(f"fcmp {relation} {body.module.doubles} {operands}"))


@dataclass(frozen=True, slots=True, eq=False)
class Bits:
    """The 64 bits of each lane, as an integer."""

    body: Body
    name: str

    def __add__(self, other: "Bits | int") -> "Bits":
        return self._apply("add", other)

    def __and__(self, other: "Bits | int") -> "Bits":
        return self._apply("and", other)

    def __xor__(self, other: "Bits | int") -> "Bits":
        return self._apply("xor", other)

    def __lshift__(self, places: int) -> "Bits":
        return self._apply("shl", places)

    def __rshift__(self, places: int) -> "Bits":
        return self._apply("lshr", places)

    def is_zero(self) -> "Truths":
        body = self.body
        return Truths(body, body.value(f"icmp eq {body.module.integers} {self.name}, zeroinitializer"))

    def doubles(self) -> Vector:
        module = self.body.module
        return Vector(
            self.body, self.body.value(f"bitcast {module.integers} {self.name} to {module.doubles}")
        )

    def _apply(self, operation: str, other: "Bits | int") -> "Bits":
        body = self.body
        operand = other.name if isinstance(other, Bits) else f"splat (i64 {other})"
        return Bits(body, body.value(f"{operation} {body.module.integers} {self.name}, {operand}"))


@dataclass(frozen=True, slots=True, eq=False)
class Truths:
    """True or false for each lane."""

    body: Body
    name: str

    def __and__(self, other: "Truths") -> "Truths":
        return self._apply("and", other.name)

    def __or__(self, other: "Truths") -> "Truths":
        return self._apply("or", other.name)

    def __invert__(self) -> "Truths":
        return self._apply("xor", "splat (i1 true)")

    def choose(self, if_true: Operand, if_false: Operand) -> Vector:
        body = self.body
        options = ", ".join(f"{body.module.doubles} {body.vector(side).name}" for side in (if_true, if_false))
        return Vector(body, body.value(f"select {body.module.truths} {self.name}, {options}"))

    def any(self) -> str:
        """The name of one truth value: whether any lane is true."""
        module = self.body.module
        name = f"llvm.vector.reduce.or.v{module.width}i1"
        module.declare(name, "i1", [module.truths])
        return self.body.value(f"call i1 @{name}({module.truths} {self.name})")

    def _apply(self, operation: str, operand: str) -> "Truths":
        body = self.body
        return Truths(body, body.value(f"{operation} {body.module.truths} {self.name}, {operand}"))
