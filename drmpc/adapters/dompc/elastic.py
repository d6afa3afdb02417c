"""do-mpc's nonlinear program with elastic limits, which finds the inputs that violate least.

Each limit  sign · (value − bound) ≤ 0  becomes  sign · (value − bound) / unit ≤ s  with a slack s ≥ 0. The model's
equations and the input bounds stay as they are. There are two solves, so that no weight has to outbid the cost:

1. Minimise Σ share · s. The branches and collocation points of a step share a weight of 1.
2. Minimise the design's cost, with the slacks fixed at those violations.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.solution import NlpSolution, own_outcome
from drmpc.adapters.dompc.structure import Structure
from drmpc.control import Status
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.control.solvers.nlp_calls import QUIET_BONMIN, QUIET_CASADI, QUIET_IPOPT

_ROOM = 1e-6  # The share by which the second solve may exceed a violation, since IPOPT needs an interior
_IPOPT = QUIET_IPOPT | {
    "max_iter": 500,  # The program is always feasible, so a solve that needs more is lost.
    "bound_relax_factor": 0.0,  # A limit that can be kept is kept exactly.
}
_BONMIN = QUIET_BONMIN | {"nlp_log_level": 0, "nlp_log_at_root": 0}


class _Limits(NamedTuple):
    """One entry for each elastic row."""

    places: Indices
    signs: Array
    shares: Array


class ElasticNlp:
    """Build it under `SYMBOLIC_LOCK`. It costs about as much as the design's own set-up."""

    def __init__(self, design: DesignReader, structure: Structure) -> None:
        self._nlp = design.nlp
        self._structure = structure
        self._limits = _find_limits(design, structure)
        self._solver = self._build()

    def _build(self) -> ca.Function:
        nlp = self._nlp
        places, signs, shares = self._limits
        variables, given, cost, values = self._structure.symbols()
        symbol = type(variables).sym
        slacks = symbol("s", len(places))
        units = symbol("unit", len(places))
        cost_weight = symbol("weight")
        limited = values[places.tolist(), 0]
        program = {
            "x": ca.vertcat(variables, slacks),
            "p": ca.vertcat(given, units, cost_weight),
            "f": ca.dot(ca.DM(shares), slacks) + cost_weight * cost,
            "g": ca.vertcat(values[len(nlp.scaling) :], ca.DM(signs) * limited / units - slacks),
        }
        if not len(nlp.integers):
            return ca.nlpsol("elastic", "ipopt", program, QUIET_CASADI | {"ipopt": _IPOPT})
        discrete = np.isin(np.arange(program["x"].numel()), nlp.integers).tolist()
        options = QUIET_CASADI | {"bonmin": _BONMIN, "discrete": discrete}
        return ca.nlpsol("elastic", "bonmin", program, options)

    def solve(self, given: Array, lower: Array, upper: Array, guess: Array) -> NlpSolution:
        """The solution that violates the bounds least. If only the second solve fails, that of the first."""
        places, signs, _ = self._limits
        size = len(guess)
        units = self._structure.units(guess, given)[places]
        limits = signs * np.where(signs > 0, upper[places], lower[places]) / units
        hard_lower = lower.copy()
        hard_upper = upper.copy()
        hard_lower[places] = -np.inf
        hard_upper[places] = np.inf

        def violations(variables: Array) -> Array:
            values = self._structure.values(variables, given)
            return np.fmax(signs * values[places] / units - limits, 0)

        def minimise(start: Array, least: Array, most: Array, cost_weight: float) -> NlpSolution:
            with IPOPT_LOCK, self._nlp.contained():
                result = self._solver(
                    x0=np.concatenate([start, violations(start)]),
                    p=np.concatenate([given, units, [cost_weight]]),
                    lbx=np.concatenate([hard_lower[:size], least]),
                    ubx=np.concatenate([hard_upper[:size], most]),
                    lbg=np.concatenate([hard_lower[size:], np.full(len(places), -np.inf)]),
                    ubg=np.concatenate([hard_upper[size:], limits]),
                )
                outcome = own_outcome(self._solver.stats())
            return self._nlp.solution_at(flat(result["x"])[:size], given, outcome)

        # Where no back-off has imposed a limit, its slack has nothing to do.
        unlimited = np.where(np.isfinite(limits), np.inf, 0.0)
        mildest = minimise(guess, np.zeros(len(places)), unlimited, cost_weight=0.0)
        if mildest.status is not Status.SOLVED:
            return mildest
        allowed = (1 + _ROOM) * violations(mildest.variables)
        cheapest = minimise(mildest.variables, allowed, allowed, cost_weight=1.0)
        return cheapest if cheapest.status is Status.SOLVED else mildest


def _find_limits(design: DesignReader, structure: Structure) -> _Limits:
    """The bounds that the design has, and those that a back-off can impose."""
    places: list[int] = []
    signs: list[float] = []
    shares: list[float] = []
    bounds = design.bounds(np.ones(design.problem.enforced.shape))
    for sign, side in zip((-1.0, 1.0), bounds, strict=True):
        for steps in structure.quantities:
            for at_step in steps:
                bounded = at_step[np.isfinite(side[at_step])]
                places += bounded.tolist()
                signs += [sign for _ in bounded]
                shares += [1 / len(bounded) for _ in bounded]
    return _Limits(np.array(places, dtype=np.int64), np.array(signs), np.array(shares))
