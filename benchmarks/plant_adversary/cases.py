"""Draws a case from its number. The recipes take turns, and each leaves some choices to chance."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.plant_adversary.claims import FIRST_RELEASE, Ball
from benchmarks.plant_adversary.plants import PLANTS, Plant
from benchmarks.plant_adversary.sources import DEPENDENT, MATRICES, SHAPES, Source

FIRST_ORDER = ("lag", "integrator", "unstable")
DELAYED = ("degree 2", "degree 3", "dead time")
DISCRETE = (*FIRST_ORDER, *DELAYED, "saturating")
ORDINARY = (*DISCRETE, "cart", "stiff", "badly scaled", "pendulum", "DAE")
INDEPENDENT = ("distribution", "function")
ALL_SETS = ("MMD", "KL", "total variation", "Wasserstein", "radius 0")
# Shifts cannot accumulate in these, so a miss under them has another cause.
PLAIN_SETS = ("radius 0", "radius 0", "Wasserstein")

ANYTHING = {
    "check": ("plan",),
    "plant": ORDINARY,
    "source": (*INDEPENDENT, "constant", "state error", "flat records", "trajectories"),
    "policy": ("nominal", "shared", "feedback", "recourse", "from_policy"),
    "wrapper": ("none", "none", "pass-through", "inputs only", "nested", "applied"),
    "forecast": ("none", "none", "profile", "argument"),
    "set": ALL_SETS,
    "space": ("default", "default", "default", "margin"),
    "scope": ("default", "default", "first_step"),
    "tighten": ("yes", "yes", "no"),
    "limits": ("state", "state and input"),
    "samples": ("given",),
    "risk": ("each step",),
    "moves": ("free",),
}
# One thing at a time: what a recipe does not name is as plain as can be.
PLAIN = ANYTHING | {
    "plant": ("lag", "integrator"),
    "source": INDEPENDENT,
    "policy": ("nominal", "shared"),
    "wrapper": ("none",),
    "forecast": ("none",),
    "set": PLAIN_SETS,
    "space": ("default",),
    "limits": ("state",),
}
RUNNING = PLAIN | {"check": ("loop",), "scope": ("first_step",), "tighten": ("yes",)}
DO_MPC = PLAIN | {"policy": ("do-mpc", "do-mpc tree")}
RECIPES = {
    "anything": ANYTHING,
    "accumulating shifts": PLAIN
    | {"set": ("KL", "total variation", "MMD"), "scope": ("default",), "tighten": ("yes",)},
    "first step": PLAIN
    | {"plant": DELAYED, "policy": ("nominal", "feedback", "recourse"), "scope": ("first_step",)},
    "coming back": RUNNING | {"plant": ("integrator", "unstable")},
    "integration error": PLAIN | {"plant": ("precise",)},
    "mixed scales": PLAIN | {"plant": ("mixed scales",)},
    "runaway": PLAIN | {"plant": ("runaway",), "policy": ("nominal",), "tighten": ("no",)},
    "forecast": PLAIN | {"forecast": ("profile on a drawn name", "argument on a drawn name", "argument")},
    "clock": PLAIN | {"source": ("trajectories",)},
    "dependent records": PLAIN | {"source": DEPENDENT, "set": ("radius 0",)},
    "constants": RUNNING | {"check": ("study",), "source": ("constant",), "tighten": ("yes", "no")},
    "hold-out": PLAIN
    | {
        "plant": ("memoryless",),
        "source": ("few records",),
        "policy": ("shared",),
        "wrapper": ("pass-through", "inputs only", "nested"),
        "set": ("radius 0",),
        "scope": ("default",),
        "tighten": ("no",),
    },
    "applied input": PLAIN | {"wrapper": ("applied",)},
    "matrix draws": DO_MPC | {"source": MATRICES},
    "between instants": PLAIN | {"plant": ("oscillator",)},
    "tube": RUNNING
    | {"check": ("tube",), "plant": (*FIRST_ORDER, "degree 2"), "policy": ("tube",), "set": ALL_SETS},
    "do-mpc": DO_MPC | {"plant": (*DISCRETE, "cart"), "set": ALL_SETS, "check": ("plan", "plan", "loop")},
    "any loop": RUNNING
    | {
        "plant": (*FIRST_ORDER, *DELAYED, "cart", "stiff"),
        "policy": ("nominal", "shared", "feedback"),
        "wrapper": ("none", "pass-through"),
        "set": ALL_SETS,
        "scope": ("default", "first_step"),
    },
    "any study": RUNNING | {"check": ("study",), "plant": (*DISCRETE, "cart"), "set": ALL_SETS},
    "episodes": PLAIN
    | {"check": ("episodes",), "plant": (*DISCRETE, "cart"), "policy": ("from_policy",), "set": ALL_SETS},
    "state space": PLAIN
    | {"set": ("MMD",), "space": ("state",), "scope": ("first_step",), "tighten": ("no",)},
}
EITHER_SAMPLES = {"samples": ("given", "default")}
EITHER_RISK = {"risk": ("each step", "each step", "joint")}
# A feature of the plant or the policy, beside each way to get a figure.
SEAMS = PLAIN | EITHER_SAMPLES | EITHER_RISK
SEAMS |= {
    "check": ("plan", "plan", "plan", "loop", "study"),
    "policy": ("nominal", "shared", "feedback"),
    "set": (*ALL_SETS, "shifts"),
}
LATER_RECIPES = {
    "shift set": ANYTHING
    | EITHER_SAMPLES
    | {
        "plant": tuple(plant for plant in ORDINARY if plant != "DAE"),
        "source": (*INDEPENDENT, "constant", "state error", "flat records"),
        "policy": ("nominal", "shared", "feedback", "recourse"),
        "set": ("shifts",),
        "space": ("default",),
    },
    "calibration": ANYTHING
    | {"plant": (*FIRST_ORDER, *DELAYED, "cart", "oscillator"), "samples": ("default",)},
    "calibrating rows": PLAIN
    | {
        "plant": ("memoryless", "lag", "cart", "oscillator"),
        "source": ("flat records", "trajectories", "few records"),
        "wrapper": ("none", "pass-through", "inputs only", "nested", "applied"),
        "tighten": ("yes",),
        "samples": ("default",),
    },
    "more samples": ANYTHING
    | {"plant": ("saturating", "saturating", "pendulum"), "source": INDEPENDENT, "samples": ("default",)},
    "joint risk": ANYTHING | EITHER_SAMPLES | {"plant": (*DISCRETE, "cart"), "risk": ("joint",)},
    "delay": SEAMS | {"plant": ("delay=",), "limits": ("state", "state and input")},
    "blocks": SEAMS | {"plant": (*FIRST_ORDER, "degree 2"), "moves": ("blocks",)},
    "Riccati gains": SEAMS | {"plant": ("lag", "degree 2", "delay=", "saturating"), "policy": ("riccati",)},
    "integer inputs": SEAMS | {"plant": ("integer input",)},
    "adaptive": PLAIN | {"check": ("adaptive",), "plant": (*FIRST_ORDER, "delay="), "policy": ("nominal",)},
    "stopping audit": RECIPES["episodes"] | EITHER_RISK | {"check": ("audit",)},
}
if not FIRST_RELEASE:
    RECIPES |= LATER_RECIPES
# The widest recipe takes every third turn.
TURNS = (*RECIPES, *["anything"] * (len(RECIPES) // 2 - 1))
TIME_LIMITS = (5e-4, 2e-2)  # In seconds: from no samples at all to as many as without a limit


@dataclass(frozen=True)
class Case:
    number: int
    labels: dict  # The recipe and each choice. Each pair is a family of cases.
    plant: Plant
    source: Source
    ball: Ball
    horizon: int
    clock: int  # The step at which the plan is made.
    max_risk: float
    samples: int  # drmpc is given them unless it is to choose.
    forecast: np.ndarray  # The known part of the disturbance, by step.
    cap: float | None  # The limit on u + x / 2, with x in units of its own limit.
    seed: int
    time_limit: float | None = None

    @property
    def may_refuse(self):
        """Whether the manual lets drmpc give no figure."""
        if self.source.kind == "matrix function":
            return FIRST_RELEASE
        doubtful_records = self.source.kind in (*DEPENDENT, "few records")
        return doubtful_records or "drawn name" in self.labels["forecast"] or self.labels["policy"] == "tube"

    @property
    def allowed(self):
        """The argument that asks for `max_risk`, at each step or of any violation."""
        return {"max_joint_risk" if self.labels["risk"] == "joint" else "max_risk": self.max_risk}

    @property
    def reaches(self):
        """By row, the first step that the input can move."""
        return {"x_upper": self.plant.reach} | ({} if self.cap is None else {"cap": 0})


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def make_source(rng, kind, plant, check):
    source = Source(kind, pick(rng, ("normal", *SHAPES)), plant.noise, phase=rng.uniform(0, 2 * np.pi))
    period = pick(rng, (None, None, 1, 3))
    if kind == "constant":
        # What a study's states reveal of the constant has a closed form if all is normal.
        shape = "normal" if check == "study" else source.shape
        return replace(source, shape=shape, noise=plant.noise / 2, constant=plant.noise)
    if kind == "matrix distribution":
        return replace(source, shape="normal")
    if kind == "state error":
        return replace(source, error=0.02 * abs(plant.limit))
    if kind == "trajectories" and not FIRST_RELEASE:
        return replace(source, period=period)
    return source


def make_ball(rng, labels, plant):
    kind = labels["set"]
    space = None if labels["space"] == "default" else labels["space"]
    if kind == "radius 0":
        return Ball(pick(rng, ("MMD", "KL", "total variation")), 0.0, space)
    if kind == "shifts":
        return Ball(kind, pick(rng, (0.0, 0.003)), mean=rng.uniform(0, 0.5), spread=rng.uniform(1, 1.4))
    if kind == "Wasserstein":
        order = pick(rng, (1, 2))
        radius = rng.uniform(0.002, 0.02) * order**2
        if plant.linear and rng.random() < 0.5:
            return Ball(kind, radius, space, order, relative=True)
        return Ball(kind, radius * plant.noise * abs(plant.limit), space, order)
    return Ball(kind, rng.uniform(0.003, 0.025), space)


def make_case(number, seed=0, timed=False):
    rng = np.random.default_rng([seed, number])
    recipe = TURNS[number % len(TURNS)]
    labels = {"recipe": recipe} | {name: pick(rng, choices) for name, choices in RECIPES[recipe].items()}
    plant = PLANTS[labels["plant"]](rng)
    source = make_source(rng, labels["source"], plant, labels["check"])
    horizon = 10 if source.kind == "few records" else plant.reach + int(rng.integers(2, 6))
    is_timed = source.kind == "trajectories" or labels["forecast"] != "none"
    clock = int(rng.integers(0, 4)) if is_timed else 0
    forecast = plant.noise * rng.uniform(-1, 3, clock + horizon + 1) * (labels["forecast"] != "none")
    cap = plant.steady_input + rng.uniform(0.45, 0.8)
    return Case(
        number=number,
        labels=labels,
        plant=plant,
        source=source,
        ball=make_ball(rng, labels, plant),
        horizon=horizon,
        clock=clock,
        max_risk=pick(rng, (0.05, 0.1, 0.2)),
        samples=pick(rng, (1000, 2000, 5000)),
        forecast=forecast,
        cap=None if labels["limits"] == "state" else cap,
        seed=int(rng.integers(2**31)),
        time_limit=float(np.exp(rng.uniform(*np.log(TIME_LIMITS)))) if timed else None,
    )
