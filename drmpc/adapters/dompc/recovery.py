"""The plan that stands in for a failed solve of a do-mpc design."""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.elastic import ElasticNlp
from drmpc.adapters.dompc.plans import AnotherRoot, Solve, as_plan, unpredicted_plan
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution
from drmpc.adapters.dompc.structure import Structure
from drmpc.control import Plan, Status
from drmpc.control.solvers.locks import symbolic_property

_BEYOND_CONTROL = "the limits at steps that no input can move are left out"
_VIOLATES_LEAST = "these inputs violate the limits least"
_NO_SEARCH = "the search for the inputs that violate least failed too, so {source}"
_FROM_PREVIOUS = "these are the rest of the plan before"
_HELD = "the last input is held"


class Recovery:
    """Finds it for one design. Nothing is built before the first failure."""

    def __init__(self, design: DesignReader) -> None:
        self._design = design

    @symbolic_property
    def _structure(self) -> Structure:
        return Structure(self._design.nlp)

    @symbolic_property
    def _elastic(self) -> ElasticNlp:
        return ElasticNlp(self._design, self._structure)

    def within_control(self, solve: Solve, start: NlpSolution | None) -> Plan | None:
        """The design's own plan without the limits that no input can move, if there is one."""
        lower, upper = self._design.bounds(solve.backoff)
        lost = self._structure.lost
        if np.isinf(lower[lost]).all() and np.isinf(upper[lost]).all():
            return None
        lower[lost] = -np.inf
        upper[lost] = np.inf
        if (lower > upper).any():
            return None
        solution = self._design.nlp.solve(solve.given, lower, upper, start, self._algebraic(solve))
        return self._plan(solve, solution, Status.SOLVED, _BEYOND_CONTROL)

    def least_violation(self, solve: Solve, previous: Plan | None) -> Plan:
        """The plan that violates least, or else one whose inputs are at least finite and within their bounds."""
        nlp = self._design.nlp
        inputs = nlp.within_bounds(solve.given[nlp.before])
        guess = nlp.constant(solve.given[nlp.start], inputs[0], self._algebraic(solve))
        try:
            solution = self._elastic.solve(solve.given, *self._design.bounds(solve.backoff), guess)
        except RuntimeError:  # CasADi refuses the program, as when the model has no second derivatives.
            return self._last_resort(solve, previous)
        plan = self._plan(solve, solution, Status.RECOVERY, _VIOLATES_LEAST)
        return plan or self._last_resort(solve, previous)

    def _algebraic(self, solve: Solve) -> Array:
        """A guess on the root that rollouts take, since the bounds that single it out no longer bind."""
        nlp = self._design.nlp
        model = solve.problem.model
        if not model.algebraic:
            return nlp.first_algebraic
        inputs = nlp.within_bounds(solve.given[nlp.before])
        observed = model.observe(solve.given[nlp.start], inputs[0], solve.known[0])
        z = np.concatenate([observed[name] for name in model.algebraic])
        return np.where(np.isfinite(z), z, nlp.first_algebraic)

    def _plan(self, solve: Solve, solution: NlpSolution, status: Status, message: str) -> Plan | None:
        if solution.status is not Status.SOLVED:
            return None
        try:
            plan = as_plan(solve, solution, is_recovery=True)
        except AnotherRoot:
            return None
        return replace(plan, status=status, message=message)

    def _last_resort(self, solve: Solve, previous: Plan | None) -> Plan:
        nlp = self._design.nlp
        if previous is not None and previous.solved and previous.applied_input is None:
            inputs = previous.inputs.take(np.arange(nlp.horizon) + 1, axis=0, mode="clip")
            source = _FROM_PREVIOUS
        else:
            inputs = solve.given[nlp.before]
            source = _HELD
        return unpredicted_plan(solve, nlp.within_bounds(inputs), _NO_SEARCH.format(source=source))
