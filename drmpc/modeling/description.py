"""Settings as text, for the record of a run. A study resumes only if these texts are unchanged."""

import re
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from drmpc.modeling.uncertainty import Uncertainty

_MOST_VALUES = 8  # A larger array is described by its shape.
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class _Family(Protocol):
    name: str


@runtime_checkable
class _FrozenDistribution(Protocol):
    """Such as `scipy.stats.norm(0, 1)`, whose class is not public and whose repr does not give its arguments."""

    dist: _Family
    args: tuple[object, ...]
    kwds: dict[str, object]


def text(value: object) -> str:
    """A description that is the same in every run, so without memory addresses."""
    if isinstance(value, _FrozenDistribution):
        keywords = [f"{key}={entry}" for key, entry in value.kwds.items()]
        return f"{value.dist.name}({', '.join([*map(str, value.args), *keywords])})"
    if isinstance(value, np.ndarray) and value.size > _MOST_VALUES:
        return f"recorded data {value.shape}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {text(entry)}" for name, entry in value.items())
    if type(value) is Uncertainty:  # A subclass describes itself.
        groups = {"constant": value.constant, "per step": value.per_step, "state error": value.initial_state}
        parts = [f"{group} {text(sources)}" for group, sources in groups.items() if sources]
        if value.fit_error is not None:
            parts.append("the error of their fit")
        return "; ".join(parts) or "none"
    if callable(value) and hasattr(value, "__name__"):  # A user's callable object may have no name.
        return f"function {value.__name__}"
    return _MEMORY_ADDRESS.sub("", str(value))
