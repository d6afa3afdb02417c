"""`ShiftSet` on the draws of a plan. Truth comes from closed forms, and from plants written in NumPy."""

import itertools
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np
import pytest
from scipy import integrate, stats

import drmpc as dr
from drmpc.assurance.certifying.margins import MarginReader
from drmpc.assurance.certifying.requirement import read_requirement
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.modeling.moments import moments
from tests.assurance.plants import NOISE, SPREAD, certified, problem

SHIFTS = dr.ShiftSet(mean=0.3, spread=1.2, outliers=0.002)
WITH_BALL = dr.ShiftSet(mean=0.3, spread=1.2, ball=dr.MMDBall(0.005))
STEPS = np.arange(1, 4)


def walk_risk(plan, outliers=0.002):
    """The worst risk of a random walk of normal steps."""
    room = (1 - plan.x[0] - np.cumsum(plan.inputs[:, 0])) / SPREAD
    return 1 - (1 - outliers) ** STEPS * stats.norm.cdf((room - 0.3 * STEPS) / (1.2 * np.sqrt(STEPS)))


def enclosed(plan, uncertainty, draws, whole_steps=False):
    """The lowest and highest margins, (row, step, sample)."""
    reader = MarginReader(read_requirement(plan.problem, uncertainty, WITH_BALL, 0.05, None), uncertainty)
    rollout = plan.rollout(draws)
    samples = SampleSet(uncertainty, draws, np.ones(draws.steps, np.int64))
    table = reader.read(plan, samples, rollout.margins, rollout.errors, whole_steps=whole_steps)
    return table.lowest.reshape(rollout.margins.shape), table.values.reshape(rollout.margins.shape)


def moved(uncertainty, model, draws, group, spread, drift):
    mean, deviation = (column[:, None] for column in moments(uncertainty, model, group))
    return mean + spread * (getattr(draws, group) - mean) + drift * deviation


def test_a_tightened_random_walk_meets_the_closed_form():
    plan = certified(ambiguity=SHIFTS).plan([0.0])
    assert plan.verdict == "met"
    assert (walk_risk(plan) <= plan.certificate.risk["wall"]).all()
    assert (walk_risk(plan) > 0.044).all()
    assert plan.certificate.space == "draws"
    assert "step 3 holds 3 draws, so outliers alone add 0.599%" in plan.certificate.to_dict()["covers"]


def test_an_affine_margin_attains_its_bounds_for_each_entry_by_name():
    model = dr.Model.linear(A=-0.8, B=1, E=[[1.0, -2.0]])
    noise = dr.Uncertainty(
        per_step={"w": stats.expon(1, [0.1, 0.2])}, initial_state={"x": stats.uniform(0, 0.1)}
    )
    plan = dr.Plan.create(dr.ControlProblem(model, 3, state_bounds={"x": (None, 1)}), [0.0], np.zeros(3))
    shifts = dr.ShiftSet(mean={"w": [0.1, 0.5]}, spread={"w": [2, 1.5], "x": 3})
    reader = MarginReader(read_requirement(plan.problem, noise, shifts, 0.05, None), noise)
    draws = noise.draw(model, 50, 3, rng=0)
    rollout = plan.rollout(draws)
    table = reader.read(plan, SampleSet(noise, draws, np.ones(3, np.int64)), rollout.margins, rollout.errors)

    worst = np.full(50, -np.inf)
    drifts = np.array([1, -1, 1])[:, None, None] * np.array([[0.1], [-0.5]])
    for first, second, start in itertools.product([0, 2], [0, 1.5], [0, 3]):
        x = moved(noise, model, draws, "initial_state", start, 0)[0]
        for w in moved(noise, model, draws, "per_step", np.array([[first], [second]]), drifts):
            x = -0.8 * x + w[0] - 2 * w[1]
        worst = np.maximum(worst, x - 1)
    np.testing.assert_allclose(table.values[-1], worst, atol=1e-12)


