"""Find the starts from which a PI controller overshoots its limit."""

from scipy import stats

import drmpc as dr

room = dr.Model.continuous(
    lambda v: {"T": 0.1 * (v.outside - v.T) + v.heat},
    states=["T"],
    inputs=["heat"],
    parameters={"outside": 10.0},
    dt=0.5,
)
problem = dr.ControlProblem(room, 12, state_bounds={"T": (None, 22.5)}, input_bounds={"heat": (0, 4)})


class PI:
    total = 0.0

    def __call__(self, x):
        self.total += 21 - x[0]
        return 21 - x[0] + 0.25 * self.total


weather = dr.Uncertainty(per_step={"outside": stats.norm(10, 2)})
controller = dr.from_policy(PI, problem, factory=True)
asked = {"ambiguity": dr.MMDBall(radius=0.01), "max_risk": 0.05}
print(dr.audit(controller, weather, x0=dr.Box(12, 21), states=8, samples=1000, **asked))
