"""What really follows from a state and a law for the input, and lower confidence bounds on its risk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from benchmarks.plant_adversary.cases import Case

# A truth is three numbers: its estimate, and the bounds from below that fail with these probabilities.
DOUBTS = np.array([1e-4, 1e-9])
# The manual's default tolerance, as a share of the limit.
TOLERANCE = 1e-8
# A solver's round-off, which the manual does not count where no draw reaches the margin.
ROUND_OFF = 1e-6


def counted(hits, count):
    """The truth from `hits` in `count` samples, by Clopper and Pearson."""
    if not hits:
        return np.zeros(3)
    return np.array([hits / count, *special.betaincinv(hits, count - hits + 1, DOUBTS)])


def planned_law(policy):
    """The inputs of a `Policy`, by the formula in its help."""

    def law(step, x):
        u = policy.inputs[min(step, len(policy.inputs) - 1), 0]
        if policy.gain is None or step == 0:
            return u
        gain = policy.gain[step] if policy.gain.ndim == 3 else policy.gain
        return u + gain[0] @ (x - policy.reference[step][:, None])

    return law


@dataclass(frozen=True)
class Future:
    """The next `steps` steps from the state `x` that a controller was given. `law(step, states)` is the input."""

    case: Case
    x: np.ndarray
    law: Callable
    steps: int

    def margins(self, seeds):
        """By (row, step), each sample's margin less its tolerance. The row "between" has the peaks of x."""
        case = self.case
        plant = case.plant
        count = seeds.shape[1]
        disturbances = case.source.disturbances(seeds, case.clock)
        x = np.repeat(self.x[:, None], count, axis=1)
        u = self.law(0, x)  # The controller does not know the error of its state.
        x[0] += case.source.errors(seeds)
        limit = plant.limit + TOLERANCE * abs(plant.limit)
        margins = {}
        with np.errstate(all="ignore"):
            for step in range(self.steps):
                if step:
                    u = self.law(step, x)
                u = np.broadcast_to(np.clip(u, *plant.input_bounds), count)
                if case.cap is not None:
                    margins["cap", step] = u + x[0] / plant.limit / 2 - case.cap - TOLERANCE
                path = plant.solution(x, u, disturbances[step] + case.forecast[case.clock + step])
                x = path[-1]
                margins["x_upper", step + 1] = x[0] - limit
                if plant.dt:
                    margins["between", step + 1] = path[:, 0].max(axis=0) - limit
        return {key: np.where(np.isnan(margin), np.inf, margin) for key, margin in margins.items()}

    def round_off(self, row):
        return ROUND_OFF * (1 if row == "cap" else abs(self.case.plant.limit))