@pytest.mark.parametrize("gain", [None, np.array([[-0.1, -0.3]])], ids=["shared", "feedback"])
def test_a_linear_plant_attains_both_bounds_over_a_long_run(gain):
    """There are more drifts than a nonlinear plant keeps generators for, and the samples fill no whole panel."""
    steps = 100
    A = np.array([[0.9, 0.4], [-0.4, 0.9]])
    B = np.array([[0.0], [1.0]])
    model = dr.Model.linear(A, B, E=[1.0, 0.5])
    task = dr.ControlProblem(model, steps, state_bounds={"x": (-1, 1)})
    policy = dr.Policy(np.zeros((steps, 1)), gain, np.zeros((steps, 2)))
    plan = replace(dr.Plan.create(task, [0, 0], policy.inputs), policy=policy)
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    draws = noise.draw(model, 21, steps, rng=0)
    lowest, highest = enclosed(plan, noise, draws)

    loop = A if gain is None else A + B @ gain
    effects = np.column_stack(
        [np.linalg.matrix_power(loop, lag) @ [1.0, 0.5] for lag in reversed(range(steps))]
    )
    ends = [effects @ moved(noise, model, draws, "per_step", spread, 0)[:, 0] for spread in (0, 1.2)]
    drift = 0.3 * moments(noise, model, "per_step").deviation * np.abs(effects).sum(axis=1, keepdims=True)
    least = np.minimum(*ends) - drift
    most = np.maximum(*ends) + drift
    np.testing.assert_allclose(lowest[:, -1], np.vstack([-1 - most, least - 1]), atol=1e-12)
    np.testing.assert_allclose(highest[:, -1], np.vstack([-1 - least, most - 1]), atol=1e-12)


def test_remainders_too_small_for_a_generator_still_add_up():
    """x⁺ = x + w + c w² rises with each draw, so the widest shift upwards is the worst."""
    steps = 40
    curvature = 1e-4
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + v.w + curvature * v.w**2}, states=["x"], inputs=["u"], parameters={"w": 0}
    )
    task = dr.ControlProblem(model, steps, state_bounds={"x": (None, 0)})
    noise = dr.Uncertainty(per_step={"w": stats.uniform(0, 1)})
    draws = noise.draw(model, 20, steps, rng=0)
    draws = replace(draws, per_step=0.5 + draws.per_step)
    _, highest = enclosed(dr.Plan.create(task, [0], np.zeros(steps)), noise, draws)

    w = moved(noise, model, draws, "per_step", 1.2, 0.3)[:, 0]
    worst = np.cumsum(w + curvature * w**2, axis=0)
    assert (highest[0] >= worst - 1e-12).all()
    assert (highest[0] < worst + curvature * steps).all()


@pytest.mark.parametrize("delay", [0, 1])
def test_no_shift_leaves_the_bounds_of_a_nonlinear_plant_whose_feedback_saturates(delay):
    def following(x, y, u, a, w):
        return x + 0.3 * y, y + 0.3 * (a * np.sin(x) + u + w * (1 + 0.5 * x))

    model = dr.Model.discrete(
        lambda v: {"x": v.x + 0.3 * v.y, "y": v.y + 0.3 * (v.a * ca.sin(v.x) + v.u + v.w * (1 + 0.5 * v.x))},
        states=["x", "y"],
        inputs=["u"],
        parameters={"a": 1.0, "w": 0.0},
        delay={"u": delay},
    )
    steps = 30  # Enough for old generators to be given up
    task = dr.ControlProblem(model, steps, state_bounds={"x": (None, 1)}, input_bounds={"u": (-0.25, 1)})
    rng = np.random.default_rng(0)
    noise = dr.Uncertainty(
        constant={"a": stats.uniform(-1.1, 0.2)},
        per_step={"w": rng.exponential(0.1, 500) - 0.1},
        initial_state={"y": stats.norm(0, 0.1)},
    )
    gain = np.array([[-0.3, -1.5, -0.2][: 2 + delay]])
    policy = dr.Policy(np.zeros((steps, 1)), gain, np.zeros((steps, 2 + delay)))
    plan = replace(dr.Plan.create(task, [0.3, 0.0], policy.inputs), policy=policy)
    draws = noise.draw(model, 200, steps, rng)
    lowest, highest = enclosed(plan, noise, draws)

    runs = []
    for trial in range(64):
        spreads = rng.choice([0, 0.6, 1.2], 3, p=[0.3, 0.1, 0.6])
        drifts = rng.choice([-0.3, 0.3], 3)
        waving = np.sign(np.sin(0.3 * (trial % 2) * np.arange(steps) + trial))[:, None, None]
        x, y = np.array([[0.3], [0.0]]) + moved(noise, model, draws, "initial_state", spreads[0], drifts[0])
        [a] = moved(noise, model, draws, "constant", spreads[1], drifts[1])
        waiting = 0.0
        runs.append([])
        for step, [w] in enumerate(moved(noise, model, draws, "per_step", spreads[2], 0.3 * waving)):
            u = np.clip(-0.3 * x - 1.5 * y - 0.2 * delay * waiting, -0.25, 1) * (step > 0)
            x, y = following(x, y, waiting if delay else u, a, w)
            waiting = u
            runs[-1].append(x - 1)
    assert (plan.rollout(draws).inputs == -0.25).any()
    assert (lowest[0] <= np.min(runs, axis=0) + 1e-12).all()
    assert (highest[0] >= np.max(runs, axis=0) - 1e-12).all()
    assert np.median((highest - lowest)[0, 1:] / np.ptp(runs, axis=0)[1:]) < 1.6


