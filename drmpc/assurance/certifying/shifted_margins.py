"""Each sample's worst margins over the drifts and spreads of an ambiguity set.

A draw x with the mean c and the standard deviation σ may become c + s (x − c) + m σ, for s from 0 to S and |m| ≤ M.
Its range has the centre c + S (x − c) / 2, the stretch S (x − c) / 2 and the drift M σ.
"""

from dataclasses import replace

import numpy as np

from drmpc._shared import checks
from drmpc._shared.cache import Cache
from drmpc._shared.types import Array
from drmpc.assurance.holdout.holdout import SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import PlanningData, UsedRows
from drmpc.modeling import Draws, Model, Policy, Uncertainty
from drmpc.modeling.enclosure.margins import DrawRanges, MarginRanges, enclose, integration_errors
from drmpc.modeling.expressions.layout import Layout, spread
from drmpc.modeling.moments import (
    MOMENT_SAMPLES,
    Moments,
    group_places,
    group_values,
    moments,
    rows_for_moments,
)
from drmpc.modeling.peaks import peaks_and_errors
from drmpc.modeling.rollout_tape import PolicyScan
from drmpc.modeling.state_error import StateError
from drmpc.risk.sets.shift_sizes import ShiftSizes

_GROUPS = ("initial_state", "constant", "per_step")
_KEPT_MODELS = 4  # More than one only where a wrapper switches between problems

# By name, for each of its entries
NamedMoments = dict[str, Moments]


class ShiftedMargins:
    """Encloses the margins of plans.

    Args:
        sizes: How far the draws may move.
        uncertainty: Gives their means and standard deviations.
        hold_out: Whether the rows that certify must have no say in those.

    Attributes:
        set_aside: The recorded rows that give them, if so.
    """

    def __init__(self, sizes: ShiftSizes, uncertainty: Uncertainty, *, hold_out: bool) -> None:
        self._sizes = sizes
        self._uncertainty = uncertainty
        self._rows = rows_for_moments(uncertainty) if hold_out else {}
        self.set_aside: PlanningData = (UsedRows(uncertainty, self._rows),) if self._rows else ()
        self._moments: Cache[Model, NamedMoments] = Cache(_KEPT_MODELS)

    def read(self, plan: Plan, samples: SampleSet, instants: int) -> tuple[MarginRanges, Array]:
        """The bounds, and their integration errors. With `instants`, so many inside each step count too.

        Raises:
            ValueError: If the equations or the policy cannot be followed, or a size names nothing that is drawn.
        """
        problem = plan.problem
        steps = samples.draws.steps
        if not instants:  # Those belong to a certificate that has passed this check, over the same steps.
            _check_followable(plan, steps)
        plan = replace(plan, replay=None)
        ranges = self._ranges(plan, samples)
        is_integrated = problem.model.integrator is not None
        # Where nothing is integrated, the rollout only tells what is replayed.
        widest = ranges.widest() if is_integrated else samples.draws.select([0])
        rollout = plan.rollout(widest, steps=steps)
        assert isinstance(rollout.policy, Policy)
        scan = PolicyScan(
            problem,
            rollout.x,
            rollout.policy,
            rollout.known,
            rollout.last_input,
            rollout.in_transit,
            instants,
        )
        substeps = plan.substeps
        errors = rollout.errors[:, :, :1]
        if is_integrated:
            accurate = peaks_and_errors(rollout, instants) if instants else (rollout.margins, rollout.errors)
            substeps, errors = integration_errors(problem, scan, widest, accurate, substeps)
        return enclose(problem, scan, rollout.policy, ranges, substeps), errors

    def _ranges(self, plan: Plan, samples: SampleSet) -> DrawRanges:
        model = plan.problem.model
        draws = samples.draws
        known = self._moments.get(model, lambda: self._source_moments(model))
        if plan.state_error is not None and samples.estimated is not None:
            known = known | _error_moments(plan.state_error, model)
        checks.known_names("the sizes of a ShiftSet take the uncertain names", self._sizes.names, known)

        by_group = [self._group_ranges(model, draws, group, known) for group in _GROUPS]
        return DrawRanges(
            *(
                replace(draws, initial_state=errors, constant=constant, per_step=per_step, rows={})
                for errors, constant, per_step in zip(*by_group, strict=True)
            )
        )

    def _group_ranges(
        self, model: Model, draws: Draws, group: str, known: NamedMoments
    ) -> tuple[Array, Array, Array]:
        """The centres, stretches and drifts. What has no moments was drawn by the controller alone, and stays."""
        values = group_values(draws, group)
        layout = model.states if group == "initial_state" else model.parameters
        mean, half_spread, drift = self._columns(layout, known)[:, _entries(model, draws, group)]
        stretch = half_spread * (values - mean)
        centre = np.where(half_spread > 0, mean + stretch, values)
        return centre, stretch, np.broadcast_to(drift, (*values.shape[:-1], 1))

    def _columns(self, layout: Layout, known: NamedMoments) -> Array:
        """c, S / 2 and M σ for each entry of the layout, (3, entry, 1). They are 0 where nothing is known."""
        columns = np.zeros((3, layout.size, 1))
        for name in known.keys() & set(layout):
            mean, widest = self._sizes.of(name)
            width = layout.width(name)
            columns[0, layout[name], 0] = known[name].mean
            columns[1, layout[name], 0] = spread(f"spread[{name!r}]", widest, width) / 2
            columns[2, layout[name], 0] = spread(f"mean[{name!r}]", mean, width) * known[name].deviation
        return columns

    def _source_moments(self, model: Model) -> NamedMoments:
        """Those of `dr.shift`, except that recorded data gives them from the rows that are set aside."""
        whole = self._uncertainty
        recorded = {key.name for table in whole.tables.values() for key in table}
        part = whole.take(self._rows)
        example = whole.draw(model, 1, 0, rng=0)
        known: NamedMoments = {}
        for group in _GROUPS:
            places = group_places(whole, model, example, group)
            _check_named(example, group, places)
            for source, names in ((whole, places.keys() - recorded), (part, places.keys() & recorded)):
                if names:
                    mean, deviation = moments(source, model, group)
                    known |= {name: Moments(mean[places[name]], deviation[places[name]]) for name in names}
        return known


