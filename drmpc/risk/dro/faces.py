"""The safe set of a margin as a polytope, where the margin is the largest of some affine functions of the point.

A polytope has known faces and distances. Kernel bounds are sharper with them, and a Wasserstein ball needs them.
"""

import cvxpy as cp
import numpy as np

from drmpc.risk.losses.regions import Polytope
from drmpc.risk.losses.samples import Samples

_MOST_FACES = 256  # A sum of k absolute values has 2ᵏ.


def safe_polytope(margin: cp.Expression, point: cp.Variable, samples: Samples) -> Polytope | None:
    """Where the scalar `margin`, whose only variable is `point`, is at most 0; or None if that is not plain."""
    pieces = _pieces(margin)
    if pieces is None:
        return None
    # Steps of the samples' own size keep the round-off in the differences small.
    centre = samples.mean
    values = []
    for probe in (centre, *(centre + np.diag(samples.scales))):
        point.value = probe
        values.append(np.ravel(pieces.value))
    normals = (np.array(values[1:]) - values[0]).T / samples.scales
    offsets = normals @ centre - values[0]
    has_normal = normals.any(axis=1)
    if (offsets[~has_normal] < 0).any():  # Nothing is safe.
        return None
    return Polytope(normals[has_normal], offsets[has_normal])


def _pieces(node: cp.Expression) -> cp.Expression | None:
    """An affine vector whose largest entry is the largest entry of `node`, or None."""
    if node.is_affine():
        return cp.vec(node, order="C")
    kind = type(node).__name__  # cvxpy does not export all of these classes.
    if kind in ("abs", "norm_inf"):
        parts = [_pieces(node.args[0]), _pieces(-node.args[0])]
    elif kind in ("max", "maximum", "Hstack", "reshape") or (kind == "AddExpression" and node.size == 1):
        parts = [_pieces(argument) for argument in node.args]
    else:
        return None
    found = [part for part in parts if part is not None]
    if len(found) < len(parts):
        return None
    return _sums(found) if kind == "AddExpression" else cp.hstack(found)


def _sums(terms: list[cp.Expression]) -> cp.Expression | None:
    """max a + max b = the largest a_i + b_j."""
    if np.prod([term.size for term in terms], dtype=float) > _MOST_FACES:
        return None
    choices = np.indices([term.size for term in terms]).reshape(len(terms), -1)
    return sum(term[chosen] for term, chosen in zip(terms, choices, strict=True))
