"""A CasADi function as a plain list of scalar instructions, with the functions that it calls written out."""

from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions.native.tables import Table, Unsupported, linear_table, spline_table

_LINEAR_KINDS = {"LinearInterpolant": "linear", "LinearInterpolantJac": "slopes"}


class Instruction(NamedTuple):
    """One of CasADi's operations on the values of earlier instructions. An OP_CALL looks up a table."""

    op: int
    operands: tuple[int, ...] = ()
    constant: float = 0.0  # Of an OP_CONST
    row: int = -1  # Of the memory, for an OP_INPUT; of the table's results, for an OP_CALL
    table: Table | None = None


class Listing(NamedTuple):
    """A function of the memory. Operands and results are indices of its instructions."""

    instructions: list[Instruction]
    results: list[int]


def read(function: ca.Function) -> Listing:
    """The listing of an SX function with one input and one output.

    Raises:
        Unsupported: If it calls anything but tables, and MX functions of those and of scalar operations.
    """
    reader = _Reader()
    return Listing(reader.instructions, reader.write_out(function, None))


class _Opened(NamedTuple):
    """An MX function as scalar ones: arguments -> the points of its splines; (arguments, their values) -> results."""

    points: ca.Function
    splines: list[Table]
    results: ca.Function


class _Reader:
    """Gathers instructions. Values go in and out as their indices, in the order of a function's nonzeros."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._callees: dict[int, Table | _Opened] = {}

    def write_out(self, function: ca.Function, arguments: list[int] | None) -> list[int]:
        """The results of an SX function with one input and one output. Without `arguments` it reads the memory."""
        results = [0] * function.nnz_out(0)
        writers: dict[int, int] = {}  # CasADi reuses its registers.
        nodes = None
        for index in range(function.n_instructions()):
            op = function.instruction_id(index)
            reads = function.instruction_input(index)
            writes = function.instruction_output(index)
            if op == ca.OP_OUTPUT:
                results[writes[1]] = writers[reads[0]]
            elif op == ca.OP_CONST:
                writers[writes[0]] = self._add(Instruction(op, constant=function.instruction_constant(index)))
            elif op == ca.OP_INPUT:
                row = reads[1]
                writers[writes[0]] = (
                    self._add(Instruction(op, row=row)) if arguments is None else arguments[row]
                )
            elif op == ca.OP_CALL:
                nodes = function.instructions_sx() if nodes is None else nodes
                returned = self._call(
                    nodes[index].which_function(), [writers[register] for register in reads]
                )
                writers.update(zip(writes, returned, strict=True))
            else:
                writers[writes[0]] = self._add(
                    Instruction(op, tuple(writers[register] for register in reads))
                )
        return results

    def _add(self, instruction: Instruction) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def _call(self, function: ca.Function, arguments: list[int]) -> list[int]:
        if hash(function) not in self._callees:
            self._callees[hash(function)] = _understood(function)
        callee = self._callees[hash(function)]
        if isinstance(callee, Table):
            return self._look_up(callee, arguments)
        points = iter(self.write_out(callee.points, arguments))
        values = []
        for spline in callee.splines:
            values += self._look_up(spline, [next(points) for _ in spline.axes])
        return self.write_out(callee.results, arguments + values)

    def _look_up(self, table: Table, point: list[int]) -> list[int]:
        return [
            self._add(Instruction(ca.OP_CALL, tuple(point), row=row, table=table))
            for row in range(table.results)
        ]


def _understood(function: ca.Function) -> Table | _Opened:
    kind = function.class_name()
    if kind in _LINEAR_KINDS:
        return linear_table(function, _LINEAR_KINDS[kind])
    if kind == "BSplineInterpolant":
        return spline_table(function)
    if kind != "MXFunction":
        raise Unsupported
    try:
        return _opened(function)
    except RuntimeError:  # An operation has no scalar form.
        raise Unsupported from None


def _opened(function: ca.Function) -> _Opened:
    inputs = function.mx_in()
    outputs = function.call(inputs, True, False)
    graph = ca.Function("graph", inputs, outputs)
    nodes = [graph.instruction_MX(index) for index in range(graph.n_instructions())]
    if any(node.op() == ca.OP_SOLVE for node in nodes):  # Its scalar form would not report a singular matrix.
        raise Unsupported
    splines = [node for node in nodes if node.op() == ca.OP_BSPLINE]
    values = [ca.MX.sym("value", spline.sparsity()) for spline in splines]
    return _Opened(
        points=_scalar(inputs, [spline.dep() for spline in splines]),
        splines=[_table_of(spline) for spline in splines],
        results=_scalar(inputs + values, ca.graph_substitute(outputs, splines, values)),
    )


def _table_of(spline: ca.MX) -> Table:
    point = ca.MX.sym("point", spline.dep().sparsity())
    return spline_table(
        ca.Function("spline", [point], [ca.graph_substitute(spline, [spline.dep()], [point])])
    )


def _scalar(inputs: list[ca.MX], outputs: list[ca.MX]) -> ca.Function:
    """The SX function from the nonzeros of all `inputs` to those of all `outputs`."""
    function = ca.Function("matrices", inputs, outputs)
    symbols = function.sx_in()
    results = function.call(symbols, True, False)
    return ca.Function("scalar", [_nonzeros(symbols)], [_nonzeros(results)])


def _nonzeros(matrices: list[ca.SX]) -> ca.SX:
    return ca.vertcat(ca.SX(0, 1), *(entry for matrix in matrices for entry in matrix.nonzeros()))
