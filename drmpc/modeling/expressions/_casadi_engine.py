"""Runs a tape in CasADi, if it holds an operation that cannot be compiled."""

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions._guards import with_guards
from drmpc.modeling.expressions._segments import Segment, unrolled
from drmpc.modeling.expressions.compiled import Compiled
from drmpc.modeling.expressions.native.scan import PER_BOTH, PER_SAMPLE, PER_STEP

_LARGEST_BLOCK = 256  # In samples


class CasadiEngine:
    """Runs segments in CasADi, which is slower but has lookup tables and calls of other functions."""

    def __init__(self, segments: list[Segment], input_size: int) -> None:
        self._segments = [segment._replace(function=with_guards(segment.function)) for segment in segments]
        self._input_size = input_size
        self._output_size = segments[-1].function.numel_out(0)
        self._mapped = Compiled()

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
        """As `native.scan.run`."""
        stored, steps, count = out.shape
        if not count or not self._output_size:
            return
        by_step = {PER_STEP: per_step, PER_BOTH: per_both}
        stacked = np.empty((len(sources), count))
        lost = np.zeros(count, dtype=bool)
        for step in range(steps):
            for index, (kind, row) in enumerate(sources):
                stacked[index] = per_sample[row] if kind == PER_SAMPLE else by_step[kind][step, row]
            results = self._evaluate(stacked, substeps)
            if guarded:
                lost |= ~np.isfinite(results).all(axis=0)
            out[:, step] = np.where(lost, np.inf, results[self._output_size - stored :])
            per_sample[:carried] = results[:carried]

    def _evaluate(self, stacked: Array, substeps: int) -> Array:
        count = stacked.shape[1]
        block = min(_LARGEST_BLOCK, 1 << (count - 1).bit_length())  # Powers of 2, so that few maps are built.
        mapped = self._mapped.get((substeps, block), lambda: self._map(substeps, block))
        given = np.pad(stacked, ((0, 0), (0, -count % block)), mode="edge").T.copy()
        out = np.empty((len(given), self._output_size))
        buffer, evaluate = mapped.buffer()  # This call's own memory.
        for start in range(0, count, block):
            buffer.set_arg(0, given[start : start + block].data)
            buffer.set_res(0, out[start : start + block].data)
            try:
                evaluate()
                has_failed = bool(buffer.ret())
            except RuntimeError:  # As from an integrator or a root finder that gives up
                has_failed = True
            if has_failed:
                samples = slice(start, min(start + block, count))
                out[samples] = self._evaluate_singly(stacked[:, samples], substeps).T
        return out[:count].T

    def _evaluate_singly(self, failed: Array, substeps: int) -> Array:
        """The results of a block in which a call failed, so that only the samples at fault are NaN."""
        if failed.shape[1] == 1:
            return np.full((self._output_size, 1), np.nan)
        return np.hstack([self._evaluate(sample[:, None], substeps) for sample in failed.T])

    def _map(self, substeps: int, block: int) -> ca.Function:
        inputs = ca.SX.sym("inputs", self._input_size)
        return ca.Function("single", [inputs], [unrolled(self._segments, inputs, substeps)]).map(block)
