"""The sections of a report on a closed-loop study, each with the words that say how far its figures reach."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from drmpc.reporting import figures, plots, selection, tables
from drmpc.reporting.account_plots import plot_account, plot_adaptive_backoff
from drmpc.reporting.backtest_plots import plot_innovation_quantiles, plot_innovations, plot_violations_so_far
from drmpc.reporting.failure_section import failure_section
from drmpc.reporting.plant_sections import plant_sections
from drmpc.reporting.section import Section
from drmpc.reporting.selection import MOST_PANELS
from drmpc.reporting.style import quoted, set_place
from drmpc.results.excess import excesses, explanation, is_contradicted
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.results.summary import AccountSummary, account_summaries

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Subject = TypeVar("Subject")

WHAT_A_SET_IS = (
    "A certificate samples the disturbances, and bounds the risk for every distribution in a set around them. It "
    "says nothing of a larger shift, or of an error in the model. A margin is a constraint's value at one step, and "
    "above 0 is a violation."
)


def study_sections(study: StudyData) -> list[Section]:
    """All that the episodes show, from the summary to the timing."""
    spread = "The spread over episodes" if study.settings["episodes"] > 1 else "The run"
    return [
        _summary_section(study),
        *plant_sections(study),
        Section("What the certificates cover", WHAT_A_SET_IS, items=_coverage(study)),
        Section("Trajectories", f"{spread}, against the limits.", figures.trajectories(study)),
        _risk_section(study),
        _episode_section(study),
        _excess_section(study),
        _change_section(study),
        failure_section(study),
        _account_section(study),
        Section(
            "Risk over the horizon",
            "What the plans' certificates foresaw, as a mean over all plans: the worst case in the ambiguity set, and "
            "the rate on their own samples. It is the risk of following a plan to its end, and not that of the loop.",
            by_constraint(
                plots.plot_risk_over_horizon, study, selection.over_horizon(study, plots.PLANNED_RISK)
            ),
        ),
        Section(
            "Back-offs",
            "How far each limit was tightened, in its own units, as a mean over all plans.",
            by_constraint(plots.plot_backoffs, study, selection.over_horizon(study, plots.PLANNED_BACKOFF)),
        ),
        Section(
            "Cost against risk",
            "Observed, with the intervals of the summary. Lower and further left is better.",
            figures.grid([partial(plots.plot_cost_against_risk, study)] * selection.compares_costs(study)),
        ),
        Section(
            "Timing",
            "Wall time in the controller on the machine that ran the study, with certification and tightening. A "
            "first step may include compiling.",
            figures.grid([partial(plots.plot_times, study)] * selection.has_many_times(study)),
            [tables.timing_table(study)],
        ),
    ]


def by_constraint(
    plot: Callable[[Subject, str, "Axes"], "Axes"], subject: Subject, constraints: Sequence[str]
) -> "Figure | None":
    """One panel for each of the first constraints."""
    return figures.grid([partial(plot, subject, constraint) for constraint in constraints[:MOST_PANELS]])


def _summary_section(study: StudyData) -> Section:
    table = tables.controller_table(study)
    text = "Violations are observed, and any constraint counts. Under a figure stands its interval."
    if "certified risk" in table.header:
        text += (
            " The certified risk is that of one constraint at one step: the mean over all steps, for the constraint "
            "where it is highest. A step without a certificate counts 100%."
        )
        text += _refuted(study)
    text += " The cost is that of a whole episode."
    if len(study) > 1:
        text += f" Its differences are paired by {'episode' if study.settings['episodes'] > 1 else 'step'}."
    return Section("Summary", text, tables=[table])


def _refuted(study: StudyData) -> str:
    """A warning to go with certified figures that the episodes contradict."""
    names = [name for name, run in study.items() if is_contradicted(run)]
    return f" For {quoted(names)} it is no bound for this plant, as the verdict explains." if names else ""


def _coverage(study: StudyData) -> list[str]:
    """A paragraph for each controller that has a set."""
    paragraphs = []
    for name, simulation in study.items():
        settings = simulation.settings
        if "ambiguity" not in settings:
            continue
        around = f", around “{settings['uncertainty']}”" if "uncertainty" in settings else ""
        unrecorded = (
            f"It sits {set_place(settings.get('space', 'margin'))}. The study has no record of which shifts that "
            "covers; drmpc.explain_radius tells."
        )
        paragraphs.append(f"{name}: {settings['ambiguity']}{around}. {simulation.covers or unrecorded}")
    return paragraphs


def _risk_section(study: StudyData) -> Section:
    risky = selection.risky_constraints(study)
    episodes = study.settings["episodes"]
    is_certified = selection.has_certified_risk(study)
    title = "Risk at each step"
    drawn = [plots.plot_risk_by_step]
    if not selection.has_rates_by_step(study) or not selection.has_any_risk(study):
        return Section(title, tables=[tables.constraint_table(study)])
    if selection.is_long_run(study):
        title = "Risk over time"
        text = "Solid lines are the share of violations in windows of steps, and their number in an episode so far."
        drawn.append(plot_violations_so_far)
    else:
        text = (
            f"Solid lines are the share of the {episodes:,} episodes that violate, which scatters by chance."
        )
    if is_certified:
        text += " Dotted lines are what was certified."
    most = MOST_PANELS // len(drawn)
    if len(risky) > most:
        text += f" The {most} most critical constraints are drawn."
    figure = figures.grid([partial(plot, study, row) for row in risky[:most] for plot in drawn])
    return Section(title, text, figure, [tables.constraint_table(study)])


def _episode_section(study: StudyData) -> Section:
    title = "A step and a whole episode"
    steps = study.settings["steps"]
    if steps == 1 or not any(simulation.rows for simulation in study.values()):
        return Section(title)
    text = f"A risk at each step is not the risk of an episode, which has {steps:,} chances to violate."
    if study.settings["episodes"] == 1:
        counts = [
            f"{name}: {simulation.violated().sum():,} of {steps:,} steps violate."
            for name, simulation in study.items()
        ]
        return Section(
            title, f"{text} One run cannot show how likely a run is to have a violation.", items=counts
        )
    if selection.has_certified_risk(study):
        text += (
            " The certified figure of an episode adds up those of its steps, as a mean over the episodes. It bounds "
            "the expected number of violations, and so the risk of any."
        )
        text += _refuted(study)
    if study.settings.get("max_joint_risk") is None:
        text += " No limit was set for whole episodes, so the verdict does not judge them."
    risky = selection.risky_constraints(study)
    figure = figures.grid([partial(plots.plot_episode_risk, study)] * selection.has_any_risk(study))
    return Section(title, text, figure, [tables.episode_table(study, risky)])


def _excess_section(study: StudyData) -> Section:
    items = []
    for name, simulation in study.items():
        sentences = explanation(study, name) or [excess.sentence() for excess in excesses(simulation)]
        if sentences:
            items.append(f"{name}: {' '.join(sentences)}")
    text = "Violations are counted against the certified risks, at the steps that had a certificate."
    if "backtest" in study.settings:
        text += " The next section compares the log with what the certificates sampled."
    return Section("Where more was violated than certified", text, items=items)


def _change_section(study: StudyData) -> Section:
    title = "The later period against the fitted one"
    if "backtest" not in study.settings:
        return Section(title)
    backtest = study.settings["backtest"]
    pair = (plot_innovations, plot_innovation_quantiles)
    names = list(backtest["innovations"])[: MOST_PANELS // len(pair)]
    coverage = [f"{name}: {sentence}" for name, sentence in backtest["coverage"].items()]
    return Section(
        title,
        "Innovations are what the fit leaves unexplained, and what certificates sample. They are drawn in standard "
        "deviations of the fitted period's.",
        figures.grid([partial(plot, study, name) for name in names for plot in pair]),
        items=[*backtest["change"], *coverage],
    )


def _account_section(study: StudyData) -> Section:
    pair = (plot_adaptive_backoff, plot_account)
    rows = selection.accounted_constraints(study)[: MOST_PANELS // len(pair)]
    text = (
        "An adaptive controller backs off by the errors that it has seen. Its bound is on a count of violations, and "
        "holds for any disturbances. Counted apart, and not bounded, are those at steps whose back-off the plant "
        "could not keep, and errors that more than doubled in an alarm. A miss is an error above the back-off. The "
        "debt is the misses that were charged beyond the allowed rate. The table adds up all episodes."
    )
    if rows and study.settings["episodes"] > 1:
        text += " The plots have the median back-off, and the episode with most violations."
    return Section(
        "Adaptive back-offs",
        text,
        figures.grid([partial(plot, study, row) for row in rows for plot in pair]),
        [tables.account_table(study)],
        [
            _account_sentence(run, one)
            for run in study.values()
            for one in account_summaries(run)
            if one.violations
        ],
    )


def _account_sentence(simulation: Simulation, account: AccountSummary) -> str:
    sentence = (
        f"{simulation.name}: of {account.violations:,} violations of “{account.constraint}” in {account.steps:,} "
        f"steps, {account.apart:,} are counted apart. The other {account.violations - account.apart:,} could have "
        f"been at most {account.bound:,}."
    )
    if account.bound >= account.steps:
        sentence += " That is every step: these episodes are too short for the bound to say anything."
    return sentence
