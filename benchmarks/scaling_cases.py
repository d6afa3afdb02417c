"""What `benchmarks/scaling.py` times. A case takes its sizes, by default the usual ones, and returns the call."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import drmpc as dr
from benchmarks import scaling_plants as plant
from benchmarks.scaling_plants import ASKED, draughts, start

ROOT = Path(__file__).resolve().parent.parent
BALL = ASKED["ambiguity"]
CASES = {}
REFUSALS = {}


def case(function):
    CASES[function.__name__] = function
    return function


def normal(*shape, mean=0.0, seed=0):
    return np.random.default_rng(seed).normal(mean, 1, shape)


def two_plans(controller, states=4):
    """A cold and a warm plan. Reading `u` raises if one failed."""
    first = controller.plan(start(states))
    return first.u, controller.plan(first.states[1], previous=first).u


def tightened(problem, uncertainty=None, **options):
    uncertainty = uncertainty or draughts()
    return dr.CertifiedMPC(
        dr.ScenarioMPC(problem, uncertainty), uncertainty, **ASKED | {"tighten": True} | options
    )


@case
def model_step(states=4, samples=5000):
    model = plant.problem(states).model
    step = partial(model.step, 348 + normal(states, samples), [500, 500])
    step()  # Compiles the model. Else only a new number of states would pay for that.
    return step


def _scenario_mpc(policy, linear, scenarios=20, horizon=15, states=4, constraints=2):
    def call():
        problem = plant.problem(states, horizon, constraints, linear)
        two_plans(dr.ScenarioMPC(problem, draughts(), scenarios=scenarios, policy=policy), states)

    return call


CASES["scenario_mpc_linear"] = partial(_scenario_mpc, "shared", True)
for _policy in ("shared", "feedback", "recourse"):
    CASES[f"scenario_mpc_{_policy}"] = partial(_scenario_mpc, _policy, False)


@case
def scenario_mpc_robust(scenarios=50, horizon=15):
    problem = plant.problem(horizon=horizon)
    robust = {"robust_cost": BALL, "robust_cvar": BALL}
    return lambda: two_plans(
        dr.ScenarioMPC(problem, draughts(), scenarios=scenarios, cvar_risk=0.2, **robust)
    )


@case
def certified_mpc(samples=5000, horizon=15, states=4, constraints=2):
    problem = plant.problem(states, horizon, constraints)
    return lambda: two_plans(tightened(problem, samples=samples), states)


@case
def certified_mpc_recorded(rows=20_000):
    problem = plant.problem()
    data = (0.05 * normal(rows)).round(3)
    return lambda: two_plans(tightened(problem, dr.Uncertainty(per_step={"draught": data})))


@case
def certified_mpc_state_space(samples=500, horizon=2):
    problem = plant.problem(2, horizon, 1)
    safe = tightened(problem, samples=samples, space="state", tighten=False)
    return partial(safe.plan, start(2))


@case
def certified_mpc_calibrated(horizon=15, constraints=2):
    problem = plant.problem(horizon=horizon, constraints=constraints, linear=True)
    return lambda: two_plans(tightened(problem))


@case
def certified_mpc_shift_set(horizon=15, states=4):
    problem = plant.problem(states, horizon)
    return lambda: two_plans(tightened(problem, ambiguity=dr.ShiftSet(mean=0.3, spread=1.2)), states)


@case
def certified_mpc_prepare(milliseconds=5):
    problem = plant.problem()
    return lambda: tightened(problem, time_limit=milliseconds / 1e3).prepare(start())


@case
def adaptive_mpc(steps=100, constraints=2):
    problem = plant.problem(constraints=constraints)
    adaptive = dr.AdaptiveMPC(dr.ScenarioMPC(problem), max_risk=0.05)
    return partial(dr.simulate, adaptive, draughts(), x0=start(), steps=steps, episodes=1, progress=False)


def _rule(rule, scenarios=20, horizon=5):
    mpc = dr.ScenarioMPC(plant.problem(horizon=horizon), draughts(), scenarios=scenarios)
    return lambda: two_plans(dr.CertifiedMPC(mpc, draughts(), **ASKED, tighten=rule))


CASES["gradient_backoff"] = partial(_rule, dr.GradientBackoff(0.1))
CASES["kernel_backoff"] = partial(_rule, dr.KernelBackoff(0.1))


@case
def tube_mpc(steps=30, samples=5000, horizon=15, states=4):
    problem = plant.problem(states, horizon, linear=True).replace(state_bounds={"T": (290, 400)})
    return lambda: two_plans(dr.TubeMPC(problem, draughts(), **ASKED, steps=steps, samples=samples), states)


@case
def from_classifier(rows=300):
    from sklearn.svm import SVC

    points = normal(rows, 2)
    svc = SVC().fit(points, points.sum(axis=1) + normal(rows, seed=1) < 2)
    problem = plant.problem(2)

    def call():
        decision = dr.from_classifier(svc)
        learned = problem.replace(
            constraints={"safe": lambda v: decision(*(v.T[k] - 349 for k in (0, 1))) >= 0}
        )
        two_plans(tightened(learned), 2)

    return call


@case
def from_do_mpc(horizon=15, states=2):
    mpc = plant.do_mpc_design(states, horizon)
    return lambda: two_plans(dr.CertifiedMPC(dr.from_do_mpc(mpc), draughts(), **ASKED, tighten=True), states)


@case
def watch_do_mpc(horizon=15, states=2):
    mpc = plant.do_mpc_design(states, horizon)
    mpc.make_step(start(states))
    return lambda: dr.watch_do_mpc(mpc, draughts(), **ASKED)().u


@case
def problem_from_do_mpc(horizon=15, states=4):
    mpc = plant.do_mpc_design(states, horizon)
    return lambda: dr.problem_from_do_mpc(mpc)


@case
def from_policy(samples=5000, horizon=15):
    policy = plant.policy(plant.problem(horizon=horizon))
    return lambda: two_plans(dr.CertifiedMPC(policy, draughts(), **ASKED, samples=samples))


@case
def certify_and_print(steps=20, constraints=3):
    margins = {f"c{k}": normal(5000, steps, mean=-3.5, seed=k) for k in range(constraints)}
    return lambda: str(dr.certify(margins, BALL, max_risk=0.05))


@case
def largest_radius(samples=5000, steps=20):
    return dr.certify({"c": normal(samples, steps, mean=-3.5)}, BALL, max_risk=0.05).largest_radius


def _worst_cases(ambiguity, samples=1000):
    margins = normal(samples, mean=-2.5)
    box = dr.Box(-10, 5)
    return lambda: (
        dr.worst_case_probability(margins, ambiguity),
        dr.worst_case_quantile(margins, ambiguity, risk=0.1),
        dr.worst_case_cvar(margins, ambiguity, risk=0.1, support=box),
        dr.worst_case_expectation(margins, ambiguity, loss=lambda x: np.abs(x[:, 0]), support=box),
    )


for _name, _set in {
    "gaussian": BALL,
    "laplace": dr.MMDBall(0.01, dr.LaplaceKernel()),
    "matern": dr.MMDBall(0.01, dr.MaternKernel()),
    "polynomial": dr.MMDBall(0.01, dr.PolynomialKernel(2)),
    "wasserstein": dr.WassersteinBall(0.01),
    "kl": dr.KLBall(0.01),
    "total_variation": dr.TotalVariationBall(0.01),
    "moments": dr.MomentSet(2),
}.items():
    CASES[f"worst_cases_{_name}"] = partial(_worst_cases, _set)


@case
def worst_case_in_space(samples=1000, dimensions=2):
    ellipsoid = dr.Ellipsoid(np.zeros(dimensions), (7 + 2 * dimensions) * np.eye(dimensions))
    return partial(dr.worst_case_probability, normal(samples, dimensions), BALL, safe=ellipsoid)


@case
def worst_case_polytope(faces=6):
    angles = np.linspace(0, 2 * np.pi, faces, endpoint=False)
    safe = dr.Polytope(np.c_[np.cos(angles), np.sin(angles)], np.full(faces, 3))
    return partial(dr.worst_case_probability, normal(300, 2), BALL, safe=safe)


@case
def risk_curve(samples=1000, radii=10):
    return partial(dr.risk_curve, normal(samples, mean=-2.5), BALL, np.linspace(0.001, 0.1, radii))


def _two_samples(function, samples=2000, dimensions=1):
    return partial(function, normal(samples, dimensions), normal(samples, dimensions, mean=0.1, seed=1))


CASES["mmd"] = partial(_two_samples, dr.mmd)
CASES["covering_radius"] = partial(_two_samples, partial(dr.covering_radius, confidence=0.9))
CASES["bootstrap_radius"] = partial(_two_samples, lambda a, _: dr.bootstrap_radius(a))


@case
def covering_radius_of_a_plan(samples=5000, horizon=15):
    safe = tightened(plant.problem(horizon=horizon), samples=samples)
    return partial(safe.covering_radius, safe.plan(start()), dr.shift(draughts(), spread=1.2))


@case
def explain_radius(samples=2000):
    return partial(dr.explain_radius, BALL, normal(samples))


@case
def formulas(samples=2000, decisions=20):
    margins = normal(samples, mean=-3)
    return lambda: (
        dr.cantelli_bound(margins),
        dr.clopper_pearson_bound(decisions, samples),
        dr.concentration_radius(samples),
        dr.scenario_count(risk=20 / samples, confidence=0.99, decisions=decisions),
        dr.scenario_prior_bound(samples, decisions),
        dr.scenario_posterior_bound(samples, decisions),
    )


@case
def minimize_worst_case(decisions=2):
    import cvxpy as cp

    def call():
        orders = cp.Variable(decisions)
        targets = np.linspace(0.5, 1.5, decisions)
        dr.minimize_worst_case(
            lambda d: cp.norm1(orders - d[0] * targets), normal(200), BALL, support=dr.Box(-5, 5)
        )

    return call


@case
def chance_constraint(samples=200):
    import cvxpy as cp

    def call():
        order = cp.Variable()
        enough = dr.ChanceConstraint(lambda d: d[0] - order, risk=0.3)
        dr.minimize_worst_case(
            lambda d: cp.abs(order - d[0]), normal(samples), BALL, support=dr.Box(-6, 6), constraints=[enough]
        )

    return call


def _study(episodes=200, steps=20, states=4, constraints=2, **options):
    policy = plant.policy(plant.problem(states, constraints=constraints))
    return dr.simulate(
        policy, draughts(), x0=start(states), steps=steps, episodes=episodes, progress=False, **options
    )


@case
def simulate_and_print(episodes=200, steps=20, states=4, constraints=2):
    return lambda: str(_study(episodes, steps, states, constraints))


@case
def simulate_certified(episodes=2, steps=5):
    safe = tightened(plant.problem(), scope="first_step")
    return partial(dr.simulate, safe, draughts(), x0=start(), steps=steps, episodes=episodes)


@case
def simulate_with_ekf(episodes=10, steps=20, states=4):
    ekf = dr.ExtendedKalmanFilter(plant.problem(states), draughts(), measure={"T": 0.05})
    return partial(_study, episodes, steps, states, estimator=ekf)


@case
def from_do_mpc_estimator(episodes=10, steps=20):
    mpc = plant.do_mpc_design()
    feedback = sys.modules["do_mpc"].estimator.StateFeedback(mpc.model)
    return lambda: _study(episodes, steps, estimator=dr.from_do_mpc_estimator(feedback), measure={"T": 0.05})


@case
def save_and_load(episodes=1000, steps=20):
    study = _study(episodes, steps)
    return lambda: (study.save("saved", overwrite=True), dr.load("saved"))


@case
def report(episodes=200, steps=20, states=4, constraints=2):
    return partial(_study(episodes, steps, states, constraints).report, "report.html", overwrite=True)


@case
def shift(episodes=1000, steps=20):
    model = plant.problem().model
    return lambda: dr.shift(draughts(), mean=0.5, tails=3, outliers=0.01).draw(model, episodes, steps, 0)


@case
def sweep(shifts=3, episodes=50):
    policy = plant.policy(plant.problem())
    means = {"mean": np.linspace(0, 1, shifts).tolist()}
    return partial(dr.sweep, policy, draughts(), shift=means, x0=start(), steps=20, episodes=episodes)


@case
def worst_case_shift(samples=5000, constraints=2):
    safe = tightened(plant.problem(constraints=constraints), scope="first_step")
    return partial(dr.worst_case_shift, safe, safe.plan(start() + 1.5), samples=samples)


@case
def shift_monitor(samples=3000, residuals=1000, dimensions=1):
    before = normal(samples, dimensions)
    after = normal(residuals, dimensions, seed=1)
    return lambda: dr.ShiftMonitor(before, BALL).observe(after)


@case
def audit_of_states(starts=10, samples=5000):
    mpc = dr.ScenarioMPC(plant.problem())
    box = dr.Box(start() - 5, start())
    return partial(dr.audit, mpc, draughts(), x0=box, states=starts, samples=samples, **ASKED)


@case
def audit_in_closed_loop(episodes=1000, steps=20):
    policy = plant.policy(plant.problem())
    return partial(dr.audit, policy, draughts(), x0=start(), steps=steps, episodes=episodes, **ASKED)


@case
def certify_log(runs=1000, steps=20, constraints=2):
    log = {"T": normal(runs, steps, mean=345)}
    limits = [f"T <= {350 + k}" for k in range(constraints)]
    return partial(dr.certify_log, log, limits, **ASKED)


@case
def recorded_dependence(rows=20_000):
    return partial(dr.recorded_dependence, dr.Uncertainty(per_step={"w": normal(rows)}))


@case
def read_table(rows=20_000, columns=5):
    names = ",".join(f"c{k}" for k in range(columns))
    np.savetxt("table.csv", normal(rows, columns), "%.4f", ",", header=names, comments="")
    return partial(dr.read_table, "table.csv")


@case
def read_log(rows=20_000, columns=5):
    return partial(dr.read_log, *read_table(rows, columns).args)


@case
def fit_disturbances(rows=20_000, disturbances=1):
    model = dr.Model.linear(0.5, 1, np.ones((1, disturbances)))
    log = {"w": normal(rows, disturbances).cumsum(axis=0)}
    return partial(dr.fit_disturbances, dr.ControlProblem(model, 5), log, ["w"])


def _design_file(episodes=500, steps=20):
    Path("design.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\n"
        "import drmpc as dr\nfrom benchmarks import scaling_plants as plant\n"
        "controllers, uncertainty = {'P': plant.policy(plant.problem())}, plant.draughts()\n"
        f"x0, episodes, steps = plant.start(), {episodes}, dr.option('steps', {steps})\n",
        "utf-8",
    )
    return "design.py"


def _command(*arguments):
    """The first run leaves bytecode, as pip does. Without it, most of the time goes into compiling the libraries."""
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(Path.cwd() / "bytecode"),
    }
    command = [sys.executable, "-m", "drmpc", *arguments]
    return partial(subprocess.run, command, env=environment, check=True, capture_output=True)


@case
def load_design():
    return partial(dr.load_design, _design_file())


@case
def command_simulate(episodes=500, steps=20):
    return _command("simulate", _design_file(episodes, steps), "--out", f"{episodes}-{steps}", "--overwrite")


@case
def command_certify(episodes=500, steps=20):
    return _command("certify", _design_file(episodes, steps), "--radius", "0.01", "--max-risk", "0.2")


@case
def command_report(episodes=500):
    _study(episodes).save("saved", overwrite=True)
    return _command("report", "saved")


def _huge(*shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(-1.0, shape)


def _huge_file():
    with open("log.csv", "w", encoding="utf-8") as file:
        file.write("run,step,T\n")
        file.truncate(3 * 2**30)
    return "log.csv"


def _refuse_minimize():
    import cvxpy as cp

    x = cp.Variable()
    return partial(
        dr.minimize_worst_case, lambda d: cp.abs(x - d[0]), normal(100_001), BALL, support=dr.Box(-9, 9)
    )


def _wide_problem(size):
    return dr.ControlProblem(
        dr.Model.linear(np.eye(size), np.eye(size)), 1000, stage_cost=lambda v: v.x.T @ v.x
    )


_probability = dr.worst_case_probability
for _name, _refusal in {
    "horizon": lambda: partial(plant.problem, horizon=1001),
    "size of a quantity": lambda: partial(plant.problem, states=1001),
    "decisions": lambda: partial(dr.ScenarioMPC, _wide_problem(3), dr.Uncertainty(), robust_cost=BALL),
    "states and inputs": lambda: partial(dr.ScenarioMPC, _wide_problem(120)),
    "scenarios": lambda: partial(dr.ScenarioMPC, plant.problem(), draughts(), scenarios=100_001),
    "large model": lambda: partial(dr.ScenarioMPC, plant.problem(40, 150), draughts(), scenarios=100_000),
    "draws": lambda: partial(draughts().draw, plant.problem().model, 10**6, 1000, 0),
    "samples": lambda: partial(_probability, _huge(10**8), BALL),
    "dimensions": lambda: partial(_probability, normal(1000, 201), BALL, safe=dr.Box(-3, 3)),
    "finite support": lambda: partial(_probability, normal(10**6), BALL, support=normal(10**6, seed=1)),
    "transport": lambda: partial(
        dr.worst_case_expectation,
        normal(10**4),
        dr.WassersteinBall(0.1),
        loss=lambda x: x[:, 0],
        support=normal(10**4, seed=1),
    ),
    "moments": lambda: partial(_probability, normal(500, 10), dr.MomentSet(6), safe=dr.Box(-3, 3)),
    "margins": lambda: partial(dr.certify, {"a": _huge(10**6, 201)}, BALL, max_risk=0.05),
    "margins in all": lambda: partial(
        dr.certify, dict.fromkeys("abc", _huge(10**6, 70)), BALL, max_risk=0.05
    ),
    "rollouts": lambda: partial(tightened, plant.problem(), samples=10**12),
    "tube": lambda: partial(dr.TubeMPC, plant.problem(linear=True), draughts(), **ASKED, steps=10**6),
    "samples of kernel DRO": _refuse_minimize,
    "steps": lambda: partial(_study, 1, 10**7 + 1),
    "stored values": lambda: partial(_study, 10**7, 100),
    "audited states": lambda: partial(
        dr.audit,
        plant.policy(plant.problem()),
        draughts(),
        x0=dr.Box(start() - 5, start()),
        states=10**6,
        **ASKED,
    ),
    "disturbances": lambda: fit_disturbances(disturbances=51),
    "log file": lambda: partial(dr.certify_log, _huge_file(), "T <= 0", **ASKED),
    "log values": lambda: partial(dr.certify_log, {"T": _huge(10**5, 1000)}, "T <= 0", **ASKED),
    "log steps": lambda: partial(dr.certify_log, {"T": _huge(30, 100_001)}, "T <= 0", **ASKED),
}.items():
    REFUSALS[f"refuse {_name}"] = _refusal
