"""A slice of the end-to-end adversary, and checks that its own truths and shifts are right."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from scipy.integrate import solve_ivp

from benchmarks.plant_adversary import judge
from benchmarks.plant_adversary.accounts import window_figure
from benchmarks.plant_adversary.attack import attack
from benchmarks.plant_adversary.cases import RECIPES, TURNS
from benchmarks.plant_adversary.figures import Figure
from benchmarks.plant_adversary.plants import INSTANTS, PLANTS, riccati_flow
from benchmarks.plant_adversary.shifts import tilt_past, transported
from benchmarks.plant_adversary.sources import SHAPES, Source
from benchmarks.plant_adversary.truth import counted

ROUNDS = 2


@pytest.fixture(scope="module")
def outcomes():
    return [attack(number) for number in range(ROUNDS * len(TURNS))]


def test_no_figure_is_under_the_truth_more_often_than_its_confidence_allows(outcomes):
    assert judge.findings(outcomes) == []


def test_every_recipe_is_answered_and_the_truth_comes_near_the_figures(outcomes):
    answered = {outcome.labels["recipe"] for outcome in outcomes if outcome.figures}
    assert answered >= set(RECIPES) - {"dependent records", "constants", "forecast"}
    assert judge.by_kind(outcomes).loc["first_step", "median nearness"] > 0.7


def test_figures_that_are_a_fifth_too_low_are_found(outcomes):
    def lowered(figure):
        truth = counted(round(figure.truth * 20_000), 20_000)
        # With so few samples no miss is gross, so the binomial test has to find them.
        return Figure.judged(figure.kind, figure.place, 0.8 * figure.stated, truth, samples=1)

    wrong = [
        replace(outcome, figures=[lowered(figure) for figure in outcome.figures]) for outcome in outcomes
    ]
    assert judge.family_tests(wrong).loc[("overall", "all", "risk"), "fails"]


@pytest.mark.parametrize(("burst", "is_found"), [(20, False), (21, True)])
def test_a_burst_is_found_although_the_whole_run_is_within_its_bound(burst, is_found):
    figure = window_figure("window", [False] * 100 + [True] * burst + [False] * 100, 0.11, 18)
    assert (figure.place, figure.is_gross) == (f"steps 100 to {100 + burst}", is_found)


@pytest.mark.parametrize("name", ["cart", "stiff", "oscillator", "precise", "mixed scales", "runaway"])
def test_closed_forms_solve_the_equations_that_drmpc_is_given(name):
    plant = PLANTS[name](np.random.default_rng(0))
    times = plant.dt * INSTANTS
    tolerances = {"rtol": 1e-11, "atol": 1e-13 * abs(plant.limit)}
    path = solve_ivp(
        lambda _, x: plant.equations(x, 0.5, 0.1), (0, plant.dt), plant.x0, "LSODA", times, **tolerances
    )
    solution = plant.solution(plant.x0[:, None], np.array([0.5]), np.array([0.1]))
    np.testing.assert_allclose(solution[:, :, 0], path.y.T, rtol=1e-7)


def test_a_runaway_stays_infinite_past_its_pole():
    # From 0 with c = 1 the solution is tan t, and from 2 with c = −1 it ends at t = artanh(1/2) = 0.549.
    assert riccati_flow(0.0, 1.0, np.array([1.5, 1.6, 3.2])) == pytest.approx([np.tan(1.5), np.inf, np.inf])
    assert np.isinf(riccati_flow(2.0, -1.0, np.array([0.54, 0.56]))).tolist() == [False, True]


@pytest.mark.parametrize("shape", SHAPES)
def test_the_real_source_is_the_distribution_that_drmpc_is_given(shape):
    source = Source("distribution", shape, noise=0.3)
    seeds = np.linspace(-4, 4, 9)
    np.testing.assert_allclose(source.given(None).cdf(source.quantile(seeds)), special.ndtr(seeds), rtol=1e-8)


def test_shifts_reach_the_edge_of_their_set_and_stay_inside():
    seeds = special.ndtri((np.arange(200_000) + 0.5) / 200_000)
    q = np.mean(tilt_past(seeds, np.full(len(seeds), 1.499), 0.02) > 1.5)
    p = stats.norm.sf(1.5)
    assert stats.entropy([q, 1 - q], [p, 1 - p]) == pytest.approx(0.02, rel=1e-3)

    # Moving a share s of a uniform margin on (−1, 0) to the limit costs s² / 2.
    share = transported(-special.ndtr(seeds), lambda gap: gap, 0.02)[0]
    assert 0.19 < share < 0.2
