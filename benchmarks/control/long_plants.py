"""Plants of any size, whose state limits and input bounds are active from their first state on."""

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.race.plants import Plant


def _spread(size, inputs):
    """(size, inputs): each input acts on its own stretch of neighbours."""
    return np.eye(inputs)[np.arange(size) * inputs // size]


def chain(states, inputs, horizon, *, cubic=0.0):
    """Unit masses between two walls, joined by springs that may stiffen. They are kicked towards their limits."""
    masses = states // 2

    def rates(v):
        stretch = ca.diff(ca.vertcat(0, v.position, 0))
        tension = stretch + cubic * stretch**3
        pushed = _spread(masses, inputs) @ v.force
        return {"position": v.velocity, "velocity": ca.diff(tension) - 0.1 * v.velocity + pushed + v.shake}

    model = dr.Model.continuous(
        rates,
        states={"position": masses, "velocity": masses},
        inputs={"force": inputs},
        parameters={"shake": np.zeros(masses)},
        dt=0.2,
    )
    problem = dr.ControlProblem(
        model,
        horizon=horizon,
        stage_cost=lambda v: ca.sumsqr(v.position - 1.5) + ca.sumsqr(v.velocity) + ca.sumsqr(v.force),
        terminal_cost=lambda v: ca.sumsqr(v.position - 1.5) + 10 * ca.sumsqr(v.velocity),
        state_bounds={"position": (-1, 1)},
        input_bounds={"force": (-0.2, 0.2)},
    )
    uncertainty = dr.Uncertainty(per_step={"shake": stats.norm(0, 0.005)})
    along = np.linspace(0, 1, masses + 2)[1:-1]
    return Plant(problem, uncertainty, np.r_[0.3 * np.sin(3 * np.pi * along), np.zeros(masses)])


def rod(states, inputs, horizon, *, reaction=0.0):
    """Heat spreads along a rod with cold ends, and a reaction may add to it. No cell may get too hot."""

    def rates(v):
        conducted = 2 * ca.diff(ca.vertcat(0, v.temperature, 0), 2)
        released = reaction * v.temperature**2 * (1 - v.temperature / 2)
        heated = _spread(states, inputs) @ v.heat
        return {"temperature": conducted - 0.2 * v.temperature + released + heated + v.draught}

    def tracking(v):
        return ca.sumsqr(v.temperature - 1)

    model = dr.Model.continuous(
        rates,
        states={"temperature": states},
        inputs={"heat": inputs},
        parameters={"draught": np.zeros(states)},
        dt=0.1,
    )
    problem = dr.ControlProblem(
        model,
        horizon=horizon,
        stage_cost=lambda v: tracking(v) + 0.1 * ca.sumsqr(v.heat),
        terminal_cost=tracking,
        state_bounds={"temperature": (None, 1)},
        input_bounds={"heat": (0, 0.5)},
    )
    uncertainty = dr.Uncertainty(per_step={"draught": stats.norm(0, 0.02)})
    return Plant(problem, uncertainty, np.full(states, 0.3))
