"""How a plan chooses its inputs along the horizon."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array

# (states (nx, n), step) -> inputs (nu, n)
ControlLaw = Callable[[Array, int], Array]


@dataclass(frozen=True, eq=False)
class Policy:
    """Planned inputs, with or without feedback.

        u_k = inputs[k]                                      without feedback, and at step 0
        u_k = clip(inputs[k] + K_k (x_k - reference[k]))     otherwise

    The first input has no feedback: the controller does not know the error of its initial state. Under dead
    time, x_k is the whole state: the model's, followed by the inputs in transit, as in `Plan.in_transit`.

    Attributes:
        inputs: The planned inputs, (steps, nu).
        gain: K, as one (nu, nx) matrix for all steps, or (steps, nu, nx) or longer. None without feedback.
        reference: The states at which the feedback is zero, (steps, nx) or longer. A gain needs it.

    Raises:
        ValueError: If there is a gain but no reference, or the gains end before the inputs do.

    Example:
        >>> policy = dr.Policy(np.zeros((2, 1)), gain=np.array([[-2.0]]), reference=np.zeros((2, 1)))
        >>> policy.input_at(1, np.array([[0.25, 3.0]]), np.array([-1.0]), np.array([1.0]))
        array([[-0.5, -1. ]])
    """

    inputs: Array
    gain: Array | None = None
    reference: Array | None = None

    def __post_init__(self) -> None:
        if self.gain is not None and self.reference is None:
            raise ValueError(
                "a policy with a gain needs a reference: the states at which its feedback is zero"
            )
        if self.gain is not None and np.ndim(self.gain) > 2 and len(self.gain) < self.steps:
            raise ValueError(f"the gains cover {len(self.gain)} steps, but the inputs {self.steps}")

    @property
    def steps(self) -> int:
        """How many steps it covers."""
        return len(self.inputs)

    def input_at(self, step: int, x: Array, lower: Array, upper: Array) -> Array:
        """The input that the policy applies.

        Args:
            step: The number of steps since the plan was made.
            x: The state then, (nx,), or one for each sample, (nx, n).
            lower: The inputs' lower bounds, (nu,), at which the feedback saturates.
            upper: Their upper bounds, (nu,).

        Returns:
            A new array, (nu,) or (nu, n).
        """
        planned = self.inputs[step]
        if step == 0 or self.gain is None or self.reference is None:
            return planned.copy() if x.ndim == 1 else np.repeat(planned[:, None], x.shape[1], axis=1)
        gain = self.gain[step] if np.ndim(self.gain) > 2 else self.gain
        column = np.s_[:] if x.ndim == 1 else np.s_[:, None]
        with np.errstate(all="ignore"):  # A sample that has diverged is no error.
            u = planned[column] + gain @ (x - self.reference[step][column])
        return np.clip(u, lower[column], upper[column])


@dataclass(frozen=True, eq=False)
class FunctionPolicy:
    """A first input, and then any function of the state.

    Attributes:
        first_input: The input at step 0, (nu,), which all samples share.
        act: Gives the later inputs. It is called once for each step, in order, so it may have a memory.
        steps: How many steps it covers.
    """

    first_input: Array
    act: ControlLaw
    steps: int

    def input_at(self, step: int, x: Array, lower: Array, upper: Array) -> Array:
        """As `Policy.input_at`, for states (nx, n). The bounds are left to `act`."""
        if step == 0:
            return np.repeat(self.first_input[:, None], x.shape[1], axis=1)
        return self.act(x, step)
