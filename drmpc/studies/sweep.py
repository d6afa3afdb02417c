"""One study for each combination of shift, radius and allowed risk."""

from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Required, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import BaseController, Controller
from drmpc.io.files import Location
from drmpc.modeling import Uncertainty
from drmpc.shifts.shifted import shift as shifted
from drmpc.studies.conditions import RunOptions
from drmpc.studies.setup import read_controllers
from drmpc.studies.simulate import simulate
from drmpc.studies.starts import Starts

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")


class SweepArguments(RunOptions, total=False):
    """The arguments of `simulate` that a sweep passes on."""

    x0: Required[Starts]
    steps: Required[int]
    episodes: int
    seed: int
    forecasts: Mapping[str, ArrayLike] | None
    overwrite: bool
    origin: Mapping[str, object] | None


class _Variant(NamedTuple):
    """One of the user's controllers with one `tuning`: its radius and its allowed risk, where they are swept."""

    name: str
    tuning: dict[str, float]
    controller: BaseController

    @property
    def label(self) -> str:
        return ", ".join([self.name, *(f"{key} {value}" for key, value in self.tuning.items())])


def sweep(
    controllers: Mapping[str, Controller] | Controller,
    uncertainty: Uncertainty,
    *,
    shift: Mapping[str, object] | None = None,
    radius: Iterable[float] | None = None,
    max_risk: Iterable[float] | None = None,
    out: Location | None = None,
    **arguments: Unpack[SweepArguments],
) -> "pd.DataFrame":
    """Simulate every combination of shift, radius and allowed risk, on the same random numbers.

    Args:
        controllers: A mapping by name, or one controller. Those that are no `CertifiedMPC` run once for each shift.
        uncertainty: The true one, before it is shifted.
        shift: Maps arguments of `drmpc.shift` to a list of values, or to one that stays fixed.
        radius: The radii to give each `CertifiedMPC`.
        max_risk: The allowed risks to give each `CertifiedMPC`.
        out: A folder, in which each shift gets its own. The same call resumes.
        **arguments: Those of `simulate`. `x0` and `steps` are needed.

    Returns:
        The rows of `Study.to_frame` for each combination, with a column for each quantity that is swept.

    Raises:
        ValueError: If a list is empty, or `radius` or `max_risk` has no `CertifiedMPC` to vary.

    Example:
        >>> model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
        >>> policy = dr.from_policy(lambda x: 0.0, dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)}))
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> table = dr.sweep(policy, noise, shift={"mean": [0, 20]}, x0=[0], steps=5, episodes=10)
        >>> table["violation_rate"].tolist()
        [0.0, 1.0]
    """
    import pandas as pd

    axes = {"radius": radius, "max_risk": max_risk}
    swept = {key: values for key, values in axes.items() if values is not None}
    variants = _variants(read_controllers(controllers), _grid(swept))
    labelled = {variant.label: variant.controller for variant in variants}
    rows = []
    for index, (sizes, truth) in enumerate(_shifts(uncertainty, shift or {})):
        folder = None if out is None else Path(out) / f"shift-{index}"
        table = simulate(labelled, truth, out=folder, **arguments).to_frame().drop(columns="controller")
        for variant, figures in zip(variants, table.to_dict("records"), strict=True):
            tuning = dict.fromkeys(swept, np.nan) | variant.tuning
            rows.append({"controller": variant.name, **tuning, **sizes, **figures})
    return pd.DataFrame(rows)


def _grid(axes: Mapping[str, Iterable[Value]]) -> list[dict[str, Value]]:
    """Every combination. No axes give one, which is empty."""
    lists = {key: list(values) if isinstance(values, Iterable) else [values] for key, values in axes.items()}
    if empty := [key for key, values in lists.items() if not values]:
        raise ValueError(f"{empty[0]} has no value to sweep over")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _variants(controllers: Mapping[str, BaseController], tunings: list[dict[str, float]]) -> list[_Variant]:
    is_tuned = any(tunings)
    if is_tuned and not any(isinstance(controller, CertifiedMPC) for controller in controllers.values()):
        raise ValueError("radius and max_risk vary a CertifiedMPC, but none is among the controllers")
    variants = []
    for name, controller in controllers.items():
        if is_tuned and isinstance(controller, CertifiedMPC):
            variants += [_Variant(name, tuning, _tuned(controller, tuning)) for tuning in tunings]
        else:
            variants.append(_Variant(name, {}, controller))
    return variants


def _tuned(controller: CertifiedMPC, tuning: Mapping[str, float]) -> CertifiedMPC:
    ambiguity = controller.ambiguity
    if "radius" in tuning:
        ambiguity = ambiguity.with_radius(tuning["radius"])
    return controller.replace(ambiguity=ambiguity, max_risk=tuning.get("max_risk", controller.max_risk))


def _shifts(
    uncertainty: Uncertainty, shift: Mapping[str, object]
) -> list[tuple[dict[str, object], Uncertainty]]:
    """For each combination, the values that are swept and the uncertainty after that shift."""
    if not shift:
        return [({}, uncertainty)]
    swept = {
        key: values
        for key, values in shift.items()
        if key != "only" and isinstance(values, Iterable) and not isinstance(values, Mapping)
    }
    return [(sizes, shifted(uncertainty, **{**shift, **sizes})) for sizes in _grid(swept)]
