"""`tvp_fun` and `p_fun` as profiles, where that leaves the problem the same.

A profile has one value for each time, which a plan sees coming. do-mpc instead holds the present `_p` over its
horizon, and takes a new forecast of `_tvp` at each step. No finite test can tell that a function never differs,
so each value is checked when it is first looked up.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import numpy as np

from drmpc._shared.types import Array
from drmpc.adapters.dompc.forecasts import Forecast
from drmpc.adapters.dompc.reader import DesignReader
from drmpc.adapters.dompc.suppliers import ByClock, ByHistory

_TREE_STEPS = 1000  # Checking so many takes a fraction of a second.
_SAME_VALUE = 1e-9  # Relative to the forecast's size. The same time may have been summed in two ways.


def converted_profiles(
    supplier: ByClock | ByHistory, design: DesignReader, stated: Collection[str]
) -> dict[str, Callable[[float], Array]]:
    """By name, those of the parameters that can vary and for which the user has `stated` nothing."""
    layouts = design.variables.layouts
    if isinstance(supplier, ByHistory):
        names = [name for name in (*layouts["tvp"], *layouts["p"]) if name not in stated]
        if names:
            raise ValueError(
                f"tvp_fun or p_fun reads the running controller, which a ControlProblem cannot. Use from_do_mpc, or "
                f"pass profiles= for {names}, and each step's values as plan(x, parameters=...). "
                "None stands for one that you will draw"
            )
        return {}
    profiles: dict[str, Callable[[float], Array]] = {}
    for kind, forecast in supplier.forecasts.items():
        if not forecast.varies:
            continue
        # Each plan looks up H + 1 times. Calling the function for each of them would cost more than the solve.
        snapshot = forecast.snapshot()
        is_tree = kind == "p" and design.nlp.leaves > 1 and snapshot is not forecast
        for name, place in layouts[kind].items():
            if name in stated:
                continue
            check = partial(_check_constant, snapshot, name, place)
            if is_tree:  # Its parameters are there to be drawn, and a drawn name can have no profile.
                _check_ahead(check)
                continue
            if kind == "tvp":
                check = partial(
                    _check_foreseen, snapshot, snapshot.nudged(), name, place, _lookahead(design, place)
                )
            profiles[name] = _Checked(snapshot.profile(place), check, design.nlp.dt)
    return profiles


class _Checked:
    """A profile that passes a check at each step before it gives the value."""

    def __init__(self, profile: Callable[[float], Array], check: Callable[[int], None], dt: float) -> None:
        self._profile = profile
        self._check = check
        self._dt = dt
        self._passed: set[float] = set()

    def __call__(self, time: float) -> Array:
        if time not in self._passed:
            self._check(round(time / self._dt))
            self._passed.add(time)
        return self._profile(time)


def _check_ahead(check: Callable[[int], None]) -> None:
    with suppress(IndexError):  # The function's data have ended.
        for step in range(_TREE_STEPS):
            check(step)


def _lookahead(design: DesignReader, place: slice) -> int:
    """The last step of a forecast that counts. Many functions leave step H empty where nothing reads it."""
    problem = design.problem
    is_final = problem.enforced[:, -1] & (problem.offsets == 1)
    in_cost = problem.terminal_function.jac_sparsity(0, 2).get_col()
    rows, columns = problem.row_function.jac_sparsity(0, 2).get_triplet()
    read = {*in_cost, *(column for row, column in zip(rows, columns, strict=True) if is_final[row])}
    return problem.horizon if read & set(range(place.start, place.stop)) else problem.horizon - 1


def _check_constant(forecast: Forecast, name: str, place: slice, step: int) -> None:
    if not np.array_equal(forecast.at(step)[:, place], forecast.at(0)[:, place]):
        raise ValueError(
            f"p_fun changes {name!r} at step {step}. do-mpc holds it over the horizon, whereas a profile would be "
            f"seen coming. Use from_do_mpc, or pass profiles={{{name!r}: its first value}} and each step's value as "
            "plan(x, parameters=...)"
        )


def _check_foreseen(
    forecast: Forecast, nudged: Forecast, name: str, place: slice, ahead: int, step: int
) -> None:
    if not _is_foreseen(forecast, place, ahead, step) and not _is_foreseen(nudged, place, ahead, step):
        raise ValueError(
            f"tvp_fun's forecast of {name!r} for step {step} differs from what it gives when the time comes, so it "
            f"is no profile. Pass profiles={{{name!r}: ...}}, and new forecasts as plan(x, parameters=...)"
        )


def _is_foreseen(forecast: Forecast, place: slice, ahead: int, step: int) -> bool:
    """Whether all forecasts that reach this step agree on it."""
    made = {lead: forecast.at(step - lead)[:, place] for lead in range(min(ahead, step), -1, -1)}
    size = np.abs(list(made.values())).max(axis=(0, 1))
    return all(
        (np.abs(values[lead] - made[0][0]) <= _SAME_VALUE * size).all() for lead, values in made.items()
    )
