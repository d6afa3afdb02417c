"""`audit`: a finished design over its operating range."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import TypedDict, Unpack, cast

import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array, Json
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.certifying.requirement import by_row
from drmpc.audits import backoff_proposal, between_instants, operating_range, weak_spots, weak_start
from drmpc.audits.evidence import is_undecided
from drmpc.audits.operating_range import OperatingRange
from drmpc.audits.result import Audit
from drmpc.audits.trials import Trials, split_conditions
from drmpc.control import BaseController, Controller, as_controller
from drmpc.control.plan import episode_notes
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.description import text
from drmpc.modeling.statement import statement
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet, check_for_episodes
from drmpc.studies.conditions import Conditions, LoopOptions, RunOptions
from drmpc.studies.finishing import FIT_AS_IT_IS
from drmpc.studies.plant import Plant
from drmpc.studies.policies import plain_policy

MAX_STATES = 100_000
_RANK_OF_NO_PLAN = (np.inf, 0.0)  # Weaker than any certificate


class PlanOptions(TypedDict, total=False):
    """The arguments of `CertifiedMPC` that an audit of single plans passes on."""

    samples: int | None
    scope: str | None


class AuditOptions(PlanOptions, RunOptions):
    """The options of both kinds of audit."""


def audit(
    controller: Controller,
    uncertainty: Uncertainty,
    *,
    x0: OperatingRange,
    ambiguity: AmbiguitySet,
    max_risk: float | Mapping[str, float] | None = None,
    max_joint_risk: float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    states: int | None = None,
    confidence: float | None = 0.95,
    propose: bool = True,
    seed: int = 0,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Find where a design is weakest: in closed loop if `steps` is given, else in single plans.

    Args:
        controller: Anything with `problem` and `plan`.
        uncertainty: What is sampled. Recorded rows that the controller plans with are held out.
        x0: The operating range: a `Box`, an (n, nx) array or pandas table, a function `rng -> state`, or one state.
        ambiguity: The shifts that are covered, such as `MMDBall(radius=0.01)`.
        max_risk: The probability of violation that is allowed at each step; one, or one per constraint.
        max_joint_risk: That of any violation in a whole episode, or without `steps` in a whole plan. With it
            `max_risk` may be left out.
        steps: The length of a closed-loop episode. Without it, one plan is certified at each state.
        episodes: With `steps`, their number. Each is one sample. By default they are doubled until the audit is
            decided. More of them give a lower figure.
        states: Without `steps`, how many points of a box or a function to plan from; 100 by default.
        confidence: The probability with which each bound holds. None centres the set on the samples.
        propose: With `steps`, whether too high a risk leads to fixed back-offs, validated on fresh episodes.
        seed: Fixes the states, the draws and the split of recorded rows.
        **options: With `steps`: `plant`, `problem`, `measure`, `estimator`, `on_failure`, `workers` and
            `progress`, as in `simulate`. Without: `samples` and `scope`, as in `CertifiedMPC`.

    Raises:
        TypeError: If `controller` is not one controller.
        ValueError: If the design has no constraint, an option belongs to the other kind of audit, recorded
            rows are too few or not independent, or a closed loop is asked to cover a `ShiftSet`.

    Example:
        >>> model = dr.Model.discrete(
        ...     lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0}
        ... )
        >>> idle = dr.from_policy(lambda x: 0.0, dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)}))
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> found = dr.audit(idle, noise, x0=[[0.0], [0.9]], ambiguity=dr.KLBall(0.001), max_risk=0.05)
        >>> found.holds, found.places[0]["x0"]
        (False, {'x': 0.9})
    """
    if isinstance(controller, Mapping):
        raise TypeError("audit takes one controller; call it once for each")
    design = as_controller("controller", controller)
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
    misplaced = episodes if steps is None else states
    if misplaced is not None:
        raise ValueError("episodes goes with steps, for a closed loop; states goes without, for single plans")
    known_names(
        "options", options, PlanOptions.__annotations__ if steps is None else RunOptions.__annotations__
    )
    problem = options.get("problem") or design.problem
    if not problem.rows:
        raise ValueError("the design has no constraint to audit; add one, with limits= for a do-mpc design")
    allowed = None if max_risk is None else by_row(problem, "max_risk", max_risk)
    requirement = Requirement.read(problem.rows, ambiguity, allowed, confidence, None, "plan", max_joint_risk)

    seed = count("seed", seed, least=0)
    workers = options.pop("workers", None)
    progress = options.pop("progress", None)
    settings = {
        "seed": seed,
        "x0": text(x0),
        "uncertainty": text(uncertainty),
        "controller": design.settings(),
    }
    settings |= {key: text(value) for key, value in options.items()}
    blank = Audit("states", None, _limits(problem), requirement, settings, statement=statement(problem))
    layout = design.problem.model.states

    if steps is None:
        certified = CertifiedMPC(
            design,
            uncertainty,
            ambiguity=ambiguity,
            max_risk=allowed,
            max_joint_risk=max_joint_risk,
            confidence=confidence,
            seed=seed,
            **cast(PlanOptions, options),
        )
        states = None if states is None else count("states", states, most=MAX_STATES)
        return _at_states(blank, certified, operating_range.spread_over(x0, layout, states, seed))

    check_for_episodes(requirement.ambiguity)
    conditions = Conditions(
        uncertainty=uncertainty,
        x0=operating_range.random_starts(x0, layout),
        steps=steps,
        episodes=1,
        seed=seed,
        max_risk=requirement.allowed,
        max_joint_risk=max_joint_risk,
        **cast(LoopOptions, options),
    )
    if not len(Plant(design.problem, conditions.problem, conditions.plant).judged):
        raise ValueError(
            "every constraint holds only at late steps of a plan, so a closed loop has none to meet. Pass a "
            "problem= that imposes them at every step, or audit single plans, without steps"
        )
    propose = propose and design.follows_backoff
    split = split_conditions(design, conditions, requirement, episodes=episodes, validate=propose)
    return _in_closed_loop(blank, design, Trials(requirement, *split, workers, progress), propose)


