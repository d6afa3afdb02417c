"""Each rule of the affine arithmetic must hold at every point of its box, by NumPy's own functions."""

import casadi as ca
import numpy as np
import pytest
from scipy import special

from drmpc.modeling.expressions.affine_form import AffineForm
from drmpc.modeling.expressions.affine_rules import followed
from drmpc.modeling.expressions.native.listing import read
from drmpc.modeling.expressions.tape import Tape

KNOTS = [-1.0, 0.0, 0.5, 2.0]
HEIGHTS = [1.0, 1.0, -2.0, -2.0]
TABLE = ca.interpolant("table", "linear", [KNOTS], HEIGHTS)
CIRCULAR_AND_HYPERBOLIC = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
SAME_NAMES = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "fabs",
    "floor",
    "ceil",
    "sign",
    *CIRCULAR_AND_HYPERBOLIC,
]


def of_x(own, truth):
    return lambda x, y: getattr(ca, own)(x), lambda x, y: getattr(np, truth)(x)


def both(function):
    return function, function


CASES = {
    **{name: of_x(name, name) for name in SAME_NAMES},
    **{f"a{name}": of_x(f"a{name}", f"arc{name}") for name in CIRCULAR_AND_HYPERBOLIC},
    **{f"power {power}": both(lambda x, y, power=power: x**power) for power in (2, 3, -2, 0.3, 1.5, 101)},
    "erf": (lambda x, y: ca.erf(x), lambda x, y: special.erf(x)),
    "arithmetic": both(lambda x, y: (2 * x - y) * (x + 3) - y / 4),
    "quotient": both(lambda x, y: x / y + 1 / x),
    "varying power": both(lambda x, y: x**y),
    "hypot": (ca.hypot, np.hypot),
    "atan2": (ca.atan2, np.arctan2),
    "fmax": (ca.fmax, np.maximum),
    "fmin": (ca.fmin, np.minimum),
    "clip": (lambda x, y: ca.fmin(0.5, ca.fmax(x + y, -1)), lambda x, y: np.clip(x + y, -1, 0.5)),
    "tank": (lambda x, y: ca.sqrt(ca.fmax(x, 0)), lambda x, y: np.sqrt(np.maximum(x, 0))),
    "less": both(lambda x, y: (x < y) * 2.0 + (x <= 0.3)),
    "equal": (
        lambda x, y: ca.eq(ca.floor(x), 1) - ca.ne(ca.floor(y), 0),
        lambda x, y: 1.0 * (x // 1 == 1) - (y // 1 != 0),
    ),
    "logic": (
        lambda x, y: ca.logic_and(x > 0, y > 0) + 2 * ca.logic_or(x > 1, ca.logic_not(y > 1)),
        lambda x, y: ((x > 0) & (y > 0)) + 2.0 * ((x > 1) | (y <= 1)),
    ),
    "branches": (
        lambda x, y: ca.if_else(x > 0, ca.log(x + 1), y),
        lambda x, y: np.where(x > 0, np.log(x + 1), y),
    ),
    "one branch": (lambda x, y: ca.if_else(x > y, x * y, 0), lambda x, y: np.where(x > y, x * y, 0)),
    "table": (lambda x, y: TABLE(x - y), lambda x, y: np.interp(x - y, KNOTS, HEIGHTS)),
}
BOXES = 400


@pytest.fixture(scope="module")
def enclosures():
    """The boxes' centres and radii, and by case (centre, remainder, low, high, two slopes)."""
    point = ca.SX.sym("point", 2)
    radii = ca.SX.sym("radii", 2)
    function = ca.Function(
        "cases", [point], [ca.vertcat(*(own(point[0], point[1]) for own, _ in CASES.values()))]
    )
    forms = followed(read(function), {row: AffineForm.variable(row, point, radii) for row in range(2)})
    fields = [ca.vertcat(form.centre, form.remainder, form.low, form.high, form.slopes) for form in forms]
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 1.5, (2, BOXES))
    widths = 10 ** rng.uniform(-3, 0.7, BOXES) * rng.choice([0, 0.3, 1], (2, BOXES), p=[0.1, 0.3, 0.6])
    values = Tape([point, radii], ca.vertcat(*fields))(centres, widths)
    return centres, widths, dict(zip(CASES, values.reshape(len(CASES), -1, BOXES), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_form_holds_all_over_its_box(enclosures, name):
    centres, radii, forms = enclosures
    centre, remainder, low, high, *slopes = forms[name]
    grid = np.linspace(-1, 1, 15)
    offsets = radii[:, None] * np.reshape(np.meshgrid(grid, grid), (2, -1, 1))
    with np.errstate(all="ignore"):
        truth = CASES[name][1](*(centres[:, None] + offsets))
        gaps = np.abs(truth - centre - slopes[0] * offsets[0] - slopes[1] * offsets[1]).max(axis=0)
    claimed = np.isfinite(centre + remainder)
    allowance = 1e-11 * (1 + np.abs(truth[:, claimed]).max(axis=0))
    assert np.isfinite(truth[:, claimed]).all()
    assert (gaps[claimed] <= remainder[claimed] + allowance).all()
    assert (truth[:, claimed] >= low[claimed] - allowance).all()
    assert (truth[:, claimed] <= high[claimed] + allowance).all()

    # On a small box the remainder is of second order.
    small = (radii.max(axis=0) < 0.01) & np.isfinite(truth).all(axis=0) & (np.abs(truth).max(axis=0) < 100)
    assert np.median(np.nan_to_num(remainder[small], nan=np.inf)) < 1e-4
