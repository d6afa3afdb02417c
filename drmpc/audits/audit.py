"""`audit`: a finished design over its operating range."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.certifying.requirement import by_row
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.rows import split_rows
from drmpc.audits import backoff_proposal, weak_spots
from drmpc.audits.result import Audit
from drmpc.control import Controller, as_controller
from drmpc.control.plan import episode_notes
from drmpc.modeling import ControlProblem, Uncertainty, description
from drmpc.modeling.uncertainty import STEP
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.certify import certify
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.studies.setup import named_controllers
from drmpc.studies.simulate import simulate

MAX_STATES = 100_000
_EPISODES = (1_000, 2_000, 5_000)  # With fewer, a skewed margin often has its floor above the allowed risk.
_ROOM = 0.75  # By default the floor takes up at most this share of the allowed risk.
_FRESH = 1_000_003  # Added to the seed for the validation
_FOR_STATES = ("samples", "scope")
_FOR_EPISODES = ("workers", "plant", "problem", "measure", "estimator", "on_failure", "progress")


def audit(
    controller: Controller,
    uncertainty: Uncertainty,
    *,
    x0: Any,
    ambiguity: AmbiguitySet,
    max_risk: float | Mapping[str, float],
    steps: int | None = None,
    episodes: int | None = None,
    states: int | None = None,
    confidence: float | None = 0.95,
    propose: bool = True,
    seed: int = 0,
    **options: Any,
) -> Audit:
    """Find where a design is weakest.

    `x0` is the operating range: a `Box`, an (n, nx) array, a function `rng -> state`, or one state.

    With `steps`, the design runs in closed loop, and each of the `episodes` is one sample. By default there are
    enough for `max_risk`. If the risk is too high, fixed back-offs are proposed and validated on fresh
    episodes, unless `propose=False`. Further options, such as `workers` and `plant`, go to `simulate`.

    Without `steps`, one plan is certified at each row of `x0`, or at `states` points of the range (100 by
    default). The options `samples` and `scope` go to `CertifiedMPC`.
    """
    if isinstance(controller, Mapping):
        raise TypeError("audit takes one controller; call it once for each")
    problem = options.get("problem") or named_controllers(controller)["controller"].problem
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
    if not problem.rows:
        raise ValueError("the design has no constraint to audit; add one, with limits= for a do-mpc design")
    max_risk = by_row(problem, "max_risk", max_risk)
    if (states if steps is not None else episodes) is not None:
        raise ValueError("episodes goes with steps, for a closed loop; states goes without, for single plans")
    known_names("options", options, _FOR_STATES if steps is None else _FOR_EPISODES)
    requirement = Requirement.read(problem.rows, ambiguity, max_risk, confidence, None, "plan")
    settings = {
        "seed": count("seed", seed, least=0),
        "x0": description.text(x0),
        "uncertainty": description.text(uncertainty),
    }
    settings |= {"controller": as_controller("controller", controller).settings()}
    settings |= {
        key: description.text(value) for key, value in options.items() if key not in ("workers", "progress")
    }
    blank = Audit("states", None, _limits(problem), requirement, settings)
    if steps is None:
        return _at_states(blank, controller, uncertainty, x0, states, options)
    return _in_closed_loop(
        blank, controller, uncertainty, x0, count("steps", steps), episodes, propose, options
    )


def _limits(problem: ControlProblem) -> dict[str, dict[str, Any]]:
    limits = {}
    for row, name in enumerate(problem.rows):
        bound = dict(zip(("quantity", "side", "value"), problem.limits.get(name, (None,) * 3), strict=True))
        steps = (np.flatnonzero(problem.enforced[row]) + problem.offsets[row]).tolist()
        limits[name] = bound | {"steps": steps, "tolerance": problem.tolerances[row]}
    return limits


def _at_states(
    blank: Audit, controller: Controller, uncertainty: Uncertainty, x0: Any, states: int | None, options: Any
) -> Audit:
    requirement, seed, layout = blank.requirement, blank.settings["seed"], controller.problem.model.states
    asked = {
        "ambiguity": requirement.ambiguity,
        "max_risk": requirement.allowed,
        "confidence": requirement.confidence,
    }
    certified = CertifiedMPC(controller, uncertainty, **asked | options, seed=seed)
    starts = weak_spots.spread_over(
        x0, layout, None if states is None else count("states", states, most=MAX_STATES), seed
    )
    ranked: list[tuple[tuple[float, float], dict[str, Any]]] = []
    certificate, highest = None, (-np.inf, 0.0)
    for start in starts:  # A certificate holds its samples, so only the weakest is kept.
        plan = certified.plan(start)
        spot = weak_spots.weak_spot(plan.certificate) if plan.certificate else None
        ranked.append((spot.rank if spot else (np.inf, 0.0), weak_spots.state_row(plan, spot)))
        if spot and spot.rank > highest:
            certificate, highest = plan.certificate, spot.rank
    rows = [row for _, row in sorted(ranked, key=itemgetter(0), reverse=True)]
    failed, over = (sum(row["holds"] is value for row in rows) for value in (None, False))
    notes = [f"Of {len(rows):,} states, {over:,} have too much risk and {failed:,} have no plan."]
    notes += ["For fixed back-offs, audit the closed loop: give steps."] if over else []
    settings = blank.settings | {"states": len(rows), "samples": certified.samples}
    return replace(
        blank, certificate=certificate, places=rows, failed_solves=failed, notes=notes, settings=settings
    )


def _in_closed_loop(
    blank: Audit,
    controller: Any,
    uncertainty: Uncertainty,
    x0: Any,
    steps: int,
    episodes: int | None,
    propose: bool,
    options: Any,
) -> Audit:
    requirement, seed, model = blank.requirement, blank.settings["seed"], controller.problem.model
    declared = as_controller("controller", controller)
    propose = propose and declared.follows_backoff
    # Recorded rows are split between what the controller planned with, the audit and the validation.
    warnings = check_independent(uncertainty)
    split = split_rows(uncertainty, declared.planning_data, steps=1, seed=seed, tuning=propose)
    rows = split.tuning if propose else split.certifying
    if episodes is None:
        covered = (len(kept) // (steps if kind == STEP else 1) for kind, kept in rows.items())
        episodes = max(min([_enough_episodes(requirement), *covered]), 2)
    shared = {
        "x0": weak_spots.sampler(x0, model.states),
        "steps": steps,
        "episodes": count("episodes", episodes, least=2),
    }
    run: Callable[..., Any] = partial(simulate, **shared, **options, max_risk=requirement.allowed)
    again = partial(run, uncertainty=uncertainty.take(rows), seed=seed)
    fresh = partial(run, uncertainty=uncertainty.take(split.certifying), seed=seed + _FRESH)

    def judge(simulation: Simulation) -> Certificate:
        allowed: Any = {name: requirement.allowed[name] for name in simulation.rows}
        return simulation.certify(requirement.ambiguity, max_risk=allowed, confidence=requirement.confidence)

    study = again({"design": controller})
    simulation = study["design"]
    certificate, notes = judge(simulation).with_notes(*warnings), []
    certificate = certificate.with_notes(*episode_notes(study.replay("design").plans))
    if left_out := [name for name in blank.limits if name not in simulation.rows]:
        notes.append(f"A closed loop has no last step of a plan, so it does not judge {', '.join(left_out)}.")
    if failed := int(simulation.failed.sum()):
        notes.append(
            f"After a failed solve the episode went on by the rule {options.get('on_failure', 'follow')!r}."
        )
    if propose and certificate.floor_advice:
        notes.append("No back-offs are proposed, because none can get under the floor.")
    mendable = (
        propose and not certificate.holds and not certificate.floor_advice and not simulation.failed.all()
    )
    return replace(
        blank,
        kind="episodes",
        certificate=certificate,
        settings=blank.settings | {"steps": steps, "episodes": episodes},
        places=weak_spots.episode_rows(simulation, weak_spots.weak_spot(certificate).constraint),
        failed_solves=failed,
        notes=notes,
        study=study,
        proposal=backoff_proposal.propose(controller, simulation, judge, again, fresh) if mendable else None,
    )


def _enough_episodes(requirement: Requirement) -> int:
    """The fewest that would certify a design far from its limits, with room to spare."""
    allowed, rng = min(requirement.allowed.values()), np.random.default_rng(0)
    for episodes in _EPISODES:
        far = {"far": rng.standard_normal(episodes) - 100}
        floor = certify(
            far, requirement.ambiguity, max_risk=allowed, confidence=requirement.confidence
        ).worst[2]
        if floor <= _ROOM * allowed:
            return episodes
    return _EPISODES[-1] if floor <= allowed else _EPISODES[0]
