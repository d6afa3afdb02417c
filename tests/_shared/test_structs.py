"""Structs, hooks and lanes mean the same compiled as in Python."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from numba import types

from drmpc._shared.jit import helper, jit_bare
from drmpc._shared.lanes import LANES, fma, if_above, larger, largest, load, spread, store, total
from drmpc._shared.structs import Hook, Matrix, Struct, call
from drmpc.modeling.expressions.native.machine import Processor


class Count(Struct):
    value: int


class Table(Struct):
    numbers: Matrix
    result: float
    is_positive: bool
    first: Count
    second: Count
    report: Hook


@helper
def rewrite(numbers, row):
    length = numbers.shape[1]
    sums = spread(0.0)
    for j in range(0, length, LANES):
        lanes = load(numbers, (row, j), length - j)
        sums = fma(lanes, lanes, sums)
        store(numbers, (row, j), larger(abs(if_above(lanes, 3.0, 2 * lanes, lanes - 4.0)), lanes), length - j)
    return total(sums) + largest(sums)


@jit_bare
def work(table, row):
    table.result = rewrite(table.numbers, row)
    table.is_positive = table.result > 0
    table.first, table.second = table.second, table.first
    return call(table.report, row) + 1


def new_table(report):
    numbers = np.arange(33.0).reshape(3, 11) - 11
    return Table(numbers=numbers, first=Count(value=1), second=Count(value=2), report=report)


@pytest.mark.parametrize("function", [work, work.py_func])
def test_fields_lanes_and_a_hook_into_python(function):
    table = new_table(lambda row: 10 * row)
    assert function(table, 1) == 11
    assert table.numbers[1].tolist() == [4, 3, 2, 3, 8, 10, 12, 14, 16, 18, 20]
    assert table.numbers[[0, 2], [-1, 0]].tolist() == [-1, 11]  # The neighbours of the row's ends
    assert (table.result, table.is_positive) == (385 + 2**2 + 10**2, True)
    assert (table.first.value, table.second.value) == (2, 1)


def test_an_interrupt_in_a_hook_ends_the_compiled_caller():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work(new_table(interrupt), 0)


def test_an_array_that_compiled_code_would_misread_is_refused():
    with pytest.raises(AssertionError, match="numbers"):
        Table(numbers=np.zeros((4, 4))[:, ::2])


@pytest.mark.parametrize(
    "processor",
    [
        Processor("aarch64-unknown-linux-gnu", "generic", ""),
        Processor("x86_64-unknown-linux-gnu", "x86-64", ""),
    ],
)
def test_lanes_compile_for_arm_and_without_avx(processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    library = rewrite.compiled.get_compile_result(types.float64(types.float64[:, ::1], types.int64)).library
    module = llvm.parse_assembly(library.get_llvm_str())
    module.triple = processor.triple
    module.data_layout = str(processor.target().target_data)
    assert "zmm" not in processor.target().emit_assembly(module)
