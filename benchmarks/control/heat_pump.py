"""The heat pump of `controllers/`: its violations in closed loop, and its step against do-mpc with Bonmin.

    python -m benchmarks.control.heat_pump [--episodes 100] [--steps 48]

The three controllers take turns on the states that the tightened loop's filter estimates, and each has its own
warm start. do-mpc gets the same problem: the exact step, with the commands in transit as further states.
"""

import argparse
import sys
import warnings

import casadi as ca
import numpy as np

import drmpc as dr
from benchmarks.plants import header, line, timed
from controllers import heat_pump as design
from drmpc.control.solvers.integer.containment import contained_bonmin
from models import heat_pump

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import do_mpc

SAME_COST = 1e-4  # Bonmin stops within 1e-5 of the optimum.


def peer(problem):
    plant = problem.model
    model = do_mpc.model.Model("discrete")
    x = model.set_variable("_x", "x", plant.nx)
    in_transit = model.set_variable("_x", "in_transit", heat_pump.DEAD_STEPS)
    u = model.set_variable("_u", "u", input_type_integer=True)
    p = model.set_variable("_tvp", "p", plant.np)
    model.set_rhs("x", plant.step_function()(x, in_transit[0], p))
    model.set_rhs("in_transit", ca.vertcat(in_transit[1:], u))
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    options = {"print_time": False, "bonmin": {"print_level": 0, "sb": "yes", "bb_log_level": 0}}
    mpc.set_param(n_horizon=problem.horizon, t_step=plant.dt, nlpsol_opts=options)
    u = model.u["u"]
    unswitched = problem.stage_function(
        model.x["x"], u, model.tvp["p"], 0, ca.vertcat(u, model.x["in_transit"])
    )
    mpc.set_objective(lterm=unswitched, mterm=ca.DM(0))
    mpc.set_rterm(u=heat_pump.SWITCHING)
    mpc.bounds["lower", "_u", "u"] = 0
    mpc.bounds["upper", "_u", "u"] = 1
    template = mpc.get_tvp_template()

    def forecast(now):
        template.master = ca.DM(problem.parameters_at(round(np.ravel(now)[0] / plant.dt)).ravel())
        return template

    mpc.set_tvp_fun(forecast)
    mpc.prepare_nlp()
    for step in range(problem.reach[0], problem.horizon + 1):  # No input can move the room before.
        mpc.lb_opt_x["_x", step, 0, -1, "x", 0] = heat_pump.LOWEST
        mpc.ub_opt_x["_x", step, 0, -1, "x", 0] = heat_pump.HIGHEST
    mpc.create_nlp()
    mpc.set_initial_guess()
    return mpc


def peer_cost(mpc, plan):
    """do-mpc's optimum of the step that `plan` is about. NaN if it finds none."""
    mpc.u0 = plan.last_input
    mpc.t0 = plan.step * heat_pump.STEP
    with contained_bonmin():
        mpc.make_step(np.concatenate([plan.x, plan.in_transit]))
    return float(mpc.S.oracle()(mpc.opt_x_num, mpc.opt_p_num)[0]) if mpc.solver_stats["success"] else np.nan


def side_by_side(steps):
    """Each step's processor seconds, (step, controller), and the costs of drmpc and do-mpc, (step, 2)."""
    problem = design.problem
    model = problem.model
    mpc = peer(problem)
    rng = np.random.default_rng(0)
    draws = design.uncertainty.draw(model, 1, steps, rng)
    update = design.estimator.start(design.x0)
    x = np.array(design.x0)
    plain = None
    safe = None
    seconds = []
    costs = []
    for step in range(steps):
        reading = {"room": [x[0] + rng.normal(0, heat_pump.measure["room"])]}
        estimate, covariance = update(reading, None if safe is None else safe.u)
        previous = None if safe is None else plain.applied(safe.u)
        plain, plain_seconds = timed(design.nominal.plan, estimate, previous=previous)
        safe, safe_seconds = timed(
            design.controllers["tightened"].plan, estimate, previous=safe, covariance=covariance
        )
        cost, peer_seconds = timed(peer_cost, mpc, plain)
        seconds.append([plain_seconds, safe_seconds, peer_seconds])
        costs.append([plain.cost, cost])
        safe = safe.recovery or safe
        x = model.true_step(x, safe.acting_input, draws.parameters(safe.parameters[0], step)[:, 0])
    return np.array(seconds), np.array(costs)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100, help="days in closed loop")
    parser.add_argument("--steps", type=int, default=48, help="steps that are timed")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore", FutureWarning)
    study = dr.simulate(
        design.controllers,
        design.uncertainty,
        x0=design.x0,
        steps=design.steps,
        episodes=options.episodes,
        estimator=design.estimator,
    )
    print(study, end="\n\n")

    seconds, costs = side_by_side(options.steps)
    medians = np.median(seconds, axis=0)
    header("controller", "median step, ms", "slowest but the first, ms", "times faster")
    for name, median, slowest in zip(
        ("ScenarioMPC", "CertifiedMPC", "do-mpc"), medians, seconds[1:].max(axis=0), strict=True
    ):
        line(name, f"{1e3 * median:.3g}", f"{1e3 * slowest:.0f}", f"{medians[-1] / median:.0f}")
    is_same = np.isclose(*costs.T, rtol=0, atol=SAME_COST, equal_nan=True)
    print(f"\nThe optimum is the same in {is_same.sum()} of {len(is_same)} steps.")
    return int(not is_same.all())


if __name__ == "__main__":
    sys.exit(main())