def _check_named(example: Draws, group: str, places: dict[str, list[int]]) -> None:
    values = group_values(example, group)
    drawn = np.flatnonzero(values).tolist() if group == "initial_state" else range(values.shape[-2])
    if set(drawn).difference(*places.values()):
        raise ValueError(
            "a ShiftSet shifts the named sources of an uncertainty, and this one draws others. Give each as a "
            "distribution, a function or data of a dr.Uncertainty"
        )


def _entries(model: Model, draws: Draws, group: str) -> list[int]:
    """The entries of the states or the parameters that the rows of a group hold."""
    indices = {
        "initial_state": range(model.nx),
        "constant": draws.constant_index,
        "per_step": draws.per_step_index,
    }
    return list(indices[group])


def _error_moments(error: StateError, model: Model) -> NamedMoments:
    """Those of a plan's own state error, and of the constants that were estimated with the state."""
    errors = error.sample(np.random.default_rng(0), MOMENT_SAMPLES)
    mean = errors.mean(axis=1) + np.concatenate([np.zeros(model.nx), *error.constants.values()])
    deviation = errors.std(axis=1)
    widths = model.states.widths() | {name: len(estimate) for name, estimate in error.constants.items()}
    layout = Layout("errors", widths)
    return {name: Moments(mean[layout[name]], deviation[layout[name]]) for name in widths}


def _check_followable(plan: Plan, steps: int) -> None:
    if plan.replay is not None and steps > 1:
        raise ValueError(
            "a ShiftSet must follow the shifted draws through the policy, and cannot through a Python function. "
            'Certify with scope="first_step", or use a KLBall for drift and a TotalVariationBall for outliers'
        )
