"""One study for each combination of shift, radius and allowed risk."""

from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import Controller
from drmpc.io.files import Location
from drmpc.modeling import Uncertainty
from drmpc.risk.sets.base import with_radius
from drmpc.shifts.shifted import shift as shifted
from drmpc.studies.setup import named_controllers
from drmpc.studies.simulate import simulate

if TYPE_CHECKING:
    import pandas as pd


def sweep(
    controllers: Mapping[str, Controller] | Controller,
    uncertainty: Uncertainty,
    *,
    shift: Mapping[str, Any] | None = None,
    radius: Iterable[float] | None = None,
    max_risk: Iterable[float] | None = None,
    out: Location | None = None,
    **arguments: Any,
) -> "pd.DataFrame":
    """The table of `Study.to_frame` for every combination, on the same random numbers.

    `shift` maps arguments of `drmpc.shift` to a list of values, or to one that stays fixed. `radius` and
    `max_risk` vary the certified controllers; the others run once for each shift. Each shift has its own
    subfolder of `out`. The other `arguments` go to `simulate`.
    """
    import pandas as pd

    controllers = named_controllers(controllers)
    tunings = _grid(
        {name: values for name, values in (("radius", radius), ("max_risk", max_risk)) if values is not None}
    )
    if tunings != [{}] and not any(isinstance(one, CertifiedMPC) for one in controllers.values()):
        raise ValueError("radius and max_risk vary a CertifiedMPC, but none is among the controllers")
    variants, labels = {}, []
    for name, controller in controllers.items():
        for tuning in tunings if isinstance(controller, CertifiedMPC) else [{}]:
            variant = ", ".join([name, *(f"{key} {value}" for key, value in tuning.items())])
            variants[variant] = _tuned(controller, tuning) if tuning else controller
            labels.append({"controller": name} | dict.fromkeys(tunings[0], float("nan")) | tuning)
    fixed = {
        k: v
        for k, v in (shift or {}).items()
        if k == "only" or isinstance(v, Mapping) or not isinstance(v, Iterable)
    }
    shifts = _grid({key: values for key, values in (shift or {}).items() if key not in fixed})
    truths = [shifted(uncertainty, **fixed, **sizes) if fixed or sizes else uncertainty for sizes in shifts]
    rows = []
    for index, (sizes, truth) in enumerate(zip(shifts, truths, strict=True)):
        study = simulate(
            variants, truth, out=None if out is None else Path(out) / f"shift-{index}", **arguments
        )
        for label, figures in zip(labels, study.to_frame().to_dict("records"), strict=True):
            rows.append(label | sizes | figures | label)
    return pd.DataFrame(rows)


def _grid(axes: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {
        name: list(values) if isinstance(values, Iterable) else [values] for name, values in axes.items()
    }
    if empty := [name for name, values in lists.items() if not values]:
        raise ValueError(f"{empty[0]} has no value to sweep over")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _tuned(controller: Any, tuning: dict[str, Any]) -> Controller:
    changes = {"max_risk": tuning["max_risk"]} if "max_risk" in tuning else {}
    if "radius" in tuning:
        changes["ambiguity"] = with_radius(controller.ambiguity, tuning["radius"])
    return controller.replace(**changes)
