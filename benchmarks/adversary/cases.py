"""Seeded questions for drmpc, each with the adversary's own description of the same problem."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import drmpc as dr
from benchmarks.adversary.sets import RADIAL, Distribution, Term

FUNCTIONS = {"probability": 38, "certify": 26, "expectation": 25, "quantile": 6, "cvar": 5}
FAMILIES = {
    "gaussian": 30, "laplace": 3, "matern 1.5": 3, "matern 2.5": 3, "sum": 3, "polynomial": 3, "custom": 1,
    "wasserstein": 25, "kl": 11, "total variation": 13, "moments": 5,
}  # fmt: skip
KERNELS = tuple(FAMILIES)[:7]
SHAPES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy": lambda rng, shape: rng.standard_t(2, shape),
    "skewed": lambda rng, shape: rng.lognormal(0, 0.8, shape) - 1.3,
    "uniform": lambda rng, shape: rng.uniform(-1.7, 1.7, shape),
    "two values": lambda rng, shape: 2.0 * (rng.random(shape) < rng.choice([0.05, 0.5])) - 1,
    "rounded": lambda rng, shape: np.round(2 * rng.normal(size=shape)) / 2,
    "clusters": lambda rng, shape: rng.choice([-2.0, 0, 1], shape) + 1e-6 * rng.normal(size=shape),
    "outliers": lambda rng, shape: rng.normal(size=shape) * np.where(rng.random(shape) < 0.05, 60, 1),
}
LOSSES = {  # Of standardised points z, with a number c between 0 and 2.5
    "linear": lambda z, c: z.sum(axis=1),
    "square": lambda z, c: ((z - c) ** 2).sum(axis=1),
    "hinge": lambda z, c: np.maximum(z[:, 0] - c, 0),
    "norm": lambda z, c: np.linalg.norm(z - c, axis=1),
    "saturating": lambda z, c: np.tanh(3 * (z[:, -1] - c)),
    "wave": lambda z, c: np.sin(4 * z[:, 0]) * np.cos(c * z[:, -1]),
    "spike": lambda z, c: np.exp(-(((z - c) / 0.05) ** 2).sum(axis=1)),
    "ratio": lambda z, c: z[:, 0] / (0.1 + (z[:, -1] - c) ** 2),
    "cusp": lambda z, c: -np.sqrt(np.abs(z[:, 0] - c)),
    "step": lambda z, c: np.where(z.max(axis=1) >= c, 1.0, 0.1 * np.arctan(z[:, 0])),
    "clipped": lambda z, c: np.clip(z[:, 0] ** 3 - np.log1p(z[:, -1] ** 2), -1, 1 + c),
    "black box": lambda z, c: np.sinc(z[:, 0] - c),
}


@dataclass
class Case:
    seed: int
    function: str
    family: str
    labels: dict  # What else was drawn, for the report
    samples: Distribution
    source: Distribution  # The centre of the set: the samples, or with a confidence what they were drawn from
    ambiguity: object
    terms: tuple  # Of the kernel; a size of None is left to drmpc.
    options: dict  # For drmpc's function
    lower: np.ndarray  # The support's ends
    upper: np.ndarray
    extra: np.ndarray | None  # The points of a finite support
    unit: float
    loss: Callable | None = None  # For a probability, the margin


def pick(rng, options):
    """One of a list, or one key of a mapping to weights."""
    weights = np.array(list(options.values()) if isinstance(options, dict) else [1] * len(options), float)
    return list(options)[rng.choice(len(weights), p=weights / weights.sum())]


def make_case(seed):
    rng = np.random.default_rng([2024, seed])
    function = pick(rng, FUNCTIONS)
    family = pick(rng, FAMILIES)
    if (function, family) == ("certify", "custom"):  # drmpc refuses that.
        function = "probability"
    support = pick(rng, {"whole": 3, "box": 4, "half": 1, "points": 3 * (function != "certify")})
    slow = family in (*KERNELS, "moments") and support != "points"
    dimension = pick(rng, {1: 90, 2: 7, 3: 1, 5: 2} if slow else {1: 4, 2: 3, 3: 2, 5: 1})
    dimension = dimension if function in ("probability", "expectation") else 1
    polynomial = family in ("polynomial", "moments", "sum")
    confident = function in ("probability", "certify", "quantile") and rng.random() < 0.25
    if family in ("polynomial", "moments", "custom"):  # drmpc refuses a confidence on the other supports.
        confident &= support == "points" or (support == "box" and family != "custom")
    confident &= function != "quantile" or family in ("gaussian", "wasserstein", "kl", "total variation")

    count = pick(rng, {1: 1, 2: 2, 7: 15, 20: 40, 45: 35, 300: 3 * (dimension == 1), 1500: dimension == 1})
    count = min(count, 45) if support == "points" or confident else count
    shape = pick(rng, SHAPES.keys())
    z = SHAPES[shape](rng, (count, dimension))
    limit = pick(rng, [0.0, 1.0, *rng.uniform(0.5, 4, 5), 12.0])
    unit = pick(rng, [0.3, 1.0, 3.0] if polynomial else [1e-9, 0.02, 1.0, 1.0, 40.0, 1e9])
    safe = "margin" if function != "probability" or (dimension == 1 and rng.random() < 0.6) else None
    safe = safe or pick(rng, ["box", "polytope", "ellipsoid"] + ["function"] * (family != "wasserstein"))
    origin = unit * pick(rng, [0, 0, 2 if polynomial else -1000])
    origin = -unit * limit if safe == "margin" and function != "expectation" else origin

    weighted = function != "certify" and rng.random() < 0.25
    weights = rng.dirichlet(np.ones(count)) if weighted or confident else np.full(count, 1 / count)
    source = samples = Distribution(origin + unit * z, weights)
    options = {"weights": weights} if weighted and not confident else {}
    if confident:
        drawn = rng.choice(count, pick(rng, [20, 100, 600]), p=weights)
        samples = Distribution(source.points[drawn], np.full(len(drawn), 1 / len(drawn)))
        options["confidence"] = 0.95
    lower, upper, extra = _support(rng, support, source.points, unit, options)
    if function in ("quantile", "cvar"):
        options["risk"] = pick(rng, [0.02, 0.05, 0.2, 0.5])

    # A certificate states one bandwidth at most, and no fitted Wasserstein radius.
    ambiguity, terms = _ambiguity(rng, family, dimension, unit, stated=function != "certify")
    labels = {"support": support, "dimension": dimension, "shape": shape}
    case = Case(
        seed, function, family, labels, samples, source, ambiguity, terms, options, lower, upper, extra, unit
    )
    if function == "expectation":
        name = pick(rng, LOSSES.keys())
        c = rng.uniform(0, 2.5)
        if name == "step" and support == "box" and rng.random() < 0.5:
            c = (upper.max() - origin) / unit  # The jump lies on the support's edge.
        case.loss = options["loss"] = lambda x: LOSSES[name]((x - origin) / unit, c)
        labels["loss"] = name
    else:
        options["safe"], case.loss = _safe_set(rng, safe, dimension, origin, unit, limit)
        labels["safe"] = safe
        if options["safe"] is None:
            del options["safe"]
    return case


def _support(rng, kind, points, unit, options):
    dimension = points.shape[1]
    lower = np.full(dimension, -np.inf)
    upper = np.full(dimension, np.inf)
    if kind == "points":
        options["support"] = np.vstack(
            [points, np.median(points, 0) + 2.5 * unit * rng.normal(size=(40, dimension))]
        )
        return lower, upper, options["support"]
    if kind != "whole":
        room = unit * pick(rng, [0.0, 0.3, 2.0, 2.0, 6.0, 40.0]) * rng.uniform(0.5, 1, (2, dimension))
        ends = [points.min(axis=0) - room[0], points.max(axis=0) + room[1]]
        kept = (True, True) if kind == "box" else pick(rng, [(True, False), (False, True)])
        lower = ends[0] if kept[0] else lower
        upper = ends[1] if kept[1] else upper
        options["support"] = dr.Box(lower, upper)
    return lower, upper, None


def _safe_set(rng, kind, dimension, origin, unit, limit):
    """What drmpc is given, and the adversary's margin function."""
    if kind == "margin":
        return None, lambda x: x[:, 0]
    size = unit * max(limit, 0.5)
    if kind == "box":
        low = np.where(rng.random(dimension) < 0.5, -np.inf, origin - size * rng.uniform(1, 2, dimension))
        high = np.full(dimension, origin + size)
        return dr.Box(low, high), lambda x: np.maximum(low - x, x - high).max(axis=1)
    if kind == "polytope":
        normals = rng.normal(size=(rng.integers(1, 6), dimension))
        offsets = normals.sum(axis=1) * origin + size * np.linalg.norm(normals, axis=1)
        return dr.Polytope(normals, offsets), lambda x: (x @ normals.T - offsets).max(axis=1)
    if kind == "ellipsoid":
        root = size * (
            np.diag(rng.uniform(0.8, 2, dimension)) + 0.2 * rng.normal(size=(dimension, dimension))
        )
        centre = origin + 0.5 * unit * rng.normal(size=dimension)
        inverse = np.linalg.inv(root)
        return dr.Ellipsoid(
            centre, root @ root.T
        ), lambda x: (((x - centre) @ inverse.T) ** 2).sum(axis=1) - 1
    level = pick(rng, [0.3, 0.9])
    name = pick(rng, ["wave", "spike", "ratio", "clipped", "norm", "black box"])

    def margin(x):
        return LOSSES[name]((x - origin) / unit, 1.3) - (3 * level + 1 if name == "norm" else level)

    return margin, margin


