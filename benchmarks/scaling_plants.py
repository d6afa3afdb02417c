"""A row of heated zones of any size, in kelvins and watts, for `benchmarks/scaling_cases.py`."""

import warnings

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr

LIMIT = 350.0
ASKED = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05}


def heating(T, power, draught, linear=False):
    """Two heaters warm half of the zones each, and one draught reaches them all."""
    zones = T.numel()
    exchange = ca.vertcat(T[0], T)[:zones] + ca.vertcat(T, T[-1])[1:] - 2 * T
    loss = 0.01 * (T - 300) if linear else 7e-11 * (T**4 - 300.0**4)
    return 0.02 * exchange + 1e-3 * power[[2 * zone // zones for zone in range(zones)]] - loss + draught


def problem(states=4, horizon=15, constraints=2, linear=False):
    model = dr.Model.continuous(
        lambda v: {"T": heating(v.T, v.power, v.draught, linear)},
        states={"T": states}, inputs={"power": 2}, parameters={"draught": 0.0}, dt=2.0,
    )  # fmt: skip
    shares = np.random.default_rng(0).dirichlet(np.ones(states), constraints)
    return dr.ControlProblem(
        model,
        horizon,
        stage_cost=lambda v: ca.sumsqr(v.T - 352) + 1e-7 * ca.sumsqr(v.power),
        constraints={"hot": lambda v: ca.DM(shares) @ v.T <= LIMIT},
        input_bounds={"power": (0, 3000)},
    )


def start(states=4):
    return np.full(states, 348.0)


def draughts():
    return dr.Uncertainty(per_step={"draught": stats.norm(0, 0.05)})


def policy(problem):
    return dr.from_policy(lambda x: 500 + 200 * (349.5 - x[[0, -1]]), problem, batched=True)


def do_mpc_design(states=4, horizon=15):
    warnings.simplefilter("ignore")  # do-mpc lists its missing extras on import.
    import do_mpc

    model = do_mpc.model.Model("continuous")
    T = model.set_variable("_x", "T", (states, 1))
    power = model.set_variable("_u", "power", (2, 1))
    model.set_rhs("T", heating(T, power, model.set_variable("_p", "draught")))
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(n_horizon=horizon, t_step=2.0)
    mpc.settings.supress_ipopt_output()
    cost = ca.sumsqr(model.x["T"] - 352)
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(power=1e-7)
    mpc.bounds["upper", "_x", "T"] = LIMIT
    mpc.bounds["lower", "_u", "power"], mpc.bounds["upper", "_u", "power"] = 0, 3000
    mpc.set_uncertainty_values(draught=np.zeros(1))
    mpc.setup()
    mpc.x0 = start(states)
    mpc.set_initial_guess()
    return mpc
