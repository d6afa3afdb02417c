"""The compiled loop that takes each sample's zonotope through the steps of a rollout, a panel of samples at a time.

The variables are those of `EnclosedStep`: the lasting ones, the inputs if there is feedback, and the step's draws.
"""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import PANEL, Lanes, if_above, larger, load_panel, spread_panel, store
from drmpc._shared.structs import Cube, Integers, Matrix, Struct, Vector, call
from drmpc._shared.types import Array
from drmpc.modeling.enclosure.zonotope import (
    LinearMap,
    Zonotope,
    add_common,
    box_oldest,
    clear,
    common_places,
    make_all_own,
    new_generator,
    transform,
    unbox,
)
from drmpc.modeling.expressions.native.runner import FIRST_INPUT, Runner
from drmpc.modeling.expressions.native.vectors import RUNAWAY


class Feedback(Struct):
    """u = clip(offset + gain · the lasting variables). Without feedback there are no inputs.

    Attributes:
        offsets: (step, input).
        gains: (step, entry), the slopes of `law`.
        lower: The inputs' lower bounds.
        upper: Their upper bounds.
        chords: Working memory, one for each sample.
    """

    law: LinearMap
    offsets: Matrix
    gains: Matrix
    lower: Vector
    upper: Vector
    chords: Vector


class Propagation(Struct):
    """What `propagate` reads and writes. Samples come in whole panels.

    Attributes:
        step: Runs the tape of an `EnclosedStep`.
        linear: Takes its slopes.
        margin_rows: As in `EnclosedStep`.
        most_generators: Besides the first ones, which are never given up. The oldest of any more join the box.
        shared: (step, value), as `PolicyScan.per_step`.
        start: (lasting variable, sample), the first centres.
        start_axes: The variable along which each generator of the start lies.
        start_lengths: Their lengths, (generator, sample).
        centres: Of the draws, (step, draw, sample).
        stretches: Likewise. All steps share one ε for each draw.
        drifts: (step, draw). Each has its own ε.
        lowest: Takes the lower bounds on the margins, (row, step, sample).
        highest: Takes the upper ones.
        health: Working memory, one for each sample. It is NaN or beyond `RUNAWAY` once that is lost.
    """

    step: Runner
    linear: LinearMap
    margin_rows: Integers
    feedback: Feedback
    zonotope: Zonotope
    most_generators: int
    shared: Matrix
    start: Matrix
    start_lengths: Matrix
    start_axes: Integers
    centres: Cube
    stretches: Cube
    drifts: Matrix
    lowest: Cube
    highest: Cube
    health: Vector


@jit_bare
def propagate(run: Propagation) -> None:
    """Fill `run.lowest` and `run.highest`."""
    zonotope = run.zonotope
    lasting = len(run.start)
    for first in range(0, run.start.shape[1], PANEL):
        _begin(run, first)
        first_generators = zonotope.own_count
        for step in range(len(run.shared)):
            if len(run.feedback.lower):
                _add_inputs(zonotope, run.feedback, step, lasting)
            _add_draws(run, step, first)
            _linearise(run, step)
            transform(zonotope, run.linear, 0, lasting)
            _add_remainders(run)
            _read_margins(run, step, first)
            # The inputs and the draws end with the step.
            clear(zonotope.own, 0, zonotope.own_count, lasting)
            clear(zonotope.common, 0, common_places(zonotope), lasting)
            box_oldest(zonotope, first_generators, run.most_generators)
            unbox(zonotope, 0, lasting)


@helper
def _begin(run: Propagation, first: int) -> None:
    """Start the panel at the sample `first`. The leading generators are for the stretches of the per-step draws."""
    zonotope = run.zonotope
    zonotope.own_count = 0
    zonotope.common_count = 0
    store(run.health, 0, spread_panel(0.0))
    for variable in range(len(run.start)):
        store(zonotope.centre, (variable, 0), load_panel(run.start, (variable, first)))
        store(zonotope.radii, (variable, 0), spread_panel(0.0))
        store(zonotope.box, (variable, 0), spread_panel(0.0))
    for _ in range(run.drifts.shape[1]):
        new_generator(zonotope)
    for index in range(len(run.start_axes)):
        variable = run.start_axes[index]
        length = load_panel(run.start_lengths, (index, first))
        store(zonotope.own, (new_generator(zonotope), variable, 0), length)
        store(zonotope.radii, (variable, 0), load_panel(zonotope.radii, (variable, 0)) + abs(length))


@helper
def _add_inputs(zonotope: Zonotope, feedback: Feedback, step: int, first_input: int) -> None:
    """Set the variables from `first_input` on to what the feedback law gives."""
    law = feedback.law
    inputs = len(feedback.lower)
    for entry in range(len(law.slopes)):
        store(law.slopes, (entry, 0), spread_panel(feedback.gains[step, entry]))
    transform(zonotope, law, first_input, inputs)
    for row in range(inputs):
        centre = spread_panel(feedback.offsets[step, row])
        for entry in range(law.starts[row], law.starts[row + 1]):
            centre = centre + feedback.gains[step, entry] * load_panel(
                zonotope.centre, (law.columns[entry], 0)
            )
        store(zonotope.centre, (first_input + row, 0), centre)
        if _saturate(zonotope, first_input + row, feedback.lower[row], feedback.upper[row], feedback.chords):
            make_all_own(zonotope)
            chords = load_panel(feedback.chords, 0)
            for generator in range(zonotope.own_count):
                place = (generator, first_input + row, 0)
                store(zonotope.own, place, chords * load_panel(zonotope.own, place))
    unbox(zonotope, first_input, first_input + inputs)


