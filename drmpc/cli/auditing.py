"""Turns the options of `drmpc certify` into calls of `audit` and `certify_log`.

Throughout, `asked` holds the command line's `ambiguity`, allowed risks and `confidence`, as far as they were given.
"""

from dataclasses import replace
from pathlib import Path

import drmpc as dr
from drmpc._shared.checks import known_names
from drmpc.cli.options import Options, given, open_design

_OF_CLOSED_LOOPS = ("true_plant", "true_problem", "measure", "estimator")
_RISKS = ("max_risk", "max_joint_risk")


def audit_log(file: Path, asked: Options, options: Options) -> dr.Audit:
    """The audit of logged runs. `options` are the command's for logs."""
    options = dict(options)
    limits = options.pop("limit", None)
    if limits is None:
        raise ValueError('a log needs at least one --limit, such as --limit "temperature <= 140"')
    _check_complete(asked)
    return dr.certify_log(file, limits, **asked, **options)


def audit_design(file: Path, asked: Options, options: Options) -> list[dr.Audit]:
    """One audit for each chosen controller of a design file. `options` are the command's for designs."""
    options = dict(options)
    settings = options.pop("set", [])
    design = open_design(file, options.pop("data", None), settings)
    if "forecasts" in design.arguments:
        raise ValueError(
            f"{file} gives each episode its own forecasts, but an audit draws its own episodes. Audit one forecast as "
            "a profile of the problem, or run drmpc simulate and call certify on the result"
        )
    names = options.pop("controller", design.controllers)
    known_names("--controller", names, design.controllers)
    propose = not options.pop("no_proposal", False)
    arguments = _at_states(design) if "states" in options else _in_closed_loop(design)
    arguments |= options
    uncertainty = design.uncertainty or dr.Uncertainty()
    origin = {"design": {"file": file.name, "sha256": design.digest, "options": settings}}

    audits = []
    for name in dict.fromkeys(names):
        requirement = _stated_requirement(design, name) | asked
        _check_complete(requirement)
        audit = dr.audit(
            design.controllers[name],
            uncertainty,
            **requirement,
            propose=propose,
            **arguments,
        )
        notes = [*audit.notes, *_unused(design, audit)]
        audits.append(replace(audit, name=name, notes=notes, settings=audit.settings | origin))
    return audits


def _unused(design: dr.Design, audit: dr.Audit) -> list[str]:
    """A sentence for each setting of the file that this audit has no use for."""
    names = vars(design.module)
    if audit.kind != "episodes":
        return []
    notes = []
    if "region" in names:
        notes.append("Episodes start from the design's x0. Its region is audited with --states.")
    if "episodes" in names and design.episodes != audit.settings["episodes"]:
        notes.append("The design's number of episodes serves drmpc simulate. Here --episodes sets it.")
    return notes


def _in_closed_loop(design: dr.Design) -> Options:
    """The design's arguments for `audit`, which itself chooses enough episodes for the allowed risk."""
    return {name: value for name, value in design.arguments.items() if name not in (*_RISKS, "episodes")}


def _at_states(design: dr.Design) -> Options:
    """The design's arguments for an audit of single plans."""
    if unmet := [name for name in _OF_CLOSED_LOOPS if vars(design.module).get(name) is not None]:
        raise ValueError(
            f"--states certifies single plans on the controller's own model, limits and state, so it cannot use "
            f"the design's {' and '.join(unmet)}. Leave out --states to audit the closed loop"
        )
    region = vars(design.module).get("region", design.x0)
    return given(
        x0=dr.Box(*region) if isinstance(region, tuple) else region, seed=design.arguments.get("seed")
    )


def _stated_requirement(design: dr.Design, name: str) -> Options:
    """The `ambiguity` and `max_risk` of the file's top level, else of this controller, else of another.

    The `confidence` is that of the top level alone. So is `max_joint_risk`: a controller's is about one plan.
    """
    stated: Options = {}
    for controller in (*design.controllers.values(), design.controllers[name]):  # The later one counts.
        if isinstance(controller, dr.CertifiedMPC | dr.TubeMPC):
            stated = given(ambiguity=controller.ambiguity, max_risk=controller.max_risk)
    top_level = vars(design.module)
    return stated | given(**{key: top_level.get(key) for key in ("ambiguity", *_RISKS, "confidence")})


def _check_complete(requirement: Options) -> None:
    if "ambiguity" not in requirement:
        raise ValueError("give --radius, such as 0.01, or 0 for no shift")
    if requirement.keys().isdisjoint(_RISKS):
        raise ValueError("give --max-risk, such as 0.05, or --max-joint-risk for a whole run")
