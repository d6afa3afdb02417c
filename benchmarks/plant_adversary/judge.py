"""Judges a run: are figures under the truth more often than their confidence allows?

Each figure may be too low with probability 1 − confidence, and those of one case share their samples. So a case gives
one trial for each kind of figure. The figure is picked by its truth alone, never by what is stated.
"""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.plant_adversary.claims import CONFIDENCE
from benchmarks.plant_adversary.truth import DOUBTS

# A truth is the largest of up to ten bounds, each of which may be too high.
ALLOWED = 1 - CONFIDENCE + 10 * DOUBTS[0]
# The probability with which the tests of all families together condemn a sound library.
FALSE_ALARM = 1e-3
# Smaller risks than this, and figures of 1, say nothing of how sharp a bound is.
INFORMATIVE = 0.01


def trials(outcomes):
    """One figure for each case and kind, picked with a probability in proportion to its truth."""
    rows = []
    for outcome in outcomes:
        rng = np.random.default_rng(outcome.number)
        for kind in dict.fromkeys(figure.kind for figure in outcome.figures):
            figures = [figure for figure in outcome.figures if figure.kind == kind]
            weights = np.array([figure.truth for figure in figures]) + 1e-12
            figure = figures[rng.choice(len(figures), p=weights / weights.sum())]
            rows.append({"number": outcome.number, **outcome.labels, **vars(figure)})
    frame = pd.DataFrame(rows)
    informative = (frame.truth >= INFORMATIVE) & (frame.stated > 0) & (frame.stated < 1)
    return frame.assign(nearness=(frame.truth / frame.stated).where(informative), overall="all")


def family_tests(outcomes):
    """The binomial test of each kind of figure, overall and in each family, with Bonferroni's correction."""
    frame = trials(outcomes)
    tables = {
        label: frame.groupby([label, "kind"]).is_under.agg(cases="size", under="sum")
        for label in ("overall", *outcomes[0].labels)
    }
    table = pd.concat(tables, names=["label", "family", "kind"])
    table["chance"] = stats.binom.sf(table.under - 1, table.cases, ALLOWED)
    table["fails"] = table.chance < FALSE_ALARM / len(table)
    return table


def findings(outcomes):
    """All that is wrong with a run, in sentences."""
    found = [f"case {outcome.number}: {outcome.findings[0]}" for outcome in outcomes if outcome.findings]
    tests = family_tests(outcomes)
    for (label, family, kind), test in tests[tests.fails].iterrows():
        found.append(f"{label} '{family}': {kind} is under the truth in {test.under} of {test.cases} cases")
    return found


def by_kind(outcomes):
    """Nearness is the truth as a share of the figure."""
    groups = trials(outcomes).groupby("kind")
    figures = pd.DataFrame([vars(figure) for outcome in outcomes for figure in outcome.figures]).groupby(
        "kind"
    )
    return pd.DataFrame(
        {
            "cases": groups.size(),
            "under": groups.is_under.sum(),
            "figures": figures.size(),
            "figures under": figures.is_under.sum(),
            "gross": figures.is_gross.sum(),
            "median nearness": groups.nearness.median(),
            "upper decile": groups.nearness.quantile(0.9),
        }
    ).round(2)


def by_family(outcomes, label):
    cases = pd.DataFrame(
        {
            label: outcome.labels[label],
            "cases": 1,
            "refused": bool(outcome.refusal),
            "any under": any(figure.is_under for figure in outcome.figures),
            "gross": any(figure.is_gross for figure in outcome.figures),
            "faults": bool(outcome.faults),
            "seconds": outcome.seconds,
        }
        for outcome in outcomes
    )
    table = cases.groupby(label).sum()
    table["median nearness"] = trials(outcomes).groupby(label).nearness.median()
    return table.round(2)
