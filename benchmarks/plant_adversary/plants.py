"""Plants: the equations that drmpc is given, and their solution without it.

Each has one input u, one disturbance d, and an upper limit on its first state x, which d pushes up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import casadi as ca
import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import expm

# Ten instants inside a step and its end, as shares of the step.
INSTANTS = np.arange(1, 12) / 11
NAMES = ("x", "y", "z")


@dataclass(frozen=True)
class Plant:
    """`equations(x, u, d)` takes symbols. `solution(x, u, d)` takes samples, and gives (instant, nx, sample)."""

    equations: Callable
    solution: Callable
    x0: np.ndarray
    noise: float  # The standard deviation of d.
    samples: int  # Of the truth: more where they are cheap.
    dt: float | None = None  # None for a discrete plant.
    reach: int = 1
    limit: float = 1.0
    target: float = 1.5  # Beyond the limit, so that plans press on it.
    input_bounds: tuple = (-3.0, 3.0)
    steady_input: float = 0.0  # It holds x at the limit.
    linear: bool = False
    residual: Callable | None = None  # Of the algebraic variable, which `equations` then takes last.
    options: dict = field(default_factory=dict)
    delay: int = 0  # So many of its last states are inputs in transit, which drmpc keeps by itself.

    @property
    def states(self):
        return list(NAMES[: len(self.x0) - self.delay])

    def told(self, x):
        """What drmpc is given of the state."""
        return x[: len(self.states)]


def linear(A, B, E, x0, dt=None, **fields):
    """x⁺ = A x + B u + E d, or with `dt` the same for x'."""
    system = np.column_stack([A, B, E]).astype(float)
    size = len(system)
    maps = system[None]
    if dt:
        held = np.vstack([system, np.zeros((2, size + 2))])
        maps = np.array([expm(held * dt * share)[:size] for share in INSTANTS])

    def equations(x, u, d):
        terms = [*x, u, d]
        return [sum(float(a) * term for a, term in zip(row, terms, strict=True) if a) for row in system]

    def solution(x, u, d):
        return maps @ np.vstack([x, u, d])

    samples = 20_000 if dt else 50_000
    return Plant(equations, solution, np.array(x0, float), dt=dt, linear=True, samples=samples, **fields)


def first_order(rng, poles):
    pole = rng.uniform(*poles)
    x0 = [rng.uniform(0.3, 0.8)]
    return linear([[pole]], [1], [1], x0, noise=rng.uniform(0.01, 0.04), steady_input=1 - pole)


def chain(rng, degree):
    """The input enters the last of `degree` states in a row, and the disturbance all of them or the last."""
    A = np.diag([1, *rng.uniform(0.3, 0.8, degree - 1)]) + np.diag(rng.uniform(0.5, 1, degree - 1), 1)
    last = np.eye(degree)[-1]
    E = np.ones(degree) if rng.random() < 0.6 else last
    x0 = rng.uniform(0.3, 0.7) * np.eye(degree)[0]
    return linear(A, last, E, x0, noise=rng.uniform(0.005, 0.02), reach=degree)


def dead_time(rng):
    size = rng.integers(2, 4)
    pole = rng.uniform(0.8, 1)
    first, *_, last = np.eye(size)
    A = np.diag(pole * first) + np.eye(size, k=1)
    return linear(A, last, first, 0.6 * first, noise=0.02, reach=int(size), steady_input=1 - pole)


def declared_delay(rng):
    """The plant with dead time, which drmpc is told of by `delay=`."""
    plant = dead_time(rng)
    delay = plant.reach - 1

    def equations(x, u, d):
        return [(1 - plant.steady_input) * x[0] + u + d]

    return replace(plant, equations=equations, delay=delay, options={"delay": {"u": delay}})


def whole_input(rng):
    """One unit of its input moves it by about three standard deviations."""
    x0 = [rng.uniform(0.3, 0.8)]
    return linear([[rng.uniform(0.7, 0.95)]], [0.25], [1], x0, noise=0.08, options={"integer": ["u"]})


def badly_scaled(rng):
    """A cart whose position and speed have units that are up to 10¹⁰ apart."""
    small = 10 ** rng.uniform(-5, -2)
    large = 10 ** rng.uniform(2, 5)
    position, speed = (small, large) if rng.random() < 0.5 else (large, small)
    A = [[0, position / speed], [0, -0.5]]
    push = [0, speed]
    limits = {"limit": position, "target": 1.5 * position}
    return linear(A, push, push, [0.7 * position, 0], dt=0.5, noise=0.1, **limits)


def cart(rng):
    return linear([[0, 1], [0, -rng.uniform(0.5, 1.5)]], [0, 1], [0, 1], [0.6, 0], dt=0.6, noise=0.05)


def stiff(rng):
    rate = 10 ** rng.uniform(2, 4)
    return linear([[-0.5, 1], [0, -rate]], [0, rate], [1, 0], [0.6, 0], dt=0.5, noise=0.05, steady_input=0.5)


def oscillator(rng):
    """It swings past its peak within one step."""
    square = rng.uniform(3.8, 5) ** 2
    push = [0, square]
    return linear([[0, 1], [-square, -0.4]], push, push, [0.5, 0], dt=1.0, noise=0.01, steady_input=1.0)


def saturating(rng):
    """A discrete plant whose disturbance grows with its state."""

    def equations(x, u, d, tanh=ca.tanh):
        return [0.8 * x[0] + tanh(u) + d * (1 + x[0] ** 2 / (1 + x[0] ** 2))]

    def solution(x, u, d):
        return np.array([equations(x, u, d, np.tanh)])

    return Plant(equations, solution, rng.uniform(0.3, 0.8, 1), noise=0.03, steady_input=0.2, samples=50_000)


