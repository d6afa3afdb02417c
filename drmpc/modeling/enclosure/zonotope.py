"""For each sample of a panel, the points  centre + Σ εⱼ generatorⱼ + box  with all |εⱼ| ≤ 1, in compiled code.

A linear map takes each generator to its image, which loses nothing, and the box to a box around its image, which is
cheap. So what is added goes into the box, and becomes a generator only once it is large enough to matter.
"""

from drmpc._shared.jit import helper, helper_inline
from drmpc._shared.lanes import (
    PANEL,
    aligned_zeros,
    fma,
    largest,
    load_panel,
    spread_panel,
    store,
    total,
)
from drmpc._shared.structs import Cube, Integers, Matrix, Struct
from drmpc._shared.types import Array, Indices

_PAIR = 2  # Generators are mapped in pairs, which share the loads of the slopes.
# Of a variable's radius. A side of the box that is longer becomes a generator. A box grows where the plant turns or
# feedback cancels, and ten times this share widens some bounds by several per cent.
_NEGLIGIBLE = 1e-4


class LinearMap(Struct):
    """A sparse matrix for each sample, by rows, and what it last made of a zonotope.

    Args:
        starts: Where each row's entries begin, and where the last one's end.
        columns: The variable of each entry.

    Attributes:
        slopes: (entry, sample).
        radii: (row, sample), those of the image, with its box.
        box: (row, sample), that box.
        common_radii: Working memory, like `images`.
    """

    starts: Integers
    columns: Integers
    slopes: Matrix
    radii: Matrix
    box: Matrix
    common_radii: Matrix
    images: Cube

    def __init__(self, starts: Indices, columns: Indices) -> None:
        rows = len(starts) - 1
        super().__init__(
            starts=starts,
            columns=columns,
            slopes=aligned_zeros(len(columns), PANEL),
            radii=aligned_zeros(rows, PANEL),
            box=aligned_zeros(rows, PANEL),
            common_radii=aligned_zeros(rows, PANEL),
            images=aligned_zeros(_PAIR, rows, PANEL),
        )