@pytest.mark.parametrize(
    ("method", "rate", "between", "gap"), [("rk4", 2.0, True, 0.02), ("implicit", 300.0, False, 0.1)]
)
def test_a_continuous_plant_is_enclosed_at_and_between_its_instants(method, rate, between, gap):
    def rates(x, y, w):
        return y, -rate * (y + 2 * x + 0.2 * x**3 - w)

    model = dr.Model.continuous(
        lambda v: dict(zip("xy", rates(v.x, v.y, v.w + v.u), strict=True)),
        states=["x", "y"],
        inputs=["u"],
        parameters={"w": 0.0},
        dt=0.5,
        method=method,
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.3)})
    task = dr.ControlProblem(model, 2, state_bounds={"x": (None, 1)})
    plan = dr.Plan.create(task, [0.5, 1.0], np.zeros(2))
    draws = noise.draw(model, 8, 2, rng=0)
    _, highest = enclosed(plan, noise, draws, whole_steps=between)

    gusts = np.concatenate(
        [moved(noise, model, draws, "per_step", spread, 0.3) for spread in (0, 1.2)], axis=2
    )
    state = np.repeat([0.5, 1.0], 16)
    for step, [w] in enumerate(gusts):
        path = integrate.odeint(
            lambda z, t, w=w: np.ravel(rates(*z.reshape(2, -1), w)),
            state,
            np.linspace(0, 0.5, 12),
            rtol=1e-10,
        )
        state = path[-1]
        worst = path[1:, :16].reshape(11, 2, 8).max(axis=1) - 1
        truth = worst.max(axis=0) if between else worst[-1]
        assert (truth <= highest[0, step] + 1e-7).all()
        assert (highest[0, step] < truth + gap).all()


def test_a_shift_that_may_leave_the_domain_is_a_violation():
    model = dr.Model.discrete(
        lambda v: {"x": v.u - ca.sqrt(v.w)}, states=["x"], inputs=["u"], parameters={"w": 1.0}
    )
    plan = dr.Plan.create(dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)}), [0.0], [0.0])
    noise = dr.Uncertainty(per_step={"w": stats.uniform(0, 1)})
    certificate = certified(
        dr.ScenarioMPC(plan.problem), noise, ambiguity=SHIFTS, tighten=False, samples=5000
    ).certify(plan)
    assert certificate.empirical["x_upper"][0] == pytest.approx((0.1 + 0.3 / 12**0.5) / 1.2, abs=0.02)


def test_recorded_trajectories_have_outliers_at_each_step_and_rows_that_only_give_the_units():
    records = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, (1000, 3))})
    safe = certified(uncertainty=records, ambiguity=SHIFTS, tighten=False)
    plan = dr.Plan.create(safe.problem, [0.0], [0.7, -0.1, -0.1])
    certificate = safe.certify(plan)
    assert certificate.draws["wall"].tolist() == [1, 2, 3]
    assert certificate.samples == 800
    assert (walk_risk(plan) <= certificate.risk["wall"]).all()
    calibrated = safe.replace(tighten=True).plan([0.0])
    assert calibrated.certificate.draws["wall"].tolist() == [1, 2, 3]
    assert (walk_risk(calibrated) <= calibrated.certificate.risk["wall"]).all()
    assert safe.replace(confidence=None).certify(plan).samples == 1000


def test_the_error_of_an_estimate_shifts_in_its_own_units():
    shifts = dr.ShiftSet(mean={"x": 0.5})
    safe = certified(uncertainty=dr.Uncertainty(), ambiguity=shifts, scope="first_step", samples=20_000)
    plan = safe.plan([0.0], covariance=[[0.04]])
    assert 0.035 < stats.norm.sf((1 - plan.u[0]) / 0.2 - 0.5) <= plan.certificate.first_step["wall"] <= 0.05


def test_a_ball_around_the_shifts_is_tightened_for():
    plan = certified(ambiguity=WITH_BALL).plan([0.0])
    certificate = plan.certificate
    assert plan.verdict == "met"
    edge = 1.2 * SPREAD * stats.norm.ppf((np.arange(400) + 0.5) / 400) + plan.u[0] - 1 + 0.3 * SPREAD
    ball = dr.MMDBall(0.005, dr.GaussianKernel(certificate.bandwidth["wall"][0]))
    assert 0.02 < dr.worst_case_probability(edge, ball).lower <= certificate.risk["wall"][0]
    assert certificate.risk["wall"].max() <= certificate.joint < 0.15


