"""Runs a tape's segments as machine code."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions._segments import Segment
from drmpc.modeling.expressions.native.edges import precisions
from drmpc.modeling.expressions.native.listing import read
from drmpc.modeling.expressions.native.machine import MachineCode, compile_assembly, host
from drmpc.modeling.expressions.native.parts import Parts
from drmpc.modeling.expressions.native.scan import LINE_DOUBLES, Routine, run
from drmpc.modeling.expressions.native.vectors import Module

_FIRST_INPUT_ROW = 1
_CACHE_DOUBLES = 4_000  # A block's working memory should fit the first-level cache.
_SMALLEST_BLOCK = 32  # In samples. Every width divides it.
_LARGEST_BLOCK = 256
# In instructions. Optimising a longer tape would take seconds, and it runs only a third slower without.
_LONGEST_OPTIMISED = 20_000


class _Loaded(NamedTuple):
    code: MachineCode
    routine: Routine


class NativeEngine:
    """Writes the assembly at once, and compiles it on first use in each process. `registers` is as in `Tape`.

    Attributes:
        assembly: In LLVM's language. It suits any processor.

    Raises:
        Unsupported: If a segment holds an operation that only CasADi has.
    """

    def __init__(self, segments: list[Segment], registers: int = 1) -> None:
        first_result = segments[0].function.numel_in(0)
        # Segments that share a function share its code.
        distinct = list({id(segment.function): segment for segment in segments}.values())
        listings = [read(segment.function) for segment in distinct]
        # A tape's first outputs are often the next state, and so the first inputs of its next call.
        needs = precisions(listings, [segment.first_row or _FIRST_INPUT_ROW for segment in distinct])
        cut = [Parts(*pair, first_result) for pair in zip(listings, needs, strict=True)]

        rows = max(parts.rows for parts in cut) + 1
        fitting = _CACHE_DOUBLES // rows // _SMALLEST_BLOCK * _SMALLEST_BLOCK
        block = min(max(fitting, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        stride = block + LINE_DOUBLES  # An odd number of lines spreads the rows over all sets of the cache.
        self._optimise = sum(len(listing.instructions) for listing in listings) <= _LONGEST_OPTIMISED
        module = Module(registers * host().lanes)

        self._names: list[str] = []
        code = {}
        for segment, parts in zip(distinct, cut, strict=True):
            first_part = len(self._names)
            for span in parts.spans:
                self._names.append(f"part{len(self._names)}")
                parts.define(module, self._names[-1], span, stride)
            code[id(segment.function)] = (first_part, len(self._names))
        table = [
            (*code[id(function)], turns, first_row or 0, function.numel_out(0))
            for function, first_row, turns in segments
        ]
        self.assembly = module.text()
        no_addresses = np.empty(0, np.int64)
        self._layout = Routine(no_addresses, np.array(table), first_result, rows, block, stride, module.width)
        self._loaded: Cache[None, _Loaded] = Cache(1)

    @property
    def routine(self) -> Routine:
        """What `run` takes. It is valid while this engine lives."""
        return self._loaded.get(None, self._load).routine

    def _load(self) -> _Loaded:
        code = compile_assembly(self.assembly, self._names, optimise=self._optimise)
        return _Loaded(code, self._layout._replace(addresses=code.addresses))

    def scan(
        self,
        substeps: int,
        sources: Indices,
        per_step: Array,
        per_sample: Array,
        per_both: Array,
        carried: int,
        guarded: bool,
        out: Array,
    ) -> None:
        """See `run`."""
        if out.size or (carried and out.shape[2]):
            run(self.routine, substeps, sources, per_step, per_sample, per_both, carried, guarded, out)
