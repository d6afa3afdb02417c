"""A user's own set, on public names alone, at every entry point that takes a set."""

import inspect
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest

import drmpc as dr
from benchmarks.risk.own_set import RADIUS, Delegating, Least, entry_points

ENTRIES = entry_points(samples=600)
RNG = np.random.default_rng(0)
REFERENCE = RNG.normal(size=300)
SHIFTED = RNG.normal(0.5, 1, 200)


@dataclass(frozen=True)
class Percent(dr.DelegatingSet):
    radius: float
    order: int  # A field without a default may follow the radius.

    def stands_for(self):
        return dr.WassersteinBall(self.radius / 100, self.order)


@dataclass(frozen=True)
class SolveOnly(dr.AmbiguitySet):
    inner: dr.AmbiguitySet

    def solve(self, samples, loss, support, slack=0.0):
        return self.inner.solve(samples, loss, support, slack)

    def clearance(self, spread, risk):
        return spread


@pytest.mark.parametrize("name", ENTRIES)
def test_own_sets_give_the_figure_of_the_set_that_they_build_on(name):
    entry = ENTRIES[name]
    expected = entry(dr.MMDBall(RADIUS))
    assert 0 < abs(expected) < np.inf
    assert entry(Delegating(RADIUS)) == expected
    assert entry(Least(RADIUS)) == pytest.approx(expected, rel=0.01)


def test_a_delegating_set_forwards_every_member_that_a_set_can_override():
    members = {name for name, _ in inspect.getmembers(dr.AmbiguitySet) if not name.startswith("_")}
    in_own_units = {"radius", "with_radius", "distance", "distance_errors"}
    assert members - in_own_units <= set(vars(dr.DelegatingSet))


def test_a_delegating_set_may_not_change_solve():
    with pytest.raises(TypeError, match="bypass"):
        type("Wider", (Delegating,), {"solve": lambda *arguments: None})


def test_the_radius_is_a_field_or_none():
    assert Percent(1.0, 2).with_radius(3.0) == Percent(3.0, 2)
    assert dr.MomentSet().radius is None
    with pytest.raises(ValueError, match="no radius"):
        dr.MomentSet().with_radius(0.1)


def test_a_covering_radius_is_in_the_units_of_the_own_set():
    needed = 100 * dr.covering_radius(REFERENCE, SHIFTED, dr.WassersteinBall(0))
    for ball in (Percent(0.0, 1), Percent(5.0, 1), Percent(5.0, 1).on_states()):
        assert needed <= dr.covering_radius(REFERENCE, SHIFTED, ball) <= 1.001 * needed


def test_a_radius_that_also_changes_the_kernel_is_not_guessed():
    @dataclass(frozen=True)
    class Coupled(dr.DelegatingSet):
        radius: float

        def stands_for(self):
            return dr.MMDBall(self.radius, dr.GaussianKernel(1 + self.radius))

    with pytest.raises(ValueError, match="define distance"):
        dr.covering_radius(REFERENCE, SHIFTED, Coupled(0.1))


@pytest.mark.parametrize(
    "inner", [dr.KLBall(0.002), dr.TotalVariationBall(0.01), dr.WassersteinBall(0.01), dr.MMDBall(0)]
)
def test_solve_alone_gives_a_useful_bound_with_confidence(inner):
    margins = np.random.default_rng(1).normal(-2, 1, 3000)
    centred = dr.worst_case_probability(margins, inner).upper
    assert centred < dr.certify({"a": margins}, SolveOnly(inner), max_risk=0.1).joint < centred + 0.05


@pytest.mark.parametrize("inner", [dr.KLBall(0.05), dr.WassersteinBall(0.1), dr.TotalVariationBall(0.1)])
def test_cutting_planes_reach_the_value_of_the_dual(inner):
    theta = cp.Variable()
    exact, cut = (
        dr.minimize_worst_case(lambda x: cp.abs(theta - x[0]), REFERENCE[:12], ball, support=[-3.0, 0.0, 4.0])
        for ball in (inner, SolveOnly(inner))
    )
    assert (cut.lower, cut.upper) == pytest.approx((exact.upper, exact.upper), rel=1e-4)


def test_the_monitor_of_any_set_keeps_its_false_alarms_on_the_edge_of_the_set():
    rng = np.random.default_rng(2)
    ball = SolveOnly(dr.TotalVariationBall(0.1))
    alarms = []
    for _ in range(15):
        monitor = dr.ShiftMonitor(rng.normal(size=2000), ball, false_alarm=0.2)
        alarms.append(monitor.observe(rng.normal(size=500) + 50 * (rng.random(500) < 0.1)))
    assert np.mean(alarms) <= 0.2


@pytest.mark.parametrize(("mean", "spread"), [(1, 1), (-1, 1), (0, 2.5), (0, 0.2)])
def test_the_monitor_of_any_set_finds_a_late_change(mean, spread):
    rng = np.random.default_rng(3)
    monitor = dr.ShiftMonitor(rng.normal(size=3000), Least(RADIUS))
    assert not monitor.observe(rng.normal(size=600))
    assert monitor.observe(rng.normal(mean, spread, 400))


def test_a_monitor_that_could_never_alarm_is_refused():
    with pytest.raises(ValueError, match="never raise"):
        dr.ShiftMonitor(REFERENCE, SolveOnly(dr.TotalVariationBall(1.0)))
