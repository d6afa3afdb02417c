"""Loads the MPC examples of a checkout of github.com/do-mpc/do-mpc, with their files unedited.

The examples give no distributions. Where one has parameter values for its tree, they are drawn uniformly from
that range; the others get an error in the measured state.
"""

import contextlib
import ctypes
import os
import runpy
import sys
from dataclasses import dataclass, field
from pathlib import Path

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.control.do_mpc_peer import do_mpc


def between(**ranges):
    return dr.Uncertainty(constant={name: stats.uniform(a, b - a) for name, (a, b) in ranges.items()})


def measured(**spreads):
    return dr.Uncertainty(initial_state={name: stats.norm(0, spread) for name, spread in spreads.items()})


@dataclass(frozen=True)
class Example:
    """`x0` and `steps` are those of the example's main.py. `added` goes to `from_do_mpc`."""

    x0: list
    steps: int
    uncertainty: dr.Uncertainty
    added: dict = field(default_factory=dict)
    model_arguments: tuple = ()
    mpc_arguments: tuple = ()


REACTOR = [0.8, 0.5, 134.14, 130.0]
BATCH = [1.0, 0.5, 0.0, 120.0]
MASSES = [1.03, -0.07, 1.95, -2.81]
POLYMER = [10000.0, 853.0, 26.5, 363.15, 363.15, 363.15, 308.15, 308.15, 300.0, 378.0468]
FEED = between(Y_x=(0.3, 0.5), S_in=(180, 220))
EXAMPLES = {
    "CSTR": Example(REACTOR, 50, between(alpha=(0.95, 1.05), beta=(0.9, 1.1))),
    "CSTR_approximate_mpc": Example(REACTOR, 100, measured(T_R=0.2, T_K=0.2)),
    "batch_reactor": Example(BATCH, 150, FEED),
    "batch_reactor_differentiator": Example(BATCH, 30, FEED),
    "industrial_poly": Example(POLYMER, 100, between(delH_R=(665, 1235), k_0=(4.9, 9.1))),
    "double_inverted_pendulum": Example(
        [0, 0.9 * np.pi, 0.9 * np.pi, 0, 0, 0],
        240,
        between(m1=(0.19, 0.21), m2=(0.19, 0.21)),
        model_arguments=([{"x": 0.0, "y": 0.6, "r": 0.3}],),
    ),
    "kite": Example([0.7, 0.4, 0.8], 200, between(v_0=(8, 12)), mpc_arguments=(10.0, 6.0)),
    "Lotka_Volterra": Example([0.5, 0.7], 50, measured(x_0=0.01, x_1=0.01)),
    "kinematic_bicycle_model": Example([0, 0, 0, 0.1], 200, measured(Psi=0.01, V=0.02)),
    "dynamic_bicycle_model": Example([0, 0, 0, 0.1, 0, 0], 100, measured(Psi=0.01, Y_p=0.02)),
    "oscillating_masses_discrete": Example(MASSES, 50, measured(x=0.05)),
    "oscillating_masses_discrete_dae": Example(MASSES, 50, measured(x=0.05)),
    "rotating_oscillating_masses_mhe_mpc": Example(
        [0.17, -0.01, 0.33, -0.47, 0.31, 0.07, -0.2, -0.45],
        200,
        between(Theta_1=(2.25e-4, 2.475e-4)),
        added={"limits": {"phi_2_lower": -2, "phi_2_upper": 2}},  # It declares no state limit.
    ),
    "tools/pytorch_2_do-mpc": Example([0.004, 0.0], 100, measured(states=1e-4)),
}


@contextlib.contextmanager
def quiet():
    """Silence the solvers, which the examples leave talking."""
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
        os.dup2(sink.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)


def build(checkout, name):
    """The example's MPC, ready at its first state."""
    folder = Path(checkout) / "examples" / name
    example = EXAMPLES[name]

    def template(kind):
        return runpy.run_path(str(folder / f"template_{kind}.py"))[f"template_{kind}"]

    if name.startswith("tools/pytorch"):
        import torch.nn

        network = torch.nn.Sequential(torch.nn.Linear(3, 10), torch.nn.Tanh(), torch.nn.Linear(10, 2))
        network.load_state_dict(torch.load(folder / "model_weights.pth", weights_only=True))
        model = template("converter")(network)
    else:
        model = template("model")(*example.model_arguments)
    with quiet():
        mpc = template("mpc")(model, *example.mpc_arguments)
    if name.startswith("rotating"):
        # Its tvp_fun calls int() on do-mpc's one-element time, which NumPy 2.4 refuses, so its own loop needs
        # this help. from_do_mpc passes a scalar and needs none.
        mpc.tvp_fun = lambda now, own=mpc.tvp_fun: own(np.ravel(now)[0])
    mpc.x0 = np.array(example.x0, dtype=float)
    mpc.set_initial_guess()
    return mpc


class Plant:
    """do-mpc's `Simulator` on an example's model, at the tolerance that most examples use."""

    def __init__(self, mpc, tolerance=1e-10):
        model = mpc.model
        self.simulator = simulator = do_mpc.simulator.Simulator(model)
        simulator.set_param(t_step=mpc.settings.t_step)
        if model.model_type == "continuous" and model.n_z:  # IDAS often fails to start after the input jumps.
            options = {"number_of_finite_elements": 20, "interpolation_order": 4}
            simulator.set_param(integration_tool="collocation", integration_opts=options)
        elif model.model_type == "continuous":
            simulator.set_param(abstol=tolerance, reltol=tolerance)
        self.tvp = simulator.get_tvp_template()
        self.p = simulator.get_p_template()
        simulator.set_tvp_fun(lambda now: self.tvp)
        simulator.set_p_fun(lambda now: self.p)
        simulator.setup()

    def run(self, x, inputs, parameters):
        """The states that follow `x`. `parameters` has the adapter's flat parameters for each step."""
        simulator = self.simulator
        model = self.simulator.model
        states = []
        simulator.reset_history()
        simulator.x0 = np.array(x)
        for u, values in zip(inputs, parameters, strict=False):
            self.tvp.master = ca.DM(values[: model.n_tvp])
            self.p.master = ca.DM(values[model.n_tvp :][: model.n_p])
            simulator.make_step(u[:, None])
            states.append(simulator.x0.cat.full().ravel())
        return np.array(states)

    def replay(self, plan, draws, steps):
        """What `plan.rollout(draws, steps=steps).states[1:]` should be."""
        parameters = np.array([draws.parameters(plan.parameters[k], k) for k in range(steps)])
        starts = plan.x[:, None] + draws.initial_state
        runs = [self.run(starts[:, i], plan.inputs[:steps], parameters[..., i]) for i in range(draws.count)]
        return np.stack(runs, axis=-1)