def riccati_flow(x, c, time):
    """The solution of x' = x² + c. It is infinite once it has run away.

    With g = tan(√c t) / √c, or tanh for c < 0, it is (x + c g) / (1 − x g).
    """
    root = np.sqrt(np.abs(c)) + 1e-150
    angle = root * time
    g = np.where(c > 0, np.tan(angle), np.tanh(angle)) / root
    escaped = np.where(c > 0, angle + np.arctan(x / root) >= np.pi / 2, x * g >= 1)
    return np.where(escaped | ~np.isfinite(x), np.inf, (x + c * g) / (1 - x * g))


def riccati(rate, unit, lag, size, x0, **fields):
    """(x / unit)' = rate ((x / unit)² + u + d − 1), beside a state y' = lag (size u − y) of its own."""

    def equations(x, u, d):
        return [rate * unit * ((x[0] / unit) ** 2 + u + d - 1), lag * (size * u - x[1])]

    def solution(x, u, d):
        times = INSTANTS[:, None]
        first = unit * riccati_flow(x[0] / unit, u + d - 1, rate * times)
        second = size * u + (x[1] - size * u) * np.exp(-lag * times)
        return np.stack([first, second], axis=1)

    return Plant(equations, solution, np.array([x0 * unit, 0]), dt=1.0, samples=10_000, **fields)


def precise(rng):
    """Its disturbance is so small that an ordinary integration error is many standard deviations."""
    limits = {"limit": -1.0, "target": -0.5, "input_bounds": (-3.0, 0.9)}
    noise = 10 ** rng.uniform(-6, -5)
    return riccati(rng.uniform(0.2, 1), 1.0, 0.1, 1.0, rng.uniform(-1.6, -0.5), noise=noise, **limits)


def mixed_scales(rng):
    """A small, fast state beside a large, slow one."""
    unit = 10 ** rng.uniform(-6, -3)
    limits = {"limit": -unit, "target": -0.5 * unit, "input_bounds": (-3.0, 0.9)}
    size = 10 ** rng.uniform(5, 8)
    plant = riccati(rng.uniform(0.6, 1.2), unit, 0.01, size, rng.uniform(-1.8, -0.2), noise=0.005, **limits)
    return replace(plant, x0=np.array([plant.x0[0], size]))


def runaway(rng):
    """Its equilibrium vanishes at u + d = 1, and x then reaches infinity within a step."""
    limits = {"limit": rng.uniform(0.2, 2), "target": -rng.uniform(0.15, 0.35), "input_bounds": (0.0, 0.99)}
    options = {"method": str(rng.choice(["auto", "implicit"]))}
    return riccati(rng.uniform(15, 40), 1.0, 100.0, 1.0, -0.4, noise=0.1, options=options, **limits)


def integrated(rates, dt):
    """The solution of x' = rates(x, u, d) by SciPy, for all samples as one system."""

    def solution(x, u, d):
        def flat(_, state):
            return np.ravel(rates(state.reshape(x.shape), u, d))

        path = solve_ivp(flat, (0, dt), x.ravel(), "DOP853", t_eval=dt * INSTANTS, rtol=1e-8, atol=1e-10)
        return path.y.T.reshape(-1, *x.shape)

    return solution


def pendulum(rng):
    """Upside down, and so unstable."""
    gravity = rng.uniform(0.5, 1.5)

    def equations(x, u, d, sin=ca.sin):
        return [x[1], gravity * sin(x[0]) - 0.5 * x[1] + u + d]

    def rates(x, u, d):
        return equations(x, u, d, np.sin)

    fields = {"noise": 0.1, "dt": 0.4, "steady_input": -gravity * np.sin(1), "samples": 8000}
    return Plant(equations, integrated(rates, fields["dt"]), np.array([0.7, 0]), **fields)


def dae(rng):
    """A tank whose outflow q solves q³ + q = x."""

    def equations(x, u, d, flow):
        return [u + d - flow]

    def rates(x, u, d):
        flow = 2 / np.sqrt(3) * np.sinh(np.arcsinh(1.5 * np.sqrt(3) * x[0]) / 3)
        return equations(x, u, d, flow)

    def residual(x, flow):
        return flow**3 + flow - x[0]

    fields = {"noise": 0.06, "dt": 0.5, "steady_input": 0.68, "samples": 8000, "residual": residual}
    return Plant(equations, integrated(rates, fields["dt"]), rng.uniform(0.4, 0.8, 1), **fields)


PLANTS = {
    "lag": lambda rng: first_order(rng, (0.5, 0.95)),
    "memoryless": lambda rng: first_order(rng, (0.01, 0.1)),
    "integrator": lambda rng: first_order(rng, (1, 1)),
    "unstable": lambda rng: first_order(rng, (1.15, 1.4)),
    "degree 2": lambda rng: chain(rng, 2),
    "degree 3": lambda rng: chain(rng, 3),
    "dead time": dead_time,
    "delay=": declared_delay,
    "integer input": whole_input,
    "saturating": saturating,
    "cart": cart,
    "stiff": stiff,
    "badly scaled": badly_scaled,
    "oscillator": oscillator,
    "precise": precise,
    "mixed scales": mixed_scales,
    "runaway": runaway,
    "pendulum": pendulum,
    "DAE": dae,
}
