"""Two tanks whose pump acts after 3 steps and whose valve after 1, and the same with hand-written delay states."""

from collections import deque

import numpy as np
from scipy import stats

import drmpc as dr

PAST = {"pump": [0.1, 0.5, 0.2, 0.4], "valve": [0.3, 0.1]}
IN_TRANSIT = [0.5, 0.2, 0.4, 0.1]
START = [0.6, 0.2]
RAIN = dr.Uncertainty(per_step={"rain": stats.norm(0, 0.03)})


def levels(a, b, pump, valve, heater, rain, bend):
    return {
        "a": 0.8 * a + 0.4 * pump - bend * a * a * valve + rain,
        "b": 0.3 * a + 0.7 * b - 0.3 * valve + 0.1 * heater,
    }


def limits(**changes):
    return {
        "stage_cost": lambda v: (
            (v.a - 1) ** 2 + (v.b - 0.8) ** 2 + 0.1 * (v.pump**2 + v.valve**2 + v.flow**2) + v.heater**2
        ),
        "input_bounds": {"pump": (0, 1), "valve": (-1, 1)},
        "state_bounds": {"a": (None, 0.95), "flow": (None, 0.8)},
        "input_rate_costs": {"pump": 0.05},
        "constraints": {"supply": lambda v: v.pump + v.valve <= 0.9},
    } | changes


def delayed(bend=0.0, horizon=8, delay=3, **changes):
    model = dr.Model.discrete(
        lambda v: levels(v.a, v.b, v.pump, v.valve, v.heater, v.rain, bend),
        states=["a", "b"],
        inputs=["pump", "valve", "heater"],
        parameters={"rain": 0.0},
        outputs={"flow": lambda v: v.pump + 0.1 * v.a, "piped": lambda v: v.pump},
        delay={"pump": delay, "valve": 1},
    )
    return dr.ControlProblem(model, horizon, **limits(past_inputs=PAST) | changes)


def by_hand(bend=0.0, horizon=8, **changes):
    def step(v):
        pipes = {"p3": v.p2, "p2": v.p1, "p1": v.pump, "v1": v.valve}
        return levels(v.a, v.b, v.p3, v.v1, v.heater, v.rain, bend) | pipes

    model = dr.Model.discrete(
        step,
        states=["a", "b", "p3", "p2", "p1", "v1"],
        inputs=["pump", "valve", "heater"],
        parameters={"rain": 0.0},
        outputs={"flow": lambda v: v.p3 + 0.1 * v.a},
    )
    # Here the flow is a function of states, so its limit would hold at step H too.
    flow = dr.Constraint(lambda v: v.flow <= 0.8, steps=range(1, horizon))
    options = limits(state_bounds={"a": (None, 0.95)}, initial_input={"pump": 0.4, "valve": 0.1}) | changes
    options["constraints"] = options["constraints"] | {"flow": flow}
    return dr.ControlProblem(model, horizon, **options)


class Tanks:
    """The plant in plain Python."""

    def __init__(self, bend=0.0, delay=3):
        self.bend = bend
        self.pump = deque(([0.0] * delay + PAST["pump"])[-delay:])
        self.valve = deque(PAST["valve"][-1:])
        self.x = np.array(START)

    def step(self, u, rain=0.0):
        self.pump.append(u[0])
        self.valve.append(u[1])
        self.acting = [self.pump.popleft(), self.valve.popleft(), u[2]]
        self.flow = self.acting[0] + 0.1 * self.x[0]
        self.x = np.array(list(levels(*self.x, *self.acting, rain, self.bend).values()))
        return self.x
