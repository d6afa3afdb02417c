"""A scenario program as one ordinary optimal control problem, whose state holds those of all scenarios."""

import casadi as ca
import numpy as np


class Stacked:
    """The program of a `ScenarioMPC` with shared inputs, on a grid of so many `substeps`.

    The state is each scenario's, and then the previous input if a cost uses it. A stage's parameters are each
    scenario's. All rows must be on states alone.
    """

    def __init__(self, mpc, substeps):
        self.problem = problem = mpc.problem
        model = problem.model
        draws = mpc.draws()
        count = draws.count
        assert problem.offsets.all() and problem.enforced.all()
        self.horizon = problem.horizon
        self.errors = draws.initial_state.T.ravel()
        known = problem.parameters_at(0)
        self.parameters = [
            draws.parameters(known[step], min(step, self.horizon - 1)).T.ravel()
            for step in range(self.horizon + 1)
        ]

        states = ca.SX.sym("x", model.nx, count)
        parameters = ca.SX.sym("p", model.np, count)
        previous = ca.SX.sym("previous", model.nu * problem.uses_previous)
        self.u = ca.SX.sym("u", model.nu)
        self.x = ca.veccat(states, previous)
        self.p = ca.vec(parameters)
        arguments = (states, self.u, parameters, ca.SX(0, 1), previous if problem.uses_previous else 0)
        following = model.step_function(substeps)(states, self.u, parameters)
        self.following = ca.veccat(following, self.u[: previous.numel(), :])
        self.stage_cost = ca.sum2(problem.stage_function(*arguments)) / count
        self.terminal_cost = ca.sum2(problem.terminal_function(*arguments)) / count
        self.rows = ca.vec(problem.row_function(*arguments))

    def first_state(self, x, last_input):
        states = np.resize(x, len(self.errors)) + self.errors
        return np.concatenate([states, last_input]) if self.problem.uses_previous else states

    def state_bounds(self):
        """The lower and upper bounds that rows put on single states, and the other rows."""
        lower = np.full(self.x.numel(), -np.inf)
        upper = np.full(self.x.numel(), np.inf)
        others = []
        for row in ca.vertsplit(self.rows):
            slope = ca.jacobian(row, self.x)
            if slope.nnz() != 1 or not slope.is_constant() or ca.depends_on(row, self.p):
                others.append(row)
                continue
            (entry,) = slope.sparsity().get_col()
            factor = float(slope.nonzeros()[0])
            limit = -float(ca.substitute(row, self.x, ca.SX.zeros(self.x.shape))) / factor
            (upper if factor > 0 else lower)[entry] = limit
        return lower, upper, ca.vertcat(ca.SX(0, 1), *others)
