"""Reading do-mpc's objects without importing do-mpc."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import casadi as ca
import numpy as np

from drmpc._shared.types import Array

if TYPE_CHECKING:
    from casadi.tools.structure import DMStruct
    from do_mpc.controller import MPC

Design = TypeVar("Design")
MpcOrBuilder: TypeAlias = "MPC | Callable[[], MPC]"

# Their make_step takes a column, and changes the object. So each episode needs an object of its own.
_AS_POLICY = "from_policy(lambda: lambda x, own=build(): own.make_step(x[:, None]), problem, factory=True)"


def flat(value: object) -> Array:
    """A CasADi matrix or a do-mpc structure as a new vector."""
    return np.array(getattr(value, "cat", value), dtype=float).ravel(order="F")


def refilled(structure: "DMStruct", values: "Array | ca.DM") -> "DMStruct":
    """A new numeric structure of the same layout."""
    return type(structure)(structure, data=ca.DM(values))


def is_do_mpc(value: object, name: str) -> bool:
    """Whether `value` is an instance of do-mpc's class of this name."""
    return any(base.__name__ == name and base.__module__.startswith("do_mpc") for base in type(value).__mro__)


def built(design: Design | Callable[[], Design], argument: str = "mpc") -> Design:
    """The design itself, or what a function builds."""
    if isinstance(design, type):
        raise TypeError(f"{argument} must be an object or a function that builds one, got the class itself")
    return design() if is_builder(design) else design  # type: ignore[operator, return-value]


def is_builder(design: object) -> bool:
    """Whether it is a function that builds a design. An `ApproxMPC` can be called too, as any torch module."""
    return callable(design) and not is_do_mpc(design, "ApproxMPC")


def check_supported(mpc: "MPC") -> None:
    """Refuse by name what is no finished MPC, or cannot be certified."""
    if is_do_mpc(mpc, "LQR") or is_do_mpc(mpc, "ApproxMPC"):
        raise TypeError(
            f"do-mpc's {type(mpc).__name__} has no constraints or plan. With a function `build` that makes one, "
            f"use {_AS_POLICY}"
        )
    if not is_do_mpc(mpc, "MPC"):
        raise TypeError(f"mpc must be a do-mpc MPC or a function that builds one, got {type(mpc).__name__}")
    if not mpc.flags["setup"]:
        raise ValueError("the MPC is not set up: call mpc.setup() first")
    if (flat(mpc._p_scaling) != 1).any():
        raise ValueError(
            "scaling['_p', ...] is not supported: do-mpc applies it in the dynamics but not in the costs or "
            "constraints, so the parameter has no single value. Remove it"
        )
