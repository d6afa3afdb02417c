"""`AdaptiveMPC` in closed loop on a measured load and on modelled wind, beside constant margins chosen in hindsight.

    python -m benchmarks.studies.adaptive bpat_2018_2019.csv WIND/

benchmarks/studies/battery.py credits the first, and models/wind.py the second.
"""

import argparse
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies import battery
from benchmarks.studies.methods import MAX_RISK, METHODS
from models import wind

DAY = 24
WINDOW = 720
WINDOW_EXCESS = 0.025  # What the theorem allows above the risk in such a window
CALM_MONTHS = ("2020-05", "2020-09")  # They fit the wind's model, and the others are replayed.
OTHER_MONTHS = "2018-01/2018-05"  # Of the load. They neither fit its model nor are in its study.
SPACING = 7  # The spread of the innovations has a memory. Every seventh passes as independent.
BISECTIONS = 7


class Stretch(NamedTuple):
    """Steps that follow each other, from the state `x0`."""

    x0: np.ndarray
    innovations: np.ndarray
    forecast: np.ndarray | None = None


class Case(NamedTuple):
    nominal: dr.ScenarioMPC
    drawn: str
    rows: list[str]
    stretches: list[Stretch]
    rivals: tuple = ()  # (name, controller). benchmarks/studies/comparison.py has the battery's.


class Result(NamedTuple):
    cost: float  # Per day
    margins: np.ndarray  # (row, step)
    predicted: np.ndarray  # Likewise, by the plans
    account: "dr.Account | None"

    @property
    def rates(self):
        return (self.margins > 0).mean(axis=1)

    @property
    def worst_rates(self):
        windows = np.lib.stride_tricks.sliding_window_view(self.margins > 0, WINDOW, axis=1)
        return windows.mean(axis=2).max(axis=1)

    def worst_excesses(self, risk):
        """The most by which the violations in a window of any length pass the share `risk` of it."""
        excesses = np.cumsum((self.margins > 0) - risk, axis=1)
        lowest = np.minimum.accumulate(np.minimum(excesses, 0), axis=1)
        return (excesses - lowest).max(axis=1)


def battery_case(design):
    """Its days in their order. Each starts half charged."""
    ((drawn, days),) = design.uncertainty.per_step.items()
    stretches = [Stretch(x0, day.ravel()) for x0, day in zip(design.x0, days, strict=True)]
    return Case(design.controllers["nominal"], drawn, ["shortfall", "surplus"], stretches)


def in_one_stretch(case):
    innovations = np.concatenate([stretch.innovations for stretch in case.stretches])
    return case._replace(stretches=[Stretch(case.stretches[0].x0, innovations)])


def battery_on_wind(power):
    """The same design, for the load that the wind leaves."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "wind.csv"
        (-power).to_csv(path)
        periods = {"calibrate": "/".join(CALM_MONTHS), "run": "2020-01/2020-04,2020-10/2020-12"}
        return battery_case(dr.load_design(battery.DESIGN, data=path, **periods))


def wind_case(power):
    calm = power.loc[slice(*CALM_MONTHS)]
    bias, memory = wind.fit_error(calm)
    problem = wind.problem(bias, memory)

    def stretch(part):
        errors = (part["actual"] - part["forecast"]).to_numpy()
        forecast = np.pad(part["forecast"].to_numpy()[1:], (0, problem.horizon), mode="edge")
        return Stretch(np.array([errors[0], 0.0]), errors[1:] - bias - memory * errors[:-1], forecast)

    modelled = dr.Uncertainty(per_step={"innovation": stretch(calm).innovations[::SPACING]})
    scenario = dr.ScenarioMPC(problem, modelled, scenarios=10, policy="recourse")
    ball = dr.MMDBall(0.01)
    tightened = dr.CertifiedMPC(scenario, modelled, ambiguity=ball, max_risk=MAX_RISK, tighten=True, seed=1)
    parts = (power[power.index < calm.index[0]], power[power.index > calm.index[-1]])
    names = [name for name in METHODS if name not in ("nominal", "adaptive")]
    rivals = (*((name, METHODS[name](problem, modelled)) for name in names), ("tightened", tightened))
    return Case(dr.ScenarioMPC(problem), "innovation", ["reserve"], [stretch(part) for part in parts], rivals)


def run(case, controller, backoff=None, between=lambda plan, x: None):
    """One closed loop through all stretches. `between` turns the end of one into the next one's `previous`."""
    problem = controller.problem
    rows = [problem.rows.index(row) for row in case.rows]
    steps = []
    previous = None
    for x, innovations, forecast in case.stretches:
        plan = previous
        for step, innovation in enumerate(innovations):
            known = {} if forecast is None else {"forecast": forecast[step : step + problem.horizon + 1]}
            plan = controller.plan(x, previous=plan, parameters=known or None, backoff=backoff)
            plan = plan.recovery or plan
            p = plan.parameters[0].copy()
            p[problem.model.parameters[case.drawn]] = innovation
            following = problem.model.step(x, plan.u, p)
            steps.append((x, plan.u, following, plan.last_input, plan.margins[rows, 0]))
            x = following
        previous = between(plan, x)
    x, u, following, last_input, predicted = (np.array(values).T for values in zip(*steps, strict=True))
    cost = DAY * problem.stage_cost(x, u, last_input=last_input).mean()
    account = None if previous is None else previous.account
    return Result(cost, problem.margins(x, u, following)[rows], predicted, account)