def _limits(problem: ControlProblem) -> dict[str, dict[str, Json]]:
    limits: dict[str, dict[str, Json]] = {}
    for row, name in enumerate(problem.rows):
        quantity, side, value = problem.limits.get(name, (None, None, None))
        limits[name] = {
            "quantity": quantity,
            "side": side,
            "value": value,
            "steps": (np.flatnonzero(problem.enforced[row]) + problem.offsets[row]).tolist(),
            "tolerance": problem.tolerances[row],
        }
    return limits


def _at_states(blank: Audit, certified: CertifiedMPC, starts: list[Array]) -> Audit:
    if not certified.uncertainty.is_stationary and certified.uncertainty.period != 1:
        raise ValueError(
            "the recorded trajectories change with the clock, and single plans would meet only their first steps. "
            "Audit the closed loop: give steps"
        )
    ranked = []
    weakest = None  # A certificate holds its samples, so only one is kept.
    weakest_rank = (-np.inf, 0.0)
    unjudged = 0  # States that hold, but have too much risk at a step that is not judged
    for start in starts:
        plan = certified.plan(start)
        if plan.certificate is None:
            ranked.append((_RANK_OF_NO_PLAN, weak_spots.state_row(plan, None)))
            continue
        unjudged += plan.certificate.holds and _lists_too_much(plan.certificate)
        spot = weak_spots.weak_spot(plan.certificate)
        ranked.append((spot.rank, weak_spots.state_row(plan, spot)))
        if spot.rank > weakest_rank:
            weakest = plan.certificate
            weakest_rank = spot.rank
    places = [place for _, place in sorted(ranked, key=itemgetter(0), reverse=True)]

    failed = sum(place["holds"] is None for place in places)
    too_risky = sum(place["holds"] is False for place in places)
    notes = [f"Of {len(places):,} states, {too_risky:,} have too much risk and {failed:,} have no plan."]
    if too_risky:
        notes.append("For fixed back-offs, audit the closed loop: give steps.")
    caveats = []
    if unjudged:
        caveats.append(
            f"From {unjudged:,} of the states the risk is too high at a step that is not judged, such as one "
            "before the reach."
        )
    settings = {**blank.settings, "states": len(places), "samples": certified.samples}
    return replace(
        blank,
        certificate=weakest,
        places=places,
        failed_solves=failed,
        notes=notes,
        settings=settings,
        caveats=caveats,
    )


def _lists_too_much(certificate: Certificate) -> bool:
    return any(risk.max() > certificate.allowed[name] for name, risk in certificate.risk.items())


def _in_closed_loop(blank: Audit, design: BaseController, trials: Trials, propose: bool) -> Audit:
    conditions = trials.audited
    study, certificate = trials.run_until_decided(design)
    simulation = study["design"]
    # A plain policy has no notes on its steps, and its plans for one episode cost more than all its episodes.
    if plain_policy(design) is None:
        certificate = certificate.with_notes(*episode_notes(study.replay("design").plans))
    failed = int(simulation.failed.sum())
    may_hold = certificate.holds or is_undecided(certificate)

    notes = []
    if left_out := [name for name in blank.limits if name not in simulation.rows]:
        notes.append(
            f"A closed loop has no late or last step of a plan, so it does not judge {', '.join(left_out)}."
        )
    if failed:
        notes.append(f"After a failed solve the episode went on by the rule {conditions.on_failure!r}.")
    if simulation.episodes < trials.sizes.looks[-1]:
        notes.append(
            f"The audit stopped after {simulation.episodes:,} episodes, since it was decided. Its figures allow "
            "for that. Set the number of episodes for closer ones."
        )
    caveats = weak_start.caveats(design, simulation, trials, search=may_hold)
    if FIT_AS_IT_IS in certificate.notes:
        caveats.append(FIT_AS_IT_IS)
    caveats += between_instants.caveats(design, simulation, certificate, trials)
    proposal = None
    if propose and not certificate.holds and not simulation.failed.all():
        proposal = backoff_proposal.propose(design, simulation, certificate, trials)
        if proposal is None:
            notes.append("No back-offs are proposed, because none can get under the floor.")
    return replace(
        blank,
        kind="episodes",
        certificate=certificate,
        settings={**blank.settings, "steps": conditions.steps, "episodes": simulation.episodes},
        places=weak_spots.episode_rows(simulation, weak_spots.weak_spot(certificate).constraint),
        failed_solves=failed,
        notes=notes,
        caveats=caveats,
        study=study,
        proposal=proposal,
    )
