"""PC-Gym's own do-mpc controllers over whole runs, through the adapter. It is skipped where pcgym is absent.

    python -m benchmarks.adapters.pc_gym

The reference is `oracle.mpc()`, unedited. The exit code is 1 if any input differs.
"""

import contextlib
import importlib.util
import io
import sys
import warnings

import numpy as np

import drmpc as dr

STEPS = 60
SAME_INPUT = 1e-6  # The oracle sets mpc.u0 after its initial guess, so its first solve starts elsewhere.


def _box(low, high):
    return {"low": np.array(low, dtype=float), "high": np.array(high, dtype=float)}


def _halves(first, second):
    return [first] * (STEPS // 2) + [second] * (STEPS // 2)


def cases():
    """By name, the parameters of an environment."""
    reactor = {
        "model": "cstr",
        "N": STEPS,
        "tsim": 26,
        "SP": {"Ca": _halves(0.85, 0.9)},
        "x0": np.array([0.8, 330, 0.8]),
        "a_space": _box([295], [302]),
        "o_space": _box([0.7, 300, 0.8], [1, 350, 0.9]),
    }
    tanks = {
        "model": "four_tank",
        "N": STEPS,
        "tsim": 1000,
        "SP": {"h3": _halves(0.5, 0.1), "h4": _halves(0.2, 0.3)},
        "x0": np.array([0.141, 0.112, 0.072, 0.42, 0.5, 0.2]),
        "a_space": _box([0.1, 0.1], [10, 10]),
        "o_space": _box([0] * 6, [0.6] * 6),
    }
    disturbed = {
        "disturbances": {"Ti": np.array(_halves(350, 347))},
        "disturbance_bounds": _box([320], [360]),
    }
    limited = {
        "constraints": {"T": [331]},
        "cons_type": {"T": ["<="]},
        "done_on_cons_vio": False,
        "r_penalty": False,
    }
    return {
        "reactor": reactor,
        "reactor, disturbed": reactor | disturbed,
        "reactor, limited": reactor | limited,
        "reactor, input changes": reactor | _input_changes(reactor, first=298.0, most=0.5),
        "four tanks": tanks,
        "four tanks, input changes": tanks | _input_changes(tanks, first=5.0, most=1.0),
    }


def _input_changes(parameters, first, most):
    """The controller decides changes of the input, and its p_fun reads the input before from `mpc.u0`."""
    size = len(parameters["a_space"]["low"])
    changes = _box([-most] * size, [most] * size)
    return {"a_delta": True, "a_0": first, "a_space_act": parameters["a_space"], "a_space": changes}


def adapted_inputs(oracle, states):
    """The adapter's inputs at the states of the oracle's own run, (input, step)."""
    mpc, _ = oracle.setup_mpc()
    x0 = np.array(oracle.x0[: oracle.env.Nx_oracle])
    mpc.x0 = x0
    mpc.set_initial_guess()
    if oracle.use_delta_u:
        mpc.u0 = np.full(mpc.model.n_u, oracle.u_0)
    design = dr.from_do_mpc(mpc)
    u = design.problem.initial_input
    plan = None
    inputs = []
    for x in [x0, *states.T[:-1]]:
        plan = design.plan(x, previous=plan)
        u = u + plan.u if oracle.use_delta_u else plan.u
        plan = plan.applied(u)  # The oracle's loop writes this to mpc.u0.
        inputs.append(u)
    return np.array(inputs).T


def main():
    if importlib.util.find_spec("pcgym") is None:
        print("Skipped, since pcgym is not installed.")
        return 0
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        print("Skipped, since pcgym's own loop calls int() on an array, which needs NumPy below 2.4.")
        return 0
    warnings.simplefilter("ignore")
    from pcgym import make_env
    from pcgym.oracle import oracle

    print("| environment | steps | largest difference of an input |\n|---|---|---|")
    gaps = []
    for name, parameters in cases().items():
        # CasADi warns of each trial point with an empty tank.
        with contextlib.redirect_stderr(io.StringIO()):
            states, inputs = oracle(make_env, parameters).mpc()
            ours = adapted_inputs(oracle(make_env, parameters), states)
        gaps.append(np.abs(ours - inputs[: len(ours)]).max())
        print(f"| {name} | {STEPS} | {gaps[-1]:.2g} |")
    return int(not all(gap <= SAME_INPUT for gap in gaps))


if __name__ == "__main__":
    sys.exit(main())
