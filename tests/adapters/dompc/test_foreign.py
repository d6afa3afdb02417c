"""Sparse expressions, controllers that are no MPC, and Ctrl-C."""

import casadi as ca
import numpy as np
import pytest

import drmpc as dr
from tests.adapters.dompc.designs import do_mpc, linear_design, start


@pytest.mark.parametrize("symbols", ["SX", "MX"])
def test_sparse_expressions(symbols):
    model = do_mpc.model.Model("discrete", symbols)
    x = model.set_variable("_x", "x", (2, 1))
    model.set_rhs("x", 0.9 * x + model.set_variable("_u", "u", (2, 1)))
    model.set_expression("diagonal", ca.diag(x))
    model.set_expression("tenfold", 10 * x[0])
    model.setup()
    mpc = start(model, n_horizon=2)
    cost = ca.sumsqr(model.x["x"] - 9)
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(u=0.0)
    mpc.set_nl_cons("caps", ca.diag(model.u["u"]), ub=1.0)
    mpc.set_nl_cons("first", model.u["u", 0], ub=0.75)
    mpc.setup()
    design = dr.from_do_mpc(mpc)
    observed = design.problem.model.observe([1.0, 2.0], [0.0, 0.0])
    assert observed["diagonal"].tolist() == [1, 0, 0, 2]
    assert observed["tenfold"] == 10
    assert design.problem.rows == ("caps[0]", "caps[3]", "first")
    assert design.plan([0, 0], backoff={"caps[3]": 0.5, "first": 0.5}).u == pytest.approx(
        [0.25, 0.5], abs=1e-6
    )


def test_the_advice_for_an_lqr_gives_its_gain():
    mpc = linear_design()

    def build():
        lqr = do_mpc.controller.LQR(mpc.model)
        lqr.set_param(t_step=0.1)
        lqr.set_objective(Q=np.eye(1), R=np.eye(1))
        lqr.setup()
        return lqr

    with pytest.raises(TypeError, match=r"lambda: lambda x, own=build\(\): own.make_step\(x\[:, None\]\)"):
        dr.from_do_mpc(build)
    problem = dr.problem_from_do_mpc(mpc)
    policy = dr.from_policy(lambda: lambda x, own=build(): own.make_step(x[:, None]), problem, factory=True)  # noqa: B008
    riccati = (0.81 + np.sqrt(0.81**2 + 4)) / 2
    assert policy.plan([-1.0]).u == pytest.approx([0.9 * riccati / (1 + riccati)])


def test_a_network_is_not_taken_for_a_builder():
    network = type("ApproxMPC", (), {"__module__": "do_mpc.approximateMPC", "__call__": lambda self, x: x})
    with pytest.raises(TypeError, match="from_policy"):
        dr.from_do_mpc(network())


class Interrupted:
    """A solver that ends as IPOPT does on Ctrl-C."""

    def __init__(self, solver):
        self._solver = solver

    def __call__(self, **arguments):
        return self._solver(**arguments)

    def stats(self):
        return {"success": False, "return_status": "NonIpopt_Exception_Thrown"}


def test_ctrl_c_is_no_failed_solve():
    mpc = linear_design()
    mpc.S = Interrupted(mpc.S)
    with pytest.raises(KeyboardInterrupt):
        dr.from_do_mpc(mpc).plan([0.0])