def test_the_joint_risk_covers_a_shifted_run():
    plan = certified(ambiguity=SHIFTS, max_risk=None, max_joint_risk=0.05).plan([0.0])
    rng = np.random.default_rng(0)
    steps = SPREAD * np.where(rng.random((100_000, 3)) < 0.002, 100, rng.normal(0.3, 1.2, (100_000, 3)))
    assert (
        0.02 < (np.cumsum(steps + plan.inputs[:, 0], axis=1) > 1).any(axis=1).mean() <= plan.certificate.joint
    )
    assert plan.verdict == "met"


def test_a_study_under_a_shift_in_the_set_stays_under_its_certified_risk():
    safe = certified(ambiguity=SHIFTS, scope="first_step", samples=1000)
    truth = dr.shift(NOISE, mean=0.3, spread=1.2, outliers=0.002)
    simulation = dr.simulate({"safe": safe}, truth, x0=[0.0], steps=5, episodes=4, workers=1)["safe"]
    assert 0.01 < np.nanmax(simulation.certified_risk("wall")) <= 0.05
    assert repr(SHIFTS) == simulation.settings["ambiguity"]
    with pytest.raises(ValueError, match=r"episodes cannot show.*dr.shift"):
        simulation.certify(SHIFTS, max_risk=0.05)


def test_the_monitor_holds_each_name_to_its_own_sizes():
    monitor = dr.ShiftMonitor.of(certified(ambiguity=dr.ShiftSet(mean={"w": 1.0})))
    rng = np.random.default_rng(0)
    assert not monitor.observe(SPREAD * rng.normal(-1, 1, 1000))
    assert monitor.observe(SPREAD * rng.normal(2, 1, 300))
    with pytest.raises(ValueError, match=r"ball .* lies around the margins"):
        dr.ShiftMonitor.of(certified(ambiguity=WITH_BALL)).observe(0.0)


def test_a_python_policy_is_certified_at_its_first_step_alone():
    policy = dr.from_policy(lambda x: 0.7 - x, problem())
    safe = certified(policy, ambiguity=SHIFTS, tighten=False, scope="first_step", samples=5000)
    assert stats.norm.sf(2.7 / 1.2) < safe.plan([0.0]).certificate.first_step["wall"] < 0.025
    with pytest.raises(ValueError, match=r'Python function.*scope="first_step"'):
        safe.replace(scope="plan").plan([0.0])


def test_an_audit_of_single_plans_puts_the_set_on_the_draws():
    idle = dr.from_policy(lambda x: 0 * x, problem())
    audit = dr.audit(
        idle, NOISE, x0=[[0.75]], ambiguity=SHIFTS, max_risk=0.05, scope="first_step", samples=5000
    )
    assert audit.certificate.space == "draws"
    assert stats.norm.sf(2.2 / 1.2) < audit.certificate.first_step["wall"] < 0.05


def implicit_plan():
    model = dr.Model.discrete(
        lambda v: {"x": v.z, "z": v.z + v.z**3 - v.u - v.w},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0.0},
        algebraic={"z": 0.0},
    )
    task = dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)})
    return certified(dr.ScenarioMPC(task), ambiguity=SHIFTS, tighten=False).certify(
        dr.Plan.create(task, [0], [0])
    )


@dataclass(frozen=True)
class Drift(dr.DelegatingSet):
    radius: float

    def stands_for(self):
        return dr.ShiftSet(mean=self.radius)


def attacked():
    safe = certified(ambiguity=SHIFTS, tighten=False, samples=100)
    return dr.worst_case_shift(safe, safe.plan([0.0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (implicit_plan, "nonlinear in their unknowns.*KLBall"),
        (
            lambda: certified(ambiguity=Drift(0.3), samples=100).plan([0.0]).certificate.largest_radius(),
            "present sizes",
        ),
        (attacked, "only reweights.*drmpc.shift"),
        (lambda: certified(ambiguity=dr.ShiftSet({"v": 0.1})).plan([0.0]), "unknown name 'v'"),
        (
            lambda: certified(ambiguity=dr.ShiftSet({"w": [0.1, 0.2]})).plan([0.0]),
            r"mean\['w'\] must be a number",
        ),
        (lambda: certified(ambiguity=SHIFTS, space="state").plan([0.0]), "not the state"),
        (lambda: dr.TubeMPC(problem(), NOISE, ambiguity=SHIFTS, max_risk=0.05), "whole run.*CertifiedMPC"),
        (lambda: dr.ScenarioMPC(problem(), NOISE, robust_cost=SHIFTS), "only reweights the scenarios"),
        (
            lambda: dr.audit(
                dr.ScenarioMPC(problem()), NOISE, x0=[0], steps=2, ambiguity=SHIFTS, max_risk=0.05
            ),
            "episodes cannot",
        ),
    ],
)
def test_what_cannot_be_proven_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