@helper
def _saturate(zonotope: Zonotope, variable: int, lower: float, upper: float, chords: Array) -> bool:
    """Clip a variable, and tell whether any sample may meet a bound. The caller scales the generators by `chords`.

    Over the range of its argument, the clip is its chord, give or take the gaps at the two bounds.
    """
    saturates = False
    for sample in range(PANEL):
        centre = zonotope.centre[variable, sample]
        radius = zonotope.radii[variable, sample]
        low = centre - radius
        high = centre + radius
        chords[sample] = 1.0
        if low >= lower and high <= upper:
            continue
        saturates = True
        rise = _clip(high, lower, upper) - _clip(low, lower, upper)
        chord = rise / (high - low) if high > low else 0.0
        least = math.inf
        most = -math.inf
        for point in (low, high, _clip(lower, low, high), _clip(upper, low, high)):
            offset = _clip(point, lower, upper) - chord * (point - centre)
            least = min(least, offset)
            most = max(most, offset)
        gap = (most - least) / 2
        chords[sample] = chord
        zonotope.centre[variable, sample] = (least + most) / 2
        zonotope.radii[variable, sample] = chord * radius + gap
        zonotope.box[variable, sample] = chord * zonotope.box[variable, sample] + gap
    return saturates


@helper_inline
def _clip(value: float, lower: float, upper: float) -> float:
    return min(max(value, lower), upper)


@helper
def _add_draws(run: Propagation, step: int, first: int) -> None:
    """Set the last variables to the step's draws."""
    zonotope = run.zonotope
    draws = run.drifts.shape[1]
    for draw in range(draws):
        variable = len(zonotope.centre) - draws + draw
        stretch = load_panel(run.stretches, (step, draw, first))
        drift = run.drifts[step, draw]
        store(zonotope.centre, (variable, 0), load_panel(run.centres, (step, draw, first)))
        store(zonotope.radii, (variable, 0), abs(stretch) + abs(drift))
        store(zonotope.own, (draw, variable, 0), stretch)
        if drift:
            add_common(zonotope, variable, drift)


@helper_inline
def _results(run: Propagation) -> int:
    """How many the step has: the lasting variables, and the margins."""
    return len(run.start) + len(run.margin_rows)


@helper
def _linearise(run: Propagation, step: int) -> None:
    """Run the tape on the boxes around the zonotopes, and take its slopes. Those of a lost sample are 0."""
    work = run.step.work
    zonotope = run.zonotope
    variables = len(zonotope.centre)
    first_centre = FIRST_INPUT + run.shared.shape[1]
    for column in range(run.shared.shape[1]):
        store(work, (FIRST_INPUT + column, 0), spread_panel(run.shared[step, column]))
    for variable in range(variables):
        store(work, (first_centre + variable, 0), load_panel(zonotope.centre, (variable, 0)))
        store(work, (first_centre + variables + variable, 0), load_panel(zonotope.radii, (variable, 0)))
    call(run.step.run, PANEL)

    first_result = run.step.first_result
    slopes = run.linear.slopes
    first_slope = first_result + 2 * _results(run)
    health = load_panel(run.health, 0)
    for row in range(first_result, first_slope + len(slopes)):
        health = health + abs(load_panel(work, (row, 0)))
    store(run.health, 0, health)
    limit = spread_panel(RUNAWAY)
    for row in range(first_result, first_slope):
        store(work, (row, 0), if_above(limit, health, load_panel(work, (row, 0)), 0.0))
    for entry in range(len(slopes)):
        store(slopes, (entry, 0), if_above(limit, health, load_panel(work, (first_slope + entry, 0)), 0.0))


@helper
def _add_remainders(run: Propagation) -> None:
    """Complete the step: the new centres, and the remainders in the box. A sample whose radii run away is lost."""
    work = run.step.work
    zonotope = run.zonotope
    first_centre = run.step.first_result
    first_remainder = first_centre + _results(run)
    for variable in range(len(run.start)):
        remainder = load_panel(work, (first_remainder + variable, 0))
        radius = load_panel(zonotope.radii, (variable, 0)) + remainder
        store(zonotope.centre, (variable, 0), load_panel(work, (first_centre + variable, 0)))
        store(zonotope.box, (variable, 0), load_panel(zonotope.box, (variable, 0)) + remainder)
        store(zonotope.radii, (variable, 0), radius)
        store(run.health, 0, load_panel(run.health, 0) + radius)


@helper
def _read_margins(run: Propagation, step: int, first: int) -> None:
    """Each row's bounds over all instants, by the zonotope or by interval arithmetic, whichever is sharper."""
    work = run.step.work
    margins = len(run.margin_rows)
    first_centre = run.step.first_result + len(run.start)
    first_remainder = first_centre + _results(run)
    first_low = first_remainder + margins + len(run.linear.slopes)
    first_high = first_low + margins
    limit = spread_panel(RUNAWAY)
    health = load_panel(run.health, 0)
    rows = len(run.lowest)
    for row in range(rows):
        lowest = spread_panel(math.inf)
        highest = spread_panel(-math.inf)
        for margin in range(row, margins, rows):
            centre = load_panel(work, (first_centre + margin, 0))
            reach = load_panel(run.linear.radii, (run.margin_rows[margin], 0))
            reach = reach + load_panel(work, (first_remainder + margin, 0))
            low = larger(load_panel(work, (first_low + margin, 0)), centre - reach)
            high = _smaller(load_panel(work, (first_high + margin, 0)), centre + reach)
            lowest = _smaller(lowest, low)
            highest = larger(highest, high)
        store(run.lowest, (row, step, first), if_above(limit, health, lowest, -math.inf))
        store(run.highest, (row, step, first), if_above(limit, health, highest, math.inf))


@helper_inline
def _smaller(left: Lanes, right: Lanes) -> Lanes:
    """The smaller in each lane, and `right` where either is NaN."""
    return if_above(right, left, left, right)
