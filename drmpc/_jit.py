"""The one way in which inner loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """Compile on first use and cache on disk. Arithmetic follows IEEE 754, NaN and infinity included."""
    return cast(Function, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def jit_sums(function: Function) -> Function:
    """As `jit`, and sums may be reordered and fused so that they vectorise."""
    options = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    return cast(Function, numba.njit(function, **options))