class Zonotope(Struct):
    """The zonotopes of a panel of samples.

    Args:
        variables: How many it has.
        most_own: The generators that it must have room for.
        most_common: How many of those may be common ones.

    Attributes:
        centre: (variable, sample).
        radii: The half widths of the box that encloses it all, (variable, sample).
        box: The half widths of its own box, likewise.
        own: Generators, (generator, variable, sample), oldest first.
        common: Generators that are the same for all samples, side by side in the lanes. A linear plant keeps its
            drifts here.
        own_count: How many of the former are in use, and `common_count` of the latter.
    """

    centre: Matrix
    radii: Matrix
    box: Matrix
    own: Cube
    own_count: int
    common: Cube
    common_count: int

    def __init__(self, variables: int, most_own: int, most_common: int) -> None:
        super().__init__(
            centre=aligned_zeros(variables, PANEL),
            radii=aligned_zeros(variables, PANEL),
            box=aligned_zeros(variables, PANEL),
            own=aligned_zeros(most_own + _PAIR, variables, PANEL),
            common=aligned_zeros(most_common // PANEL + _PAIR, variables, PANEL),
        )


@helper
def clear(generators: Array, first: int, count: int, first_variable: int) -> None:
    """Zero `count` generators from the `first` on, in their entries from `first_variable` on."""
    for generator in range(first, first + count):
        for variable in range(first_variable, generators.shape[1]):
            store(generators, (generator, variable, 0), spread_panel(0.0))


@helper
def new_generator(zonotope: Zonotope) -> int:
    """The index of a further own generator, which is 0."""
    clear(zonotope.own, zonotope.own_count, 1, 0)
    zonotope.own_count += 1
    return zonotope.own_count - 1


@helper
def add_common(zonotope: Zonotope, variable: int, length: float) -> None:
    """Add a generator along one variable, of the same length for all samples."""
    place = zonotope.common_count // PANEL
    lane = zonotope.common_count % PANEL
    if not lane:
        clear(zonotope.common, place, 1, 0)
    zonotope.common[place, variable, lane] = length
    zonotope.common_count += 1


@helper
def make_all_own(zonotope: Zonotope) -> None:
    """Give each sample its own copy of the common generators."""
    for index in range(zonotope.common_count):
        for variable in range(len(zonotope.centre)):
            length = zonotope.common[index // PANEL, variable, index % PANEL]
            store(zonotope.own, (zonotope.own_count, variable, 0), spread_panel(length))
        zonotope.own_count += 1
    zonotope.common_count = 0


@helper
def unbox(zonotope: Zonotope, first: int, end: int) -> None:
    """Turn the box's sides along these variables into generators, unless they are negligible for all samples."""
    for variable in range(first, end):
        side = load_panel(zonotope.box, (variable, 0))
        if largest(side - _NEGLIGIBLE * load_panel(zonotope.radii, (variable, 0))) > 0:
            store(zonotope.own, (new_generator(zonotope), variable, 0), side)
            store(zonotope.box, (variable, 0), spread_panel(0.0))


@helper
def box_oldest(zonotope: Zonotope, first: int, most: int) -> None:
    """Of the own generators from the `first` on, keep the `most` newest. The box takes in the others."""
    own = zonotope.own
    excess = zonotope.own_count - first - most
    if excess <= 0:
        return
    for generator in range(first, zonotope.own_count):
        for variable in range(len(zonotope.centre)):
            length = load_panel(own, (generator, variable, 0))
            if generator < first + excess:
                store(zonotope.box, (variable, 0), load_panel(zonotope.box, (variable, 0)) + abs(length))
            else:
                store(own, (generator - excess, variable, 0), length)
    zonotope.own_count -= excess


@helper_inline
def common_places(zonotope: Zonotope) -> int:
    """How much of `common` is in use."""
    return (zonotope.common_count + PANEL - 1) // PANEL


@helper
def transform(zonotope: Zonotope, linear: LinearMap, first: int, count: int) -> None:
    """Replace `count` variables from the `first` on by the first rows of the image. Their centres are the caller's."""
    if zonotope.common_count and _differs_by_sample(linear):
        make_all_own(zonotope)
    _map_generators(linear, zonotope.own, zonotope.own_count, first, count, linear.radii)
    _map_generators(linear, zonotope.common, common_places(zonotope), first, count, linear.common_radii)
    for row in range(len(linear.radii)):
        side = spread_panel(0.0)
        for entry in range(linear.starts[row], linear.starts[row + 1]):
            slope = load_panel(linear.slopes, (entry, 0))
            side = fma(abs(slope), load_panel(zonotope.box, (linear.columns[entry], 0)), side)
        common = total(load_panel(linear.common_radii, (row, 0)))
        store(linear.box, (row, 0), side)
        store(linear.radii, (row, 0), load_panel(linear.radii, (row, 0)) + side + common)
    for row in range(count):
        store(zonotope.box, (first + row, 0), load_panel(linear.box, (row, 0)))
        store(zonotope.radii, (first + row, 0), load_panel(linear.radii, (row, 0)))


@helper_inline
def _differs_by_sample(linear: LinearMap) -> bool:
    gaps = spread_panel(0.0)
    for entry in range(len(linear.slopes)):
        gaps = gaps + abs(load_panel(linear.slopes, (entry, 0)) - linear.slopes[entry, 0])
    return total(gaps) != 0


@helper
def _map_generators(
    linear: LinearMap, generators: Array, used: int, first: int, count: int, radii: Array
) -> None:
    """As `transform`, for the first `used` of `generators`. `radii` gets the sum of the sizes of their images."""
    starts = linear.starts
    columns = linear.columns
    slopes = linear.slopes
    images = linear.images
    for row in range(len(radii)):
        store(radii, (row, 0), spread_panel(0.0))
    clear(generators, used, used % _PAIR, 0)
    for generator in range(0, used, _PAIR):
        for row in range(len(radii)):
            one = spread_panel(0.0)
            other = spread_panel(0.0)
            for entry in range(starts[row], starts[row + 1]):
                slope = load_panel(slopes, (entry, 0))
                one = fma(slope, load_panel(generators, (generator, columns[entry], 0)), one)
                other = fma(slope, load_panel(generators, (generator + 1, columns[entry], 0)), other)
            store(images, (0, row, 0), one)
            store(images, (1, row, 0), other)
            store(radii, (row, 0), load_panel(radii, (row, 0)) + (abs(one) + abs(other)))
        for row in range(count):
            store(generators, (generator, first + row, 0), load_panel(images, (0, row, 0)))
            store(generators, (generator + 1, first + row, 0), load_panel(images, (1, row, 0)))
