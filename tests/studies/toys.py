"""Small plants whose closed loops can be worked out by hand."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import drmpc as dr


def integrator(limit="top", horizon=3, **options):
    """x⁺ = 0.5 x + u + w, pulled towards 2 and limited to 1."""
    model = dr.Model.discrete(
        lambda v: {"x": 0.5 * v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
    )
    arguments = {
        "stage_cost": lambda v: (v.x - 2) ** 2,
        "terminal_cost": lambda v: (v.x - 2) ** 2,
        "constraints": {limit: lambda v: v.x <= 1},
        "input_bounds": {"u": (-10, 10)},
    }
    return dr.ControlProblem(model, horizon, **arguments | options)


def noise(spread=0.1):
    return dr.Uncertainty(per_step={"w": stats.norm(0, spread)})


def aiming_at(target, problem=None):
    """The policy under which x⁺ = target + w."""
    return dr.from_policy(lambda x: target - 0.5 * x, problem or integrator(), batched=True)


def tightened(problem=None, uncertainty=None, **options):
    arguments = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05, "samples": 2000, "tighten": True}
    return dr.CertifiedMPC(
        dr.ScenarioMPC(problem or integrator()), uncertainty or noise(), **arguments | options
    )


@dataclass
class Scripted:
    """Plans the inputs 10 k + (1, 2, 3) at step k, and fails at the steps in `failing`."""

    problem: dr.ControlProblem
    failing: tuple = ()

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        step = 0 if previous is None else previous.step + 1
        if step in self.failing:
            return dr.Plan.create(self.problem, x, None, dr.Status.INFEASIBLE, previous=previous)
        return dr.Plan.create(self.problem, x, 10 * step + np.arange(1.0, 4.0), previous=previous)


def assert_same(first, second):
    """Bit for bit, apart from the clock."""
    assert list(first) == list(second)
    for name in first:
        (plain, arrays), (other_plain, others) = first[name].parts(), second[name].parts()
        assert plain == other_plain
        assert arrays.keys() == others.keys()
        for key in arrays.keys() - {"times"}:
            np.testing.assert_array_equal(arrays[key], others[key], err_msg=f"{name}: {key}")


class Wrapper:
    """A user's wrapper, with nothing but `problem` and `plan`."""

    def __init__(self, inner):
        self.inner = inner
        self.problem = inner.problem

    def plan(self, x, **options):
        return self.inner.plan(x, **options)


def disturbances(run):
    """The w that each episode of `integrator` met at each step."""
    return (run.states[:, 1:] - 0.5 * run.states[:, :-1] - run.inputs)[..., 0]


def among(values, others):
    """Which of `values` are in `others`, up to the round-off of working them out."""
    return np.isclose(np.asarray(values)[..., None], np.ravel(others), rtol=0, atol=1e-12).any(axis=-1)
