"""Runs a tape over blocks of samples. Compiled once, whatever the model."""

import math

import numba
import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices

# An instruction is (operation, target, a, b, c) and has two constants, k and m. The last four are rows of the
# working memory, except that the c of FMAX is where its list in `origins` starts, or 0 if it keeps every NaN.
MULTIPLY_ADD, SCALE_ADD, MULTIPLY, SCALE_SHIFT, DIVIDE, FILL, SQRT, FMAX = range(8)
SIN, COS, EXP, LOG, POW, TANH, TAN, ASIN, ACOS, ATAN, ATAN2, SINH, COSH, ASINH, ACOSH, ATANH = range(8, 24)
LT, LE, EQ, NE, NOT, AND, OR, IF_ELSE_ZERO, FABS, SIGN, COPYSIGN, FLOOR, CEIL, FMOD, ERF = range(24, 39)
LOG1P, EXPM1, HYPOT = range(39, 42)
# The first three round after each product, as CasADi does, where their namesakes fuse it with the sum.
EXACT_MULTIPLY_ADD, EXACT_SCALE_ADD, EXACT_SCALE_SHIFT, SCALE_DIVIDE, MULTIPLY_DIVIDE = range(42, 47)

END = -1  # Of a list of rows
RUNAWAY = 1e30  # No plant's quantity is this large, and a few products of it overflow, to give inf - inf.

# Where an input comes from: one value per step, one per sample, or one per step and sample.
PER_STEP, PER_SAMPLE, PER_BOTH = range(3)


@numba.njit(fastmath=False, forceinline=True)
def _rounded(a: float, b: float) -> float:
    """A product that the compiler may not fuse with a sum."""
    return a * b


@jit
def _pass_over_nan(work: Array, line: Indices, origins: Indices, count: int) -> None:
    """Replace each NaN of an FMAX line by its other operand, as CasADi does, unless the sample is lost.

    It is lost if one of the inputs or loop values that the operands stem from is NaN or has run away.
    """
    target = line[1]
    for i in range(count):
        if not math.isnan(work[target, i]):
            continue
        at = line[4]
        while origins[at] != END and abs(work[origins[at], i]) < RUNAWAY:
            at += 1
        if origins[at] == END:
            left = work[line[2], i]
            work[target, i] = work[line[3], i] if math.isnan(left) else left


@jit
def _scalar(op: int, a: float, b: float) -> float:
    """The operations that gain little from vector instructions."""
    if op == SIN:
        return math.sin(a)
    if op == COS:
        return math.cos(a)
    if op == EXP:
        return math.exp(a)
    if op == LOG:
        return math.log(a)
    if op == POW:
        return a**b
    if op == TANH:
        return math.tanh(a)
    if op == TAN:
        return math.tan(a)
    if op == ASIN:
        return math.asin(a)
    if op == ACOS:
        return math.acos(a)
    if op == ATAN:
        return math.atan(a)
    if op == ATAN2:
        return math.atan2(a, b)
    if op == SINH:
        return math.sinh(a)
    if op == COSH:
        return math.cosh(a)
    if op == ASINH:
        return math.asinh(a)
    if op == ACOSH:
        return math.acosh(a)
    if op == ATANH:
        return math.atanh(a)
    if op == LT:
        return 1.0 if a < b else 0.0
    if op == LE:
        return 1.0 if a <= b else 0.0
    if op == EQ:
        return 1.0 if a == b else 0.0
    if op == NE:
        return 1.0 if a != b else 0.0
    if op == NOT:
        return 1.0 if a == 0 else 0.0
    if op == AND:
        return 1.0 if a != 0 and b != 0 else 0.0
    if op == OR:
        return 1.0 if a != 0 or b != 0 else 0.0
    if op == SIGN:
        return math.copysign(1.0, a) if abs(a) > 0 else a
    if op == COPYSIGN:
        return math.copysign(a, b)
    if op == FLOOR:
        return np.floor(a)
    if op == CEIL:
        return np.ceil(a)
    if op == FMOD:
        return np.fmod(a, b)
    if op == ERF:
        return math.erf(a)
    if op == LOG1P:
        return math.log1p(a)
    if op == EXPM1:
        return math.expm1(a)
    return math.hypot(a, b)


