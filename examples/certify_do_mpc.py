"""Certify a do-mpc design in its own loop, then tighten it without touching it."""

import do_mpc
import numpy as np
from scipy import stats

import drmpc as dr

model = do_mpc.model.Model("continuous")
level = model.set_variable("_x", "level")
pump = model.set_variable("_u", "pump")
model.set_rhs("level", pump - model.set_variable("_p", "drain") * level**0.5)
model.setup()

mpc = do_mpc.controller.MPC(model)
mpc.set_param(n_horizon=6, t_step=0.2)
mpc.settings.supress_ipopt_output()
mpc.set_objective(lterm=-model.x["level"], mterm=-model.x["level"])
mpc.set_rterm(pump=0.1)
mpc.bounds["upper", "_x", "level"], mpc.bounds["upper", "_u", "pump"] = 2.0, 3.0
mpc.set_uncertainty_values(drain=np.array([1.0]))
mpc.setup()
mpc.x0 = x = np.array([1.8])
mpc.set_initial_guess()

drain = dr.Uncertainty(constant={"drain": stats.norm(1, 0.05)})
asked = {"ambiguity": dr.MMDBall(radius=0.01), "max_risk": 0.05}
design = dr.from_do_mpc(mpc)
print(design, end="\n\n")

check = dr.watch_do_mpc(mpc, drain, **asked)
u = mpc.make_step(x)
print(check().certificate, end="\n\n")

plan = dr.CertifiedMPC(design, drain, **asked, tighten=True).plan(x)
print(f"Tightened: pump {plan.u[0]:.3f} in place of {u.item():.3f}; {plan.verdict}")
