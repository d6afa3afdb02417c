"""Turns the options of `drmpc certify` into calls of `audit` and `certify_log`.

Throughout, `asked` holds the `ambiguity` and the `max_risk` of the command line, as far as they were given.
"""

from dataclasses import replace
from pathlib import Path

import drmpc as dr
from drmpc._shared.checks import known_names
from drmpc.cli.options import Options, given, open_design


def audit_log(file: Path, asked: Options, confidence: float, options: Options) -> dr.Audit:
    """The audit of logged runs. `options` are the command's for logs."""
    options = dict(options)
    limits = options.pop("limit", None)
    if limits is None:
        raise ValueError('a log needs at least one --limit, such as --limit "temperature <= 140"')
    _check_complete(asked)
    return dr.certify_log(file, limits, **asked, confidence=confidence, **options)


def audit_design(file: Path, asked: Options, confidence: float, options: Options) -> list[dr.Audit]:
    """One audit for each chosen controller of a design file. `options` are the command's for designs."""
    options = dict(options)
    settings = options.pop("set", [])
    design = open_design(file, options.pop("data", None), settings)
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
            confidence=confidence,
            propose=propose,
            **arguments,
        )
        audits.append(replace(audit, name=name, settings=audit.settings | origin))
    return audits


def _in_closed_loop(design: dr.Design) -> Options:
    """The design's arguments for `audit`, which itself chooses enough episodes for the allowed risk."""
    return {name: value for name, value in design.arguments.items() if name not in ("max_risk", "episodes")}


def _at_states(design: dr.Design) -> Options:
    """The design's arguments for an audit of single plans."""
    region = vars(design.module).get("region", design.x0)
    return given(
        x0=dr.Box(*region) if isinstance(region, tuple) else region, seed=design.arguments.get("seed")
    )


def _stated_requirement(design: dr.Design, name: str) -> Options:
    """The `ambiguity` and `max_risk` of the file's top level, else of this controller, else of another."""
    stated: Options = {}
    for controller in (*design.controllers.values(), design.controllers[name]):  # The later one counts.
        if isinstance(controller, dr.CertifiedMPC | dr.TubeMPC):
            stated = {"ambiguity": controller.ambiguity, "max_risk": controller.max_risk}
    top_level = vars(design.module)
    return stated | given(ambiguity=top_level.get("ambiguity"), max_risk=top_level.get("max_risk"))


def _check_complete(requirement: Options) -> None:
    if "ambiguity" not in requirement:
        raise ValueError("give --radius, such as 0.01, or 0 for no shift")
    if "max_risk" not in requirement:
        raise ValueError("give --max-risk, such as 0.05")
