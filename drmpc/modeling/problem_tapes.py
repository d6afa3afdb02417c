"""The tapes that evaluate a problem's costs and margins on many samples of one step."""

from typing import NamedTuple

import casadi as ca

from drmpc._shared.types import Indices
from drmpc.modeling.expressions.symbols import concatenated
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.model import Model


class ProblemTapes(NamedTuple):
    """Builds them, from the attributes of a `ControlProblem` that have these names."""

    model: Model
    stage_function: ca.Function
    terminal_function: ca.Function
    row_function: ca.Function
    offsets: Indices

    def transition_margins(self, program: Program, start: list[ca.SX], x_next: ca.SX, p_next: ca.SX) -> ca.SX:
        """As in `ControlProblem`."""
        _, u, _, _, earlier = start
        acting = self.model.dead_time.acting(earlier[self.model.nu :, :], u)
        z_next = self.model.dynamics.algebraic(program, x_next, acting, p_next)
        by_offset = [self.row_function(*start), self.row_function(x_next, u, p_next, z_next, earlier)]
        return concatenated(by_offset[offset][row] for row, offset in enumerate(self.offsets))

    def _step_symbols(self, program: Program) -> tuple[list[ca.SX], ca.SX, ca.SX]:
        """The arguments of `row_function`, and in its earlier inputs the previous ones and those that arrive."""
        dead_time = self.model.dead_time
        x, u, p, _ = self.model.symbols()
        previous = ca.SX.sym("previous", self.model.nu)
        in_transit, arriving = dead_time.arrival_symbols()
        z = self.model.dynamics.algebraic(program, x, dead_time.acting(in_transit, u), p)
        return [x, u, p, z, ca.vertcat(previous, in_transit)], previous, arriving

    def margins(self) -> Tape:
        """(x, u, p, next x, previous input, next p, arriving inputs) -> the margins."""
        program = Program()
        start, previous, arriving = self._step_symbols(program)
        x_next, _, p_next, _ = self.model.symbols()
        margins = self.transition_margins(program, start, x_next, p_next)
        return Tape([*start[:3], x_next, previous, p_next, arriving], margins, program)

    def stage_cost(self) -> Tape:
        """(x, u, p, previous input, arriving inputs) -> the cost."""
        program = Program()
        point, previous, arriving = self._step_symbols(program)
        return Tape([*point[:3], previous, arriving], self.stage_function(*point), program)

    def terminal_cost(self) -> Tape:
        """(x, any input, p, in transit) -> the cost."""
        program = Program()
        x, u, p, _ = self.model.symbols()
        in_transit = ca.SX.sym("in_transit", self.model.dead_time.size)
        z = self.model.dynamics.algebraic(program, x, u, p)
        cost = self.terminal_function(x, u, p, z, ca.vertcat(u, in_transit))
        return Tape([x, u, p, in_transit], cost, program)
