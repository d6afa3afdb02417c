"""Follows affine forms through a tape, with a loop for each of its loops.

A remainder knows no signs, so within one turn it grows even where the true error is damped, and a stiff plant would
multiply that by each substep. So each turn starts by making the remainders variables of their own, and ends by
folding them back with their slopes.
"""

from dataclasses import replace

import casadi as ca

from drmpc.modeling.expressions._segments import Segment
from drmpc.modeling.expressions.affine_form import AffineForm
from drmpc.modeling.expressions.affine_rules import Term, followed
from drmpc.modeling.expressions.native.listing import Listing, read
from drmpc.modeling.expressions.tape import SUBSTEPS, Program, Tape

Memory = dict[int, Term]
# The variables on which a value has a slope; None if it is fixed
Pattern = tuple[int, ...] | None


def follow_tape(
    tape: Tape, inputs: list[Term], wanted: list[int], program: Program, radii: ca.SX, *, one_substep: bool
) -> list[Term]:
    """The `wanted` outputs of a tape, as expressions of a new `program`. See `followed` for what is refused.

    With `one_substep` they hold for that number alone, and are far shorter. A loop must carry every slope that any
    number of turns can give, while a single turn links each state only to its neighbours.
    """
    *loops, outputs = tape.segments
    last = _listing(outputs, wanted)
    needed = _rows_read(last)
    stages = []
    for start, update in reversed(list(zip(loops[::2], loops[1::2], strict=True))):
        rows, turn = _live_part(update, needed)
        if rows:
            first = _listing(start, [row - (start.first_row or 0) for row in rows])
            needed |= _rows_read(first) | _rows_read(turn)
            stages.append((rows, first, turn, update.turns))

    memory: Memory = dict(enumerate([ca.SX(1) if one_substep else program.fraction, *inputs]))
    for rows, first, turn, turns in reversed(stages):
        loop = _Loop(turn, rows, memory, radii)
        before = followed(first, memory)
        is_single = one_substep and turns == SUBSTEPS
        after = loop.after_turn(before) if is_single else loop.run(before, turns, program)
        memory |= dict(zip(rows, after, strict=True))
    return followed(last, memory)


def _listing(segment: Segment, wanted: list[int]) -> Listing:
    memory = segment.function.sx_in(0)
    return read(ca.Function("part", [memory], [segment.function(memory)[wanted, :]]))


def _rows_read(listing: Listing) -> set[int]:
    return {instruction.row for instruction in listing.instructions if instruction.op == ca.OP_INPUT}


def _live_part(update: Segment, needed: set[int]) -> tuple[list[int], Listing]:
    """The rows of a loop that the `needed` ones depend on, and the listing of their update."""
    first = update.first_row or 0
    own = set(range(first, first + update.function.numel_out(0)))
    live = own & needed
    while True:
        rows = sorted(live)
        listing = _listing(update, [row - first for row in rows])
        live |= own & _rows_read(listing)
        if len(live) == len(rows):
            return rows, listing


class _Loop:
    """Carries the forms of some `rows` of the memory from turn to turn, packed into one vector."""

    def __init__(self, turn: Listing, rows: list[int], memory: Memory, radii: ca.SX) -> None:
        self._turn = turn
        self._rows = rows
        self._memory = memory
        self._radii = radii

    def run(self, start: list[Term], turns: int, program: Program) -> list[Term]:
        patterns = [_pattern(term) for term in start]
        while True:  # Dependence spreads from row to row, so this is repeated until it has settled.
            symbols = ca.SX.sym("trial", self._packed(start, patterns).numel())
            following = self.after_turn(self._unpacked(symbols, patterns))
            wider = [
                _joined(pattern, _pattern(term)) for pattern, term in zip(patterns, following, strict=True)
            ]
            if wider == patterns:
                break
            patterns = wider

        def update(carried: ca.SX) -> ca.SX:
            return ca.cse(ca.substitute(self._packed(following, patterns), symbols, carried))

        return self._unpacked(program.loop(self._packed(start, patterns), update, turns), patterns)

    def after_turn(self, carried: list[Term]) -> list[Term]:
        """The rows' terms one turn later."""
        size = self._radii.numel()
        remainders = ca.vertcat(*(term.remainder if isinstance(term, AffineForm) else 0 for term in carried))
        radii = ca.vertcat(self._radii, remainders)

        def widened(term: Term, own: int | None = None) -> Term:
            if not isinstance(term, AffineForm):
                return term
            slopes = ca.vertcat(term.slopes, ca.SX(len(carried), 1))
            if own is None or term.remainder.is_zero():
                return replace(term, slopes=slopes, radii=radii)
            slopes[size + own] = 1
            return replace(term, slopes=slopes, remainder=ca.SX(0), radii=radii)

        def folded(term: Term) -> Term:
            if not isinstance(term, AffineForm):
                return term
            remainder = term.remainder + ca.dot(ca.fabs(term.slopes[size:]), remainders)
            return AffineForm(term.centre, term.slopes[:size], remainder, *term.ends, self._radii)

        memory = {row: widened(term) for row, term in self._memory.items()}
        memory |= {row: widened(carried[own], own) for own, row in enumerate(self._rows)}
        return [folded(term) for term in followed(self._turn, memory)]

    def _packed(self, terms: list[Term], patterns: list[Pattern]) -> ca.SX:
        parts = []
        for term, pattern in zip(terms, patterns, strict=True):
            if isinstance(term, AffineForm):
                parts += [
                    term.centre,
                    term.remainder,
                    term.low,
                    term.high,
                    term.slopes[list(pattern or ()), :],
                ]
            elif pattern is None:
                parts.append(term)
            else:
                parts += [term, 0, term, term, ca.SX(len(pattern), 1)]
        return ca.densify(ca.vertcat(*parts))

    def _unpacked(self, vector: ca.SX, patterns: list[Pattern]) -> list[Term]:
        entries = iter(ca.vertsplit(vector))
        terms: list[Term] = []
        for pattern in patterns:
            if pattern is None:
                terms.append(next(entries))
                continue
            centre, remainder, low, high = (next(entries) for _ in range(4))
            slopes = ca.SX(self._radii.numel(), 1)
            for variable in pattern:
                slopes[variable] = next(entries)
            terms.append(AffineForm(centre, slopes, remainder, low, high, self._radii))
        return terms


def _pattern(term: Term) -> Pattern:
    return tuple(term.slopes.sparsity().row()) if isinstance(term, AffineForm) else None


def _joined(first: Pattern, second: Pattern) -> Pattern:
    if first is None and second is None:
        return None
    return tuple(sorted({*(first or ()), *(second or ())}))
