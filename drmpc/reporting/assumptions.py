"""What a study's figures rest on, in words, and how to get them again."""

import shlex
from collections.abc import Mapping

from drmpc.reporting.tables import Table
from drmpc.results.study import StudyData

_DEFAULT_RULE = "recover"
_RULES = {
    "recover": "After a failed solve the plan that violates least is applied. A controller that offers none "
    "follows its last plan.",
    "follow": "After a failed solve the last plan is followed; once it runs out, the input is held.",
    "hold": "After a failed solve the last input is held.",
    "stop": "A failed solve ends the episode, and its remaining steps count as violations.",
}
_BY_EPISODES = (
    "Episodes are taken to be independent; steps within one may depend on each other. The intervals of "
    "violation rates hold for any number of episodes; those of costs are Student's. Each holds on its own."
)
_BY_BLOCKS = (
    "An interval that begins with “about” is approximate. It takes blocks of steps for independent, and so the run for "
    "stationary and much longer than its memory. It is of the average step, proves nothing, and says nothing of "
    "another season."
)
_REPLAYED = (
    "The plant is the fitted model, and every controller meets the log's disturbances in their order. They are taken "
    "not to depend on what the controller does."
)
_STATE_ERRORS = {
    "covariance": "as normal, with the covariance that the estimator states at each step",
    "trial episodes": "from trial episodes under the controller's own uncertainty",
    "none": "to be 0, although it is not, so they do not apply to this study",
}


def assumptions(study: StudyData) -> list[str]:
    """One sentence or two for each thing that the figures rest on."""
    designs = [f"{name}: {' '.join(run.design_notes)}" for name, run in study.items() if run.design_notes]
    return [*_conditions(study), *designs, *_certificates(study), *_comparability(study)]


def scope(study: StudyData) -> str:
    """What the verdict is about."""
    if "backtest" in study.settings:
        return "It counts the violations of the fitted model under this one log, and says nothing of another period."
    return (
        f"It counts the violations of the simulated plant under “{study.settings['uncertainty']}”. It says nothing "
        "of other disturbances, first states or lengths of run."
    )


def failure_rule(study: StudyData) -> str:
    """What was applied after a failed solve."""
    rule = study.settings["on_failure"]
    return _RULES.get(rule, f"After a failed solve the input comes from {rule}.")


def _truth(study: StudyData) -> list[str]:
    settings = study.settings
    if "backtest" in settings:
        return [_REPLAYED, *settings["backtest"]["leads"], *settings["backtest"]["notes"]]
    lines = [
        f"The true uncertainty is: {settings['uncertainty']}. Every controller meets the same draws.",
        f"The true plant is {settings['plant'] or _unnamed_plant(study)}.",
    ]
    if settings.get("forecasts"):
        lines.append(f"Each episode has its own known values of {', '.join(settings['forecasts'])}.")
    return lines


def _unnamed_plant(study: StudyData) -> str:
    """A `problem=` brings its own model."""
    if any(simulation.planned_statement is not None for simulation in study.values()):
        return "the model of the problem that judges the runs"
    return "the model that the controllers were designed on"


def _conditions(study: StudyData) -> list[str]:
    settings = study.settings
    lines = [
        *_truth(study),
        _BY_BLOCKS if any(simulation.by_blocks for simulation in study.values()) else _BY_EPISODES,
        "Constraints are checked at the sampling instants. Those that plans impose only after their reach, as "
        "terminal ones, are not counted.",
        failure_rule(study),
    ]
    if settings["estimator"] or settings["measure"]:
        noise = f" with the noise {settings['measure']}" if settings["measure"] else ""
        lines.append(f"The state comes from {settings['estimator'] or 'direct measurement'}{noise}.")
    return lines


def _certificates(study: StudyData) -> list[str]:
    lines = []
    if any(simulation.certified is not None for simulation in study.values()):
        lines.append(
            "A certified risk bounds one constraint at one step, by the plan that was applied one reach earlier: at "
            "the last time at which an input could move that step. It promises nothing if the true uncertainty lies "
            "outside the controller's ambiguity set, or the plant is not its model."
        )
    for name, simulation in study.items():
        source = simulation.settings.get("state_error")
        if source and (source != "none" or simulation.withheld):
            lines.append(f"The certificates of “{name}” take the error of the state {_STATE_ERRORS[source]}.")
    return lines


def _comparability(study: StudyData) -> list[str]:
    lines = []
    if any(simulation.reuses_records for simulation in study.values()):
        lines.append(
            "Episodes share recorded rows, so the intervals describe those records, not their source."
        )
    if len({simulation.cost_class for simulation in study.values()}) > 1:
        lines.append("The controllers have different stage costs, so their costs cannot all be compared.")
    if len({repr((simulation.rows, simulation.limits)) for simulation in study.values()}) > 1:
        lines.append("The controllers have different constraints, and each is judged by its own.")
    return lines


def settings_table(settings: list[tuple[str, object]]) -> Table:
    """One row for each item and its value."""
    rows = [[item, _on_one_line(value)] for item, value in settings]
    return Table("Settings", ["item", "value"], rows, labels=2)


def _on_one_line(value: object) -> str:
    if not isinstance(value, Mapping):
        return str(value)
    parts = [
        f"{key}: ({_on_one_line(entry)})" if isinstance(entry, Mapping) else f"{key}: {entry}"
        for key, entry in value.items()
        if entry is not None
    ]
    return ", ".join(parts)


def record(study: StudyData) -> Table:
    """The settings of the study and of each controller."""
    own = [(key, study.settings[key]) for key in ("x0", "design", "versions") if study.settings.get(key)]
    by_controller = [(name, simulation.settings) for name, simulation in study.items()]
    return settings_table([*own, *by_controller])


def command(study: StudyData) -> str:
    """The command line or the call that runs the study again."""
    settings = study.settings
    if "command" in settings:
        return shlex.join(settings["command"])
    if "backtest" in settings:
        call = "fit.backtest"
        arguments = ["controllers", "log", "x0=x0"]
    else:
        call = "drmpc.simulate"
        arguments = ["controllers", "uncertainty", "x0=x0"]
        arguments += [f"{key}={settings[key]}" for key in ("steps", "episodes", "seed")]
        arguments += [
            f"{key}={key}" for key in ("plant", "forecasts", "measure", "estimator") if settings.get(key)
        ]
        if not settings["plant"] and any(run.planned_statement is not None for run in study.values()):
            arguments.append("problem=problem")
    arguments += [f"{key}={settings.get(key)}" for key in ("max_risk", "max_joint_risk") if settings.get(key)]
    rule = settings["on_failure"]
    if rule not in _RULES:  # A function or a controller, which only the user's own name can stand for
        arguments.append("on_failure=on_failure")
    elif rule != _DEFAULT_RULE:
        arguments.append(f"on_failure={rule!r}")
    return f"{call}({', '.join(arguments)})"
