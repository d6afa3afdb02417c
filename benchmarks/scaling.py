"""Time and peak memory of every public function and command, at a usual size and at ten times each size.

    python -m benchmarks.scaling [NAME ...] [--cap 30]

A NAME picks the cases whose names contain it; "refuse" picks the input that is past a size limit. Each figure
has a process of its own, which first runs the case once at its usual size.
"""

import argparse
import gc
import inspect
import multiprocessing
import resource
import signal
import sys
import tempfile
from contextlib import chdir

from benchmarks.plants import header, line
from benchmarks.scaling_cases import CASES, REFUSALS


def used():
    """CPU seconds and peak megabytes of this process and the commands that it ran."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    peak = max(usage.ru_maxrss for usage in both) / (2**20 if sys.platform == "darwin" else 2**10)
    return sum(usage.ru_utime + usage.ru_stime for usage in both), peak


def run_case(name, sizes):
    CASES[name]()()
    call = CASES[name](**sizes)
    gc.collect()
    gc.freeze()  # A pass over all that the imports made takes longer than many a case.
    began = used()[0]
    repeats = 0
    while not repeats or used()[0] - began < 0.05:
        call()
        repeats += 1
    return (used()[0] - began) / repeats, used()[1]


def run_refusal(name):
    call = REFUSALS[name]()
    began = used()[0]
    try:
        call()
    except ValueError as error:
        return used()[0] - began, used()[1], str(error)
    return "not refused"


def _child(answer, folder, cap, function, arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cap, cap + 1))
    with chdir(folder):
        try:
            answer.send(function(*arguments))
        except Exception as error:
            answer.send(f"{type(error).__name__}: {error}")


def in_new_process(cap, function, *arguments):
    """What `function` returns, or a few words on why it did not."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scaling_cases"])
    received, answer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(answer, folder, cap, function, arguments))
        child.start()
        child.join()
    if child.exitcode:
        return f"over {cap} s" if child.exitcode == -signal.SIGXCPU else f"exit code {child.exitcode}"
    return received.recv()


def duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def describe(result, usual=None):
    if isinstance(result, str):
        return result
    growth = f" (×{result[0] / usual[0]:.1f})" if isinstance(usual, tuple) else ""
    return f"{duration(result[0])}{growth}, {result[1]:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--cap", type=int, default=30, help="CPU seconds for each process")
    options = parser.parse_args()
    cases, refusals = (
        [name for name in group if any(part in name for part in options.names)] for group in (CASES, REFUSALS)
    )
    if not cases + refusals:
        parser.error(f"no such case. Known: {', '.join([*CASES, *REFUSALS])}")
    if cases:
        header("case", "usual sizes", "usual", "one size ten times as large")
    for name in cases:
        sizes = {key: size.default for key, size in inspect.signature(CASES[name]).parameters.items()}
        usual = in_new_process(options.cap, run_case, name, {})
        grown = [
            f"{key}: {describe(in_new_process(options.cap, run_case, name, {key: 10 * size}), usual)}"
            for key, size in sizes.items()
        ]
        listed = ", ".join(f"{key} {size:,}" for key, size in sizes.items())
        line(name, listed, describe(usual), "<br>".join(grown))
    if refusals:
        print()
        header("case", "until the error", "message")
    for name in refusals:
        result = in_new_process(options.cap, run_refusal, name)
        line(name, describe(result), "" if isinstance(result, str) else result[2])


if __name__ == "__main__":
    main()
