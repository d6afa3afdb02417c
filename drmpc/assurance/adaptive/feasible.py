"""Finds a plan with as much of a back-off as the plant can keep.

A row that gets less than it wanted has its step counted apart, so no choice here can break the guarantee.
"""

from collections.abc import Callable

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.bands import FILLED, within_bands
from drmpc.control import Plan, Status

_MOST_HALVINGS = 16  # A smaller share of a back-off is not looked for.
_RESOLUTION = 0.25  # In halvings. The share that is found is at least 84% of the largest.


def _meets_constraints(plan: Plan) -> bool:
    """Another tool's program fails on a limit that is already lost. Its recovery then meets all the others."""
    if plan.recovery is not None:
        return plan.recovery.status is Status.SOLVED
    return plan.solved and not plan.is_recovery


class BackoffSearch:
    """The solves of one step.

    Args:
        solve: Plans with a back-off, (row, H), from an earlier plan of this step if there is one.
        foreseen: Gives the margins that a solved plan expects.
        bands: From `find_bands`.
        at_reach: The entries that the applied input decides. They get their back-off first.
    """

    def __init__(
        self,
        solve: Callable[[Array, Plan | None], Plan],
        foreseen: Callable[[Plan], Array],
        bands: Indices,
        at_reach: Mask,
    ) -> None:
        self._solve = solve
        self._foreseen = foreseen
        self._bands = bands
        self._at_reach = at_reach

    def run(self, wanted: Array, least: Array) -> tuple[Plan, Array]:
        """A plan and its back-off, which is `wanted` if that is feasible, and never under `least`.

        If even `least` is not feasible, the plan fails, and its recovery aims at all that is wanted.
        """
        plan = self._solve(wanted, None)
        if len(self._bands) and (plan.recovery or plan).solved:
            margins = self._foreseen(plan.recovery or plan)
            fitting = np.maximum(within_bands(wanted, margins, self._bands), least)
            if not np.array_equal(fitting, wanted):
                wanted = fitting
                plan = self._solve(wanted, None)
        # More solves would only overrun a time limit.
        if _meets_constraints(plan) or plan.status is Status.OUT_OF_BUDGET or np.array_equal(wanted, least):
            return plan, wanted
        kept = self._kept_by(plan.recovery, wanted, least)
        if kept is not None:
            reduced = self._solve(kept, None)
            if _meets_constraints(reduced):
                return reduced, kept
        self._backoff = least
        self._plan = self._solve(least, None)
        if not _meets_constraints(self._plan):
            return plan, wanted
        self._take_what_fits(wanted)
        return self._plan, self._backoff

    def _kept_by(self, recovery: Plan | None, wanted: Array, least: Array) -> Array | None:
        """How much of `wanted` the plan that violates least shows to be feasible. That saves a search."""
        if recovery is None:
            return None
        own_backoff = recovery.problem.backoff_array(recovery.backoff) - wanted
        room = -self._foreseen(recovery) - own_backoff
        has_tried = (own_backoff >= 0).all()
        if not has_tried or (room < least - recovery.problem.tolerances[:, None])[self._at_reach].any():
            return None
        is_kept = np.isclose(np.fmin(room, wanted), wanted, atol=0)
        return np.where(is_kept, wanted, np.fmax(FILLED * room, least))

    def _take_what_fits(self, wanted: Array) -> None:
        """All rows together at their reach, then each one that is still short, then the later steps."""
        self._approach(wanted, self._at_reach)
        is_short = self._at_reach & (self._backoff < wanted)
        if is_short.sum() > 1:
            for row in np.flatnonzero(is_short.any(axis=1)):
                margins = self._foreseen(self._plan.recovery or self._plan)
                entry = np.zeros_like(is_short)
                entry[row] = is_short[row] & (margins[row] + wanted[row] > 0)
                self._approach(wanted, entry)
        self._approach(wanted, ~self._at_reach)

    def _approach(self, wanted: Array, entries: Mask) -> None:
        """Move these `entries` by the largest feasible share 2^-h of the way to `wanted`."""
        start = self._backoff
        way = np.where(entries, wanted - start, 0.0)
        if not way.any() or self._accepts(np.where(entries, wanted, start)):
            return
        # After an upset a back-off can be too large by orders of magnitude, so it is h that is searched.
        too_few = 0.0
        enough = 1.0
        while not self._accepts(start + way * 2**-enough):
            if enough >= _MOST_HALVINGS:
                return
            too_few = enough
            enough *= 2
        while enough - too_few > _RESOLUTION:
            middle = (too_few + enough) / 2
            if self._accepts(start + way * 2**-middle):
                enough = middle
            else:
                too_few = middle

    def _accepts(self, backoff: Array) -> bool:
        """Solve with `backoff`, and keep the plan if it meets that."""
        plan = self._solve(backoff, self._plan.recovery or self._plan)
        if not _meets_constraints(plan):
            return False
        self._plan = plan
        self._backoff = backoff
        return True
