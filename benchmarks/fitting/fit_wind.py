"""Offers of wind with a fitted spread, beside constant margins that violate as often.

    python -m benchmarks.fitting.fit_wind WIND/

models/wind.py credits the data. The year's first 4, 6 and 8 months are fitted in turn, and the rest is run in a user's
own loop.
"""

import argparse

import numpy as np
from scipy import optimize

import drmpc as dr
from benchmarks.plants import header, line
from models import wind

LAST_MONTHS = ("2020-04", "2020-06", "2020-08")
HIGH_WIND = 0.9 * wind.CAPACITY


def closed_loop(fit, controller, log, first):
    """The offers for the hours from the row `first` on, and what the fit expected of each hour's power."""
    loop = fit.start(controller, log[:first])
    forecasts = np.pad(log["forecast"].to_numpy(), (0, fit.problem.horizon), mode="edge")
    errors = log["innovation"].to_numpy()
    offers = []
    expected = []
    for row in range(first, len(log)):
        # The plant's own two states only record the past.
        measured = {"error": 0.0, "shortfall": 0.0, "innovation": errors[row - 1]}
        known = {"forecast": forecasts[row : row + fit.problem.horizon + 1]}
        plan = loop.plan(measured, time=log.index[row], parameters=known)
        offers.append(plan.u[0])
        expected.append(forecasts[row] + plan.states[1, 0])
    return np.array(offers), np.array(expected)


def compare(power, last_month):
    # With the plant's defaults, its parameter "innovation" is the whole error of the forecast.
    log = power[["forecast"]].assign(innovation=power["actual"] - power["forecast"])
    first = len(log[:last_month])
    try:
        fit = dr.fit_disturbances(wind.problem(), log[:first], ["innovation"])
    except dr.NotWhiteError as refusal:
        line(last_month, f"refused: {refusal.whiteness.evidence}", "", "", "", "")
        return
    ball = dr.KLBall(0.001)
    mpc = dr.ScenarioMPC(fit.problem)
    safe = dr.CertifiedMPC(
        mpc, fit.uncertainty, ambiguity=ball, max_risk=0.05, tighten=True, scope="first_step"
    )
    offers, expected = closed_loop(fit, safe, log, first)

    actual = power["actual"].to_numpy()[first:]
    bias, memory = wind.fit_error(power[:first])
    plain = (log["forecast"] + bias + memory * log["innovation"].shift()).to_numpy()[first:]

    follows_high_wind = power["actual"].shift().to_numpy()[first:] > HIGH_WIND

    def rate(offers, hours=True):
        return np.mean(offers - actual > wind.RESERVE, where=hours)

    def with_margin(predicted, margin):
        return np.clip(predicted + wind.RESERVE - margin, 0, wind.CAPACITY)

    def at_equal_rate(predicted):
        margin = optimize.brentq(
            lambda margin: rate(with_margin(predicted, margin)) - rate(offers), 0, wind.CAPACITY
        )
        return with_margin(predicted, margin)

    nominal = with_margin(expected, 0.0)
    for name, values in {
        "no margin": nominal,
        "certified": offers,
        "constant margin, the fitted mean": at_equal_rate(expected),
        "constant margin, a first-order autoregression": at_equal_rate(plain),
    }.items():
        line(
            last_month,
            name,
            f"{rate(values):.2%}",
            f"{rate(values, follows_high_wind):.1%} of {follows_high_wind.sum()}",
            f"{values.mean():.0f}",
            f"{1 - values.mean() / nominal.mean():.1%}",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wind", help="the folder with DAY_AHEAD_wind.csv and REAL_TIME_wind.csv")
    power = wind.read_power(parser.parse_args().wind)
    header(
        "fitted up to",
        "offers",
        "hours violating",
        "after an hour of high wind",
        "mean offer, MW",
        "given up",
    )
    for last_month in LAST_MONTHS:
        compare(power, last_month)


if __name__ == "__main__":
    main()