@jit
def run(
    code: Indices,
    constants: Array,
    origins: Indices,
    segments: Indices,
    results: Indices,
    work: Array,
    substeps: int,
    fraction: float,
    sources: Indices,
    per_step: Array,
    per_sample: Array,
    per_both: Array,
    carried: int,
    guarded: bool,
    out: Array,
) -> None:
    """Fill `out` (result, step, sample) with the last results of the tape.

    Row 0 of `work` holds `fraction` and the inputs follow. The first `carried` results of a step are the
    first inputs of the next, and replace their `per_sample` source. If `guarded`, a sample stores +inf from
    its first result that is not finite.

    Each row of `work` holds one value for a block of samples, so the loops over `i` vectorise. Indices are
    unsigned, which spares Numba's test for negative ones.
    """
    block = work.shape[1]
    health = uintp(work.shape[0] - 1)
    skipped = len(results) - out.shape[0]
    for start in range(0, out.shape[2], block):
        n = uintp(min(block, out.shape[2] - start))
        first = uintp(start)
        for i in range(n):
            work[0, i] = fraction
            work[health, i] = 0.0
        for step in range(out.shape[1]):
            # Load the inputs. Those by sample stay in their rows from the first step on.
            for index in range(len(sources)):
                kind = sources[index, 0]
                row = uintp(sources[index, 1])
                t = uintp(index + 1)
                if kind == PER_STEP:
                    k = per_step[step, row]
                    for i in range(n):
                        work[t, i] = k
                elif kind == PER_BOTH:
                    for i in range(n):
                        work[t, i] = per_both[step, row, first + i]
                elif step == 0:
                    for i in range(n):
                        work[t, i] = per_sample[row, first + i]

            # Run the segments. Each is (first line, end, turns), and 0 turns stands for the substeps.
            for segment in range(len(segments)):
                for _ in range(segments[segment, 2] if segments[segment, 2] else substeps):
                    for line in range(uintp(segments[segment, 0]), uintp(segments[segment, 1])):
                        op = code[line, 0]
                        t = uintp(code[line, 1])
                        a = uintp(code[line, 2])
                        b = uintp(code[line, 3])
                        c = uintp(code[line, 4])
                        k = constants[line, 0]
                        if op == MULTIPLY_ADD:
                            for i in range(n):
                                work[t, i] = k * work[a, i] * work[b, i] + work[c, i]
                        elif op == SCALE_ADD:
                            for i in range(n):
                                work[t, i] = k * work[a, i] + work[b, i]
                        elif op == MULTIPLY:
                            for i in range(n):
                                work[t, i] = k * work[a, i] * work[b, i]
                        elif op == SCALE_SHIFT:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = k * work[a, i] + m
                        elif op == EXACT_MULTIPLY_ADD:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = _rounded(k * work[a, i], work[b, i]) + _rounded(m, work[c, i])
                        elif op == EXACT_SCALE_ADD:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = _rounded(k, work[a, i]) + _rounded(m, work[b, i])
                        elif op == EXACT_SCALE_SHIFT:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = _rounded(k, work[a, i]) + m
                        elif op == SCALE_DIVIDE:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = k * work[a, i] / m
                        elif op == MULTIPLY_DIVIDE:
                            m = constants[line, 1]
                            for i in range(n):
                                work[t, i] = work[a, i] * work[b, i] * k / m
                        elif op == DIVIDE:
                            for i in range(n):
                                work[t, i] = work[a, i] / work[b, i]
                        elif op == FILL:
                            for i in range(n):
                                work[t, i] = k
                        elif op == SQRT:
                            for i in range(n):
                                work[t, i] = math.sqrt(work[a, i])
                        elif op == FMAX:
                            # With k = -1 this is the minimum.
                            has_nan = False
                            for i in range(n):
                                left = work[a, i]
                                right = work[b, i]
                                value = left if (k * left > k * right) | (left != left) else right
                                work[t, i] = value
                                has_nan |= value != value
                            if has_nan and c:
                                _pass_over_nan(work, code[line], origins, int(n))
                        elif op == FABS:
                            for i in range(n):
                                work[t, i] = abs(work[a, i])
                        elif op == IF_ELSE_ZERO:
                            for i in range(n):
                                right = work[b, i]
                                work[t, i] = right if work[a, i] != 0 else 0.0
                        else:
                            for i in range(n):
                                work[t, i] = _scalar(op, work[a, i], work[b, i])

            # 0 × a result is 0 unless the result is not finite, and then the health stays NaN.
            for index in range(len(results) if guarded else 0):
                a = uintp(results[index])
                for i in range(n):
                    work[health, i] += 0.0 * work[a, i]
            # Store the results, and carry the first ones to the next step.
            for index in range(skipped, len(results)):
                a = uintp(results[index])
                row = uintp(index - skipped)
                for i in range(n):
                    value = work[a, i]
                    out[row, step, first + i] = value if work[health, i] == 0.0 else np.inf
            for index in range(carried):
                a = uintp(results[index])
                t = uintp(index + 1)
                for i in range(n):
                    work[t, i] = work[a, i]
                    per_sample[uintp(index), first + i] = work[a, i]
