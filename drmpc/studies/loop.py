"""One controller on one plant. Episodes advance side by side, so that the plant is stepped in batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control import BaseController, Plan
from drmpc.control.planning_data import Ledger, PlanningData, declare
from drmpc.results.records import PlanFacts, Records
from drmpc.studies.actors import Actor, BatchActor, Planner
from drmpc.studies.certificate_log import CertificateLog
from drmpc.studies.conditions import FailureRule
from drmpc.studies.episode_draws import EpisodeDraws, EpisodeSampler
from drmpc.studies.forecasts import Forecast
from drmpc.studies.forgiven import Steps, drop_discretisation, drop_round_off
from drmpc.studies.handover import ERROR_NOT_HANDED, NEEDS_EXACT_STATE, Handover
from drmpc.studies.observer import Observer, Sensing, live_columns
from drmpc.studies.plant import Plant, inputs_acting
from drmpc.studies.policies import plain_policy


class _Paths(NamedTuple):
    """Where some episodes went. Each is NaN from the step at which it was lost."""

    x: Array  # (nx, step + 1, n)
    u: Array  # (nu, step, n)
    given: Array  # The states that the controller was given, (its own nx, step, n)


@dataclass(frozen=True, eq=False)
class Loop:
    """All that a worker needs to run any episode of one controller.

    Attributes:
        forecasts: Those that the controller is told of.
        pilot_data: The recorded rows of the trial episodes, where their errors have a say in the plans.
        is_pilot: Whether these are the trial episodes, of which only the errors are kept.
    """

    controller: BaseController
    plant: Plant
    sampler: EpisodeSampler
    sensing: Sensing
    on_failure: FailureRule
    forecasts: Mapping[str, Forecast]
    pilot_data: PlanningData = ()
    is_pilot: bool = False

    def run(
        self, episodes: range, plans: list[Plan] | None = None, until: int | None = None
    ) -> tuple[Records, PlanFacts]:
        """Run these episodes. Their records do not depend on which other episodes run beside them.

        Args:
            episodes: Their numbers.
            plans: A list to which every plan is appended.
            until: The step at which they are stopped. By default they run to their end.
        """
        drawn = self.sampler.take(episodes)
        known, known_next = self.sampler.known(self.plant.problem, episodes)
        p = self.sampler.parameters(drawn, known)
        # The ledger also sees the plans that a policy or the rule for failed solves makes and drops.
        with Ledger() as ledger:
            declare(self.controller.planning_data)
            declare(self.pilot_data)
            actor = self._actor(episodes, plans)
            paths = self._advance(actor, drawn, p, until)

        p_next = self.sampler.parameters(drawn, known_next)
        margins, costs = self._judge(paths, known, p, p_next, actor.substeps)
        records = Records(
            paths.x.T, paths.u.T, margins.T, costs.T, actor.statuses, actor.times, accounts=actor.accounts
        )
        if self.sampler.sensor is not None or self.sampler.has_errors:
            records = records._replace(estimates=paths.given.T)
        in_sample = self.sampler.in_sample(ledger.data)
        if actor.certificates is None or self.is_pilot:
            return records, PlanFacts(in_sample)
        self._check_state_known(actor.certificates, records)
        return actor.certificates.added_to(records), replace(actor.certificates.facts, in_sample=in_sample)

    def retrace(self, episodes: range, records: Records) -> tuple[Array, Array, Array]:
        """The states, margins and costs that the plant gives now, each step taken from its stored state and input."""
        drawn = self.sampler.take(episodes)
        known, known_next = self.sampler.known(self.plant.problem, episodes)
        p = self.sampler.parameters(drawn, known)
        p_next = self.sampler.parameters(drawn, known_next)
        x = records.states.T
        u = records.inputs.T
        stepped = np.concatenate([x[:, :1], self._stepped(x, u, p, slice(None))], axis=1)
        if self.sampler.log is not None:
            for step in self.sampler.log.resumed:
                self.sampler.log.resume(step, stepped[:, step])
        margins, costs = self.plant.judge(x[:, :-1], u, self.ends(x, u, p), p, p_next)
        return stepped.T, margins.T, costs.T

    def ends(self, x: Array, u: Array, p: Array) -> Array:
        """The state in which each step of the paths `x` ends. Before a gap, the next step begins in another."""
        log = self.sampler.log
        if log is None or not log.resumed:
            return x[:, 1:]
        return self._stepped(x, u, p, np.array(list(log.resumed)) - 1)

    def _stepped(self, x: Array, u: Array, p: Array, steps: Indices | slice) -> Array:
        """`x[:, 1:]`, with the ends of these steps as the plant gives them."""
        taken = np.zeros(u.shape[1:], bool)
        taken[steps] = True
        taken &= np.isfinite(x[:, :-1]).all(axis=0) & np.isfinite(u).all(axis=0)
        ends = x[:, 1:].copy()
        if taken.any():
            acting = inputs_acting(self.plant.problem, u)
            following = self.plant.step(x[:, :-1][:, taken], acting[:, taken], p[:, taken])
            ends[:, taken] = np.where(np.isfinite(following).all(axis=0), following, np.nan)
        return ends

    @property
    def is_plain_policy(self) -> bool:
        """Whether episodes can run without making plans."""
        policy = plain_policy(self.controller)
        if policy is None:
            return False
        reads_forecasts = bool(self.forecasts) and policy.controller.reads_parameters
        return not (callable(self.on_failure) or self.sensing.estimates_constants or reads_forecasts)

    def has_state_error(self, records: Records) -> bool:
        """Whether the controller was ever given another state than the true one."""
        if records.estimates is None:
            return False
        return bool((np.abs(records.states[:, :-1, self.plant.seen] - records.estimates) > 0).any())

    def _check_state_known(self, certificates: CertificateLog, records: Records) -> None:
        if not self.has_state_error(records):
            return
        if certificates.needs_exact_state:
            raise ValueError(NEEDS_EXACT_STATE)
        if certificates.lacks_state_error and self.sensing.sensor is not None:
            raise ValueError(ERROR_NOT_HANDED)

    def _actor(self, episodes: range, plans: list[Plan] | None) -> Actor:
        clock = self.sampler.clock
        policy = plain_policy(self.controller)
        if policy is not None and self.is_plain_policy and plans is None:
            return BatchActor(policy, self.on_failure, len(episodes), clock)
        handover = Handover(self.controller, self.forecasts, episodes)
        return Planner(handover, self.plant.problem, self.on_failure, episodes, clock, plans)

    def _advance(self, actor: Actor, drawn: EpisodeDraws, p: Array, until: int | None) -> _Paths:
        """Sense, act and step. An episode drops out as soon as one of the three gives no finite result."""
        plant = self.plant
        steps = self.sampler.steps
        count = drawn.x0.shape[1]
        x = np.full((plant.model.nx, steps + 1, count), np.nan)
        u = np.full((plant.model.nu, steps, count), np.nan)
        given = np.full((len(plant.seen), steps, count), np.nan)
        x[:, 0] = drawn.x0

        observer = Observer(self.sensing, plant, drawn)
        live = np.arange(count)
        now = drawn.x0
        applied = np.repeat(plant.problem.initial_input[:, None], count, axis=1)
        acting = np.repeat(plant.problem.initial_acting[:, None], count, axis=1)
        in_transit = np.repeat(plant.problem.initial_transit[:, None], count, axis=1)
        log = self.sampler.log
        for step in range(steps)[:until]:
            if log is not None and step in log.resumed:
                log.resume(step, x[:, step])
                now = x[:, step, live]
            state, errors = observer.look(step, now, applied, acting, live_columns(p[:, step], live), live)
            live, now, state, in_transit = _where_finite(state, live, now, state, in_transit)
            if not len(live):
                break
            given[:, step, live] = state

            applied = actor.act(step, state, live, errors)
            live, now, applied, in_transit = _where_finite(applied, live, now, applied, in_transit)
            if not len(live):
                break
            u[:, step, live] = applied

            acting = plant.model.dead_time.acting(in_transit, applied)
            in_transit = plant.model.dead_time.following(in_transit, applied)
            now = plant.step(now, acting, live_columns(p[:, step], live))
            live, now, applied, acting, in_transit = _where_finite(
                now, live, now, applied, acting, in_transit
            )
            if not len(live):
                break
            x[:, step + 1, live] = now
        return _Paths(x, u, given)

    def _judge(
        self, paths: _Paths, known: Array, p: Array, p_next: Array, substeps: Indices | None
    ) -> tuple[Array, Array]:
        """The margins (row, step, n) and the costs (step, n)."""
        true_x = paths.x[:, :-1]
        ends = self.ends(paths.x, paths.u, p)
        margins, costs = self.plant.judge(true_x, paths.u, ends, p, p_next)
        told_x = true_x.copy()
        told_x[self.plant.seen] = paths.given
        acting = inputs_acting(self.plant.problem, paths.u)
        steps = Steps(true_x, paths.u, acting, ends, p, p_next, told_x, known)
        drop_round_off(self.plant, margins, steps)
        drop_discretisation(self.plant, margins, steps, None if substeps is None else substeps.T)
        return margins, costs


def _where_finite(tested: Array, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """`arrays` without the episodes in which `tested` is not finite."""
    finite = np.isfinite(tested)
    return arrays if finite.all() else tuple(array[..., finite.all(axis=0)] for array in arrays)