def _ambiguity(rng, family, dimension, unit, stated):
    radius = 10 ** rng.uniform(*pick(rng, {(-2.5, -0.7): 8, (-4, -2.5): 1, (-0.7, 0.3): 1}))
    if family == "wasserstein":
        relative = stated and rng.random() < 0.3
        return dr.WassersteinBall(
            radius * (1 if relative else unit), pick(rng, [1, 2]), relative=relative
        ), ()
    if family == "moments":
        return dr.MomentSet(pick(rng, [1, 2, 2, 3, 4] if dimension < 3 else [1, 2])), ()
    if family in ("kl", "total variation"):
        return (dr.KLBall if family == "kl" else dr.TotalVariationBall)(radius), ()
    kinds = [family]
    if family == "sum":
        kinds = ["gaussian", pick(rng, {"gaussian": 4, "matern 2.5": 2, "laplace": 1, "polynomial": 1})]
    plain = len(kinds) == 1 and rng.random() < 0.8
    terms = []
    kernels = []
    for kind in kinds:
        weight = 1.0 if plain else 10 ** rng.uniform(-1, 1)
        kernel, size = _kernel(rng, kind, dimension, unit, may_fit=stated or plain)
        terms.append(Term(weight, kind, size))
        kernels.append(kernel if plain else weight * kernel)
    return dr.MMDBall(radius, sum(kernels)), tuple(terms)


def _kernel(rng, kind, dimension, unit, may_fit):
    if kind == "polynomial":
        degree = pick(rng, [1, 2, 2, 3, 4] if dimension < 3 else [1, 2])
        return dr.PolynomialKernel(degree), degree
    size = unit * 10 ** rng.uniform(-0.8, 0.7) * rng.uniform(0.6, 1.6, pick(rng, [1, dimension]))
    if kind == "custom":
        return dr.CustomKernel(
            lambda a, b: RADIAL[kind](np.linalg.norm((a[:, None] - b) / size, axis=2))
        ), size
    options = {"bandwidth": size}
    if may_fit and rng.random() < 0.5:
        size = None
        options = {"bandwidth": pick(rng, [None, None, "per_axis"]), "scale": pick(rng, [1, 1, 0.4, 3])}
    if kind.startswith("matern"):
        return dr.MaternKernel(smoothness=float(kind[-3:]), **options), size
    return (dr.GaussianKernel if kind == "gaussian" else dr.LaplaceKernel)(**options), size
