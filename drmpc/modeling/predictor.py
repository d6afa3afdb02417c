"""A gain that was designed without dead time, applied to the state that is predicted for each input's arrival.

For the plant x⁺ = A x + B a, an input i with the delay d is  u_i = K_i x̂_d,  where

    x̂_0 = x,    x̂_(j+1) = A x̂_j + B a_j

and a_j holds what is in transit for step j, or K_i x̂_j for an input that is still free then. Undisturbed, the
loop therefore has the poles of A + B K, as it would without dead time.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.lqr import linearise_acting
from drmpc.modeling.model import Model


def on_whole_state(model: Model, gain: Array, x: Array, u: Array, p: Array) -> Array:
    """A new gain on x and the inputs in transit, for the plant linearised here. One that has their columns stays."""
    dead_time = model.dead_time
    size = model.nx + dead_time.size
    if gain.shape[-1] == size:
        return gain.copy()
    transition, effect = linearise_acting(model, x, u, p)
    predicted, in_transit = np.vsplit(np.eye(size), [model.nx])
    whole = np.empty((model.nu, size))
    for step in range(dead_time.delays.max() + 1):
        acting = gain @ predicted
        arrives = dead_time.delays == step
        whole[arrives] = acting[arrives]
        is_due = dead_time.delays[dead_time.entries] - dead_time.lags == step
        acting[dead_time.entries[is_due]] = in_transit[is_due]
        predicted = transition @ predicted + effect @ acting
    return whole
