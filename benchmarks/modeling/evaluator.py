"""One step of a model on many samples: our machine code beside CasADi, interpreted and compiled as C.

    python -m benchmarks.modeling.evaluator [--samples 5000]

The C code needs gcc. Each figure is the least of several interleaved runs.
"""

import argparse
import subprocess
import tempfile
from functools import partial

import casadi as ca
import numpy as np

import drmpc as dr
from benchmarks.plants import header, line, timed
from benchmarks.race.plants import PLANTS

REPEATS = 7


def tank(method):
    """Its pump's map is a table of 30 by 30, and its outflow one of 30."""
    grid = np.linspace(0, 5, 30)
    pump = ca.interpolant("pump", method, [grid, grid], np.outer(1 - grid / 9, np.tanh(grid)).ravel())
    outflow = ca.interpolant("outflow", method, [grid], 0.5 * np.sqrt(grid + 0.1))
    model = dr.Model.continuous(
        lambda v: {"level": pump(ca.vertcat(v.speed, v.level)) - outflow(v.level)},
        states=["level"],
        inputs=["speed"],
        dt=0.3,
    )
    return model, [2.0], [1.0]


def network():
    """Two hidden layers of 32."""
    rng = np.random.default_rng(0)
    first, second, third = (rng.normal(size=shape) / 6 for shape in [(32, 5), (32, 32), (4, 32)])
    model = dr.Model.discrete(
        lambda v: {"x": v.x + third @ ca.tanh(second @ ca.tanh(first @ ca.vertcat(v.x, v.u)))},
        states={"x": 4},
        inputs=["u"],
    )
    return model, [0.0] * 4, [0.0]


def raced(name):
    plant = PLANTS[name]()
    return plant.problem.model, plant.x0, plant.problem.initial_input


MODELS = {name: partial(raced, name) for name in PLANTS}
MODELS |= {"linear tables": partial(tank, "linear"), "spline tables": partial(tank, "bspline")}
MODELS["neural network"] = network


def compiled_as_c(function, folder):
    generator = ca.CodeGenerator("step.c")
    generator.add(function)
    library = f"{folder}/step.so"
    command = ["gcc", "-O3", "-march=native", "-shared", "-fPIC", generator.generate(f"{folder}/"), "-lm"]
    subprocess.run([*command, "-o", library], check=True)
    return ca.external(function.name(), library)


def on_samples(function, arguments):
    """A call that copies nothing, and the array that it fills."""
    buffer, evaluate = function.map(arguments[0].shape[1]).buffer()
    given = [argument.T.copy() for argument in arguments]
    result = np.empty_like(given[0])
    for index, argument in enumerate(given):
        if argument.size:
            buffer.set_arg(index, argument.data)
    buffer.set_res(0, result.data)
    return lambda kept=(buffer, given): evaluate(), result


def measure(name, samples):
    model, x, u = MODELS[name]()
    rng = np.random.default_rng(0)
    arguments = [np.c_[values] + 0.01 * rng.normal(size=(len(values), samples)) for values in (x, u)]
    arguments.append(np.repeat(model.nominal[:, None], samples, axis=1))
    ours = partial(model.step_tape.evaluate, np.vstack(arguments))
    found = ours()
    with tempfile.TemporaryDirectory() as folder:
        interpreted, expected = on_samples(model.step_function(1), arguments)
        in_c, _ = on_samples(compiled_as_c(model.step_function(1), folder), arguments)
        runs = [[timed(call)[1] for call in (ours, interpreted, in_c)] for _ in range(REPEATS)]
    own, *others = np.min(runs, axis=0)
    error = np.abs(found - expected.T).max() / np.abs(expected).max()
    ratios = (f"{seconds / own:.0f}×" for seconds in others)
    return f"{1e9 * own / samples:.1f}", *ratios, f"{error:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000)
    samples = parser.parse_args().samples
    header("model", "ns for each sample", "CasADi", "CasADi as C", "relative difference")
    for name in MODELS:
        line(name, *measure(name, samples))


if __name__ == "__main__":
    main()
