import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from models import masses, van_der_pol
from tests.studies.toys import aiming_at, integrator, noise, tightened

BASE = dr.Uncertainty(per_step={"w": stats.norm(1, 2)})


def drawn(uncertainty, count=40_000):
    return uncertainty.draw(integrator().model, count, 1, 0).per_step.ravel()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mean": 0.5}, stats.norm(2, 2)),
        ({"spread": {"w": 1.5}}, stats.norm(1, 3)),
        ({"tails": 4}, stats.t(4, 1, 2 * np.sqrt(0.5))),
    ],
)
def test_each_shift_gives_the_distribution_that_it_names(options, expected):
    assert stats.kstest(drawn(dr.shift(BASE, **options)), expected.cdf).statistic < 0.01


def test_outliers_replace_their_share_and_leave_the_other_draws():
    plain = drawn(BASE)
    shifted = drawn(dr.shift(BASE, outliers=0.02, outlier_size=8))
    hit = plain != shifted
    assert hit.mean() == pytest.approx(0.02, abs=0.003)
    np.testing.assert_allclose(np.unique(shifted[hit]), [-15, 17], atol=0.2)
    assert dr.mmd(plain, shifted) <= np.sqrt(2) * hit.mean()
    assert drawn(dr.shift(BASE, outliers=0.02, outlier_size={"w": -8})).max() <= plain.max()


def test_vectors_are_shifted_by_entry_and_other_names_are_left():
    means = np.arange(6.0)
    draws = dr.shift(masses.uncertainty(), mean={"shake": means}).draw(masses.model(), 5000, 2, 0)
    np.testing.assert_allclose(draws.per_step.mean(axis=(0, 2)), means * 0.2 / np.sqrt(12), atol=0.005)
    shifted = dr.shift(van_der_pol.uncertainty(), spread=3, only="velocity")
    np.testing.assert_allclose(
        shifted.draw(van_der_pol.model(), 9000, 1, 0).initial_state.std(axis=1), [0.01, 0.3], 0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outliers": 5}, "share"),
        ({"tails": 2}, "more than 2"),
        ({"spread": -1}, "negative"),
        ({"only": ["v"]}, "'v'"),
    ],
)
def test_bad_shifts_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dr.shift(BASE, **options)


@pytest.mark.parametrize(
    "ball",
    [dr.MMDBall(0.01), dr.TotalVariationBall(0.02), dr.WassersteinBall(0.02, relative=True), dr.KLBall(0.01)],
)
def test_the_certificates_worst_case_is_realised_and_stays_under_the_bound(ball):
    uncertainty = dr.Uncertainty(
        per_step={"w": stats.norm(0, 0.06)}, initial_state={"x": stats.norm(0, 0.16)}
    )
    safe = dr.CertifiedMPC(aiming_at(0.8), uncertainty, ambiguity=ball, max_risk=0.1, scope="first_step")
    plan = safe.plan([0.0])
    worst = dr.worst_case_shift(safe, plan)
    rate = dr.simulate(safe.controller, worst, x0=[0], steps=10, episodes=5000)["controller"].violation_rate()
    assert rate.value == pytest.approx(worst.risk, abs=0.004)
    assert stats.norm.sf(2) + 0.012 < rate.value < plan.certificate.risk["top"][0] + 0.004


def test_a_sweep_runs_every_combination_and_plain_controllers_once():
    controllers = {"plain": aiming_at(0.9), "safe": tightened(scope="first_step")}
    options = {"shift": {"mean": [0, 1], "spread": 1.1}, "radius": [0.002, 0.02], "max_risk": [0.1, 0.3]}
    table = dr.sweep(controllers, noise(), **options, x0=[0], steps=3, episodes=6)
    assert table.controller.tolist() == 2 * ["plain", *4 * ["safe"]]
    assert table[table.controller == "plain"].violation_rate.diff().iloc[1] > 0.1
    costs = table.dropna(subset="radius").set_index(["mean", "radius", "max_risk"]).cost
    assert costs[0, 0.02, 0.1] > costs[0, 0.002, 0.1] > costs[0, 0.002, 0.3]


def test_only_the_tightened_controller_withstands_outliers_inside_its_ball():
    design = dr.load_design("controllers/van_der_pol.py")
    safe = design.controllers["tightened"]
    model = van_der_pol.model()
    plan = safe.plan(design.x0)
    modelled, true = (
        plan.rollout(u.draw(model, 40_000, 1, 0), steps=1).margins[0, 0]
        for u in (safe.uncertainty, design.uncertainty)
    )
    assert 0.002 < dr.mmd(modelled, true) <= safe.ambiguity.radius
    few = {
        f"seed {seed}": dr.ScenarioMPC(safe.problem, safe.uncertainty, scenarios=3, seed=seed)
        for seed in range(8)
    }
    study = dr.simulate(
        design.controllers | few, design.uncertainty, **design.arguments | {"steps": 20, "episodes": 12}
    )
    rates = study.to_frame().set_index("controller").violation_rate
    assert min(rates["nominal"], rates[list(few)].mean()) > 0.05 > rates["tightened"]
