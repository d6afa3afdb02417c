"""Machine code: its elementary functions, its parts, and other processors."""

import gc
import os
import pickle
import platform
import subprocess
import sys

import casadi as ca
import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

from drmpc.modeling.expressions.native.machine import MachineCode, Processor
from drmpc.modeling.expressions.tape import SUBSTEPS, Program, Tape

FUNCTIONS = ("sin", "cos", "tan", "exp", "log", "tanh", "atan")
SPECIAL = np.array([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 709.7, 710, -745, -746, 1.7e308])


def arguments():
    rng = np.random.default_rng(0)
    any_size = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-300, 300, 20_000)
    ordinary = rng.normal(size=40_000) * 10 ** rng.uniform(-2, 7, 40_000)
    near_one = 1 + rng.normal(size=5_000) * 10 ** rng.uniform(-15, 0, 5_000)
    near_roots = rng.integers(1, 600_000, 5_000) * (np.pi / 2)
    return np.concatenate([any_size, ordinary, near_one, near_roots])


def by_casadi(x, expression, points):
    return ca.Function("f", [x], [expression]).map(points.shape[1])(points).full()


def check_elementary_functions():
    x = ca.SX.sym("x")
    results = ca.vertcat(*(getattr(ca, name)(x) for name in FUNCTIONS))
    tape = Tape([x], results)
    points = arguments()[None]
    for name, found, expected in zip(FUNCTIONS, tape(points), by_casadi(x, results, points), strict=True):
        assert_array_equal(np.isnan(found), np.isnan(expected), err_msg=name)
        assert_array_max_ulp(np.nan_to_num(found), np.nan_to_num(expected), 4 if name == "tan" else 3)
    found = tape(SPECIAL[None])
    expected = by_casadi(x, results, SPECIAL[None])
    assert_allclose(found, expected, rtol=5e-16, atol=0)
    assert_array_equal(found[:, :2], expected[:, :2])
    assert_array_equal(np.signbit(found[:, :2]), np.signbit(expected[:, :2]))


def test_elementary_functions_match_the_c_library_at_any_size():
    check_elementary_functions()


def test_powers_match_the_c_library():
    rng = np.random.default_rng(1)
    x = ca.SX.sym("x", 2)
    points = rng.normal(size=(2, 20_000)) * 10 ** rng.uniform(-3, 3, (2, 20_000))
    points[1, :2_000] = points[1, :2_000].round()
    points = np.hstack([points, np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))])
    assert_allclose(Tape([x], x[0] ** x[1])(points), by_casadi(x, x[0] ** x[1], points), rtol=2e-15, atol=0)


def test_no_sine_or_tanh_exceeds_one():
    x = ca.SX.sym("x")
    peaks = np.pi / 2 * np.arange(400) + np.linspace(-1e-7, 1e-7, 101)[:, None]
    assert np.abs(Tape([x], ca.vertcat(ca.sin(x), ca.cos(x), ca.tanh(x)))(peaks.reshape(1, -1))).max() == 1


def test_a_huge_argument_leaves_its_neighbours_alone():
    x = ca.SX.sym("x")
    tape = Tape([x], ca.vertcat(ca.sin(x), ca.exp(x), ca.log(x)))
    points = np.random.default_rng(2).uniform(1, 9, (1, 200))
    spoiled = points.copy()
    spoiled[0, ::5] = np.resize([1e17, -1e300], 40)
    assert_array_equal(tape(spoiled)[:, points[0] == spoiled[0]], tape(points)[:, points[0] == spoiled[0]])


def network():
    """Long enough for many parts, with a loop and its derivatives."""
    rng = np.random.default_rng(3)
    x = ca.SX.sym("x", 3)
    first, second, third = (rng.normal(size=shape) / 3 for shape in [(12, 3), (12, 12), (3, 12)])
    program = Program()
    end = program.loop(
        x, lambda y: y + program.fraction * third @ ca.tanh(second @ ca.fmax(first @ y, 0)), SUBSTEPS
    )
    return Tape([x], ca.veccat(x[0], 2.5, end, end, program.jacobian(end, x)), program)


def test_a_long_tape_matches_casadi_and_survives_pickling():
    tape = network()
    points = np.random.default_rng(4).normal(size=(3, 300))
    found = tape(points, substeps=3)
    assert_allclose(found, tape.function(3)(points).full(), atol=1e-13)
    assert_array_equal(pickle.loads(pickle.dumps(tape))(points, substeps=3), found)  # noqa: S301


def test_the_assembly_compiles_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    x = ca.SX.sym("x")
    tape = Tape([x], ca.vertcat(ca.fmax(x, 0) ** x, *(getattr(ca, name)(x) for name in FUNCTIONS)))
    arm = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
    assert arm.lanes == 2
    assert "fmla\tv" in arm.target().emit_assembly(llvm.parse_assembly(tape._engine.assembly))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names an x86 processor")
def test_the_first_64_bit_processors_agree_although_they_have_no_fma_or_avx(tmp_path):
    code = (
        "from tests.modeling.expressions.test_native import *\n"
        "from drmpc.modeling.expressions.native.machine import host\n"
        "assert host().lanes == 2\n"
        "check_elementary_functions()"
    )
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | settings, check=True)


def test_code_in_a_reference_cycle_is_freed_before_its_context(monkeypatch):
    """The other order crashes the process, sooner or later."""
    freed = []
    for kind in (llvm.ExecutionEngine, llvm.ContextRef):
        monkeypatch.setattr(kind, "_dispose", lambda self: freed.append(type(self)))
    cycle = [MachineCode("define i32 @one() { ret i32 1 }", ["one"], optimise=False)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert freed[-2:] == [llvm.ExecutionEngine, llvm.ContextRef]


def test_two_registers_give_the_same_bits_as_one():
    x = ca.SX.sym("x")
    outputs = ca.vertcat(ca.sin(x), ca.exp(-x * x), ca.if_else(x > 1, ca.log(x), ca.sqrt(1 - x)))
    points = np.geomspace(1e-3, 1e12, 37)[None]
    assert np.array_equal(Tape([x], outputs, registers=2)(points), Tape([x], outputs)(points))