def run_adaptive(case, risk):
    """One account goes through all stretches."""
    adaptive = dr.AdaptiveMPC(case.nominal, risk)

    def between(plan, x):
        shown_last_state = adaptive.plan(x, previous=plan)
        # The battery's model has a daily clock, and each of its days starts at the same hour.
        return adaptive.skip(shown_last_state, DAY - 1)

    return run(case, adaptive, between=between)


def least_margins(run_with, most, is_enough):
    """The run with each row's least constant back-off, up to `most`, for which `is_enough` holds of the result."""
    low = np.zeros_like(most)
    high = most
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = is_enough(run_with(*middle))
        low = np.where(enough, low, middle)
        high = np.where(enough, middle, high)
    return run_with(*high)


def results(case, risks, is_brief):
    """(controller, allowed risk, result), with the nominal one first."""

    @cache
    def run_with(*margins):
        return run(case, case.nominal, dict(zip(case.rows, margins, strict=True)))

    nominal = run(case, case.nominal)
    yield "nominal", None, nominal
    for risk in risks:
        yield "adaptive", risk, run_adaptive(case, risk)
    risk = risks[0]
    quantiles = np.quantile(nominal.margins - nominal.predicted, 1 - risk, axis=1)
    yield "constant: the errors' quantile", risk, run_with(*quantiles)

    if is_brief:
        return

    def meets_rate(result):
        return result.rates <= risk

    def meets_both(result):
        return meets_rate(result) & (result.worst_rates <= risk + WINDOW_EXCESS)

    def meets_bound(result):
        return meets_rate(result) & (result.worst_excesses(risk) <= WINDOW * WINDOW_EXCESS)

    yield "constant: least for every window", risk, least_margins(run_with, 1.5 * quantiles, meets_bound)
    yield "constant: least for both rates", risk, least_margins(run_with, 1.5 * quantiles, meets_both)
    yield "constant: least for the overall rate", risk, least_margins(run_with, 1.5 * quantiles, meets_rate)
    for name, controller in case.rivals:
        yield name, MAX_RISK, run(case, controller)


def shares(rates):
    return ", ".join(f"{rate:.2%}" for rate in rates)


def report(title, case, is_brief=False):
    hours = sum(len(stretch.innovations) for stretch in case.stretches)
    print(f"\n{title}: {hours:,} hours, limits {', '.join(case.rows)}\n")
    header(
        "controller",
        "allowed",
        "hours violating",
        f"worst {WINDOW} hours",
        "counted apart",
        "extra cost per day",
    )
    base = None
    for name, risk, result in results(case, (0.05, 0.01), is_brief):
        base = result.cost if base is None else base
        apart = [] if result.account is None else [str(result.account[row].apart) for row in case.rows]
        allowed = "" if risk is None else f"{risk:.0%}"
        extra = f"(of {base:.2f})" if risk is None else f"{result.cost - base:.2f}"
        line(name, allowed, shares(result.rates), shares(result.worst_rates), ", ".join(apart), extra)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bpat", help="the CSV file of the load")
    parser.add_argument("wind", help="the folder with DAY_AHEAD_wind.csv and REAL_TIME_wind.csv")
    options = parser.parse_args()
    power = wind.read_power(options.wind)
    on_load = battery_case(battery.load(options.bpat))
    report("Battery on the load", on_load)
    report("The same, never reset", in_one_stretch(on_load), is_brief=True)
    report("Offers of wind", wind_case(power))
    report("Battery on the wind", battery_on_wind(power))
    report("Battery on the load, early in 2018", battery_case(battery.load(options.bpat, run=OTHER_MONTHS)))


if __name__ == "__main__":
    main()
