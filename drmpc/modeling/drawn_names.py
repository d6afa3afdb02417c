"""Refuses a known value on a name that is also drawn. The draw would replace it, and the forecast be lost."""

from collections.abc import Iterable

from drmpc.modeling.uncertainty import Uncertainty

WAY_FORWARD = "Use two parameters, a forecast and its error, and add them in the model"


def check_not_drawn(argument: str, names: Iterable[str], uncertainty: Uncertainty | None) -> None:
    """Raise a `ValueError` if `uncertainty` draws any of the parameters `names`, which `argument` sets."""
    if uncertainty is None:
        return
    both = sorted(name for name in names if name in uncertainty.constant or name in uncertainty.per_step)
    if both:
        raise ValueError(
            f"{argument} and the uncertainty both set {both}, and a draw would replace the known value. "
            f"{WAY_FORWARD}"
        )
