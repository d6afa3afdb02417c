"""What a study's figures rest on, in words, and how to get them again."""

import shlex
from typing import Any

from drmpc.reporting.tables import Table
from drmpc.results.study import StudyData

_RULES = {
    "follow": "After a failed solve the last plan is followed; once it runs out, the input is held.",
    "hold": "After a failed solve the last input is held.",
    "stop": "A failed solve ends the episode, and its remaining steps count as violations.",
}
_STATE_ERRORS = {
    "covariance": "as normal, with the covariance that the estimator states at each step",
    "trial episodes": "from trial episodes under the controller's own uncertainty",
    "none": "to be 0, although it is not, so they do not apply to this study",
}


def assumptions(study: StudyData) -> list[str]:
    settings = study.settings
    lines = [
        f"The true uncertainty is: {settings['uncertainty']}. Every controller meets the same draws.",
        f"The true plant is {settings['plant'] or 'the model that the controllers were designed on'}.",
        "Episodes are taken to be independent; steps within one may depend on each other. The intervals of "
        "violation rates hold for any number of episodes; those of costs are Student's.",
        "Constraints are checked at the sampling instants. Terminal constraints are not counted.",
        _RULES.get(
            settings["on_failure"], f"After a failed solve the input comes from {settings['on_failure']}."
        ),
    ]
    if settings["estimator"] or settings["measure"]:
        noise = f" with the noise {settings['measure']}" if settings["measure"] else ""
        lines.append(f"The state comes from {settings['estimator'] or 'direct measurement'}{noise}.")
    if any(simulation.certified is not None for simulation in study.values()):
        lines.append(
            "A certified risk bounds one constraint at the step that was applied, for any distribution in the "
            "controller's ambiguity set. It promises nothing if the true uncertainty or plant lies outside."
        )
    for name, simulation in study.items():
        if source := simulation.settings.get("state_error"):
            lines.append(f"The certificates of “{name}” take the error of the state {_STATE_ERRORS[source]}.")
    if any(simulation.reuses_records for simulation in study.values()):
        lines.append(
            "Episodes share recorded rows, so the intervals describe those records, not their source."
        )
    if len({simulation.cost_class for simulation in study.values()}) > 1:
        lines.append("The controllers have different stage costs, so their costs cannot all be compared.")
    if len({repr((simulation.rows, simulation.limits)) for simulation in study.values()}) > 1:
        lines.append("The controllers have different constraints, and each is judged by its own.")
    return lines


def described(value: Any) -> str:
    """Nested settings on one line."""
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(
        f"{k}: ({described(v)})" if isinstance(v, dict) else f"{k}: {v}" for k, v in value.items()
    )


def record(study: StudyData) -> Table:
    settings = study.settings
    rows = [[key, described(settings[key])] for key in ("x0", "design", "versions") if settings.get(key)]
    rows += [[name, described(simulation.settings)] for name, simulation in study.items()]
    return Table("Settings", ["item", "value"], rows, labels=2)


def command(study: StudyData) -> str:
    settings = study.settings
    if "command" in settings:
        return shlex.join(settings["command"])
    arguments = [f"{key}={settings[key]}" for key in ("steps", "episodes", "seed")]
    arguments += [f"{key}={key}" for key in ("plant", "measure", "estimator") if settings[key]]
    rule = settings["on_failure"]
    arguments += [] if rule == "follow" else [f"on_failure={repr(rule) if rule in _RULES else 'on_failure'}"]
    return f"drmpc.simulate(controllers, uncertainty, x0=x0, {', '.join(arguments)})"
