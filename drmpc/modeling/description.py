"""Settings as text, for the record of a run."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from drmpc.modeling.uncertainty import Uncertainty


def text(value: Any) -> str:
    """A description that is the same in every run, so without memory addresses."""
    if hasattr(value, "dist") and hasattr(value, "kwds"):
        arguments = [*map(str, value.args), *(f"{key}={entry}" for key, entry in value.kwds.items())]
        return f"{value.dist.name}({', '.join(arguments)})"
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"recorded data {value.shape}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {text(entry)}" for name, entry in value.items())
    if type(value) is Uncertainty:
        groups = {"constant": value.constant, "per step": value.per_step, "state error": value.initial_state}
        return "; ".join(f"{group} {text(sources)}" for group, sources in groups.items() if sources) or "none"
    shown = f"function {value.__name__}" if callable(value) and hasattr(value, "__name__") else str(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", shown)
