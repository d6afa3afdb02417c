"""Runs all benchmarks in turn, or the named ones, each with its defaults and in a process of its own.

    python -m benchmarks [NAME ...] [--do-mpc CHECKOUT] [--bpat FILE] [--wind FOLDER] [--tanks FILE] [--list]

One whose outside input is not given is skipped. The exit code is 1 if any failed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
OUTSIDE_INPUTS = {
    "adaptive": ["--bpat", "--wind"],
    "battery": ["--bpat"],
    "do_mpc_examples": ["--do-mpc"],
    "do_mpc_tightening": ["--do-mpc"],
    "fit_tanks": ["--tanks"],
    "fit_wind": ["--wind"],
}
SERVERS = {"designs"}  # Programs that only a benchmark starts


def runnable():
    """The packages and modules here that are programs: name -> module."""
    programs = [path.parent for path in FOLDER.glob("*/__main__.py")]
    programs += [path for path in FOLDER.rglob("[!_]*.py") if '"__main__"' in path.read_text("utf-8")]
    programs = [path for path in programs if path.stem not in SERVERS]
    modules = {
        path.stem: ".".join(path.relative_to(FOLDER.parent).with_suffix("").parts) for path in programs
    }
    return dict(sorted(modules.items()))


def existing(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return str(Path(text).resolve())


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--do-mpc", type=existing, help="a checkout of github.com/do-mpc/do-mpc")
    parser.add_argument(
        "--bpat",
        type=existing,
        default=os.environ.get("DRMPC_BPAT"),
        help="see benchmarks/studies/battery.py",
    )
    parser.add_argument("--wind", type=existing, help="see models/wind.py")
    parser.add_argument("--tanks", type=existing, help="see benchmarks/fitting/fit_tanks.py")
    parser.add_argument("--list", action="store_true", help="only say what would run")
    options = parser.parse_args(arguments)
    known = runnable()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no benchmark {', '.join(unknown)}. Known: {', '.join(known)}")

    given = {
        "--bpat": options.bpat,
        "--wind": options.wind,
        "--tanks": options.tanks,
        "--do-mpc": options.do_mpc,
    }
    failed = []
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | os.environ
    if options.bpat:
        settings["DRMPC_BPAT"] = options.bpat  # The comparison has a part on these data too.
    for name in options.names or known:
        inputs = [given[option] for option in OUTSIDE_INPUTS.get(name, [])]
        if None in inputs:
            print(f"\n## {name}: skipped, since it needs {' and '.join(OUTSIDE_INPUTS[name])}", flush=True)
            continue
        print(f"\n## {name}", flush=True)
        command = [sys.executable, "-m", known[name], *inputs]
        if options.list:
            continue
        began = time.perf_counter()
        if subprocess.run(command, cwd=FOLDER.parent, env=settings).returncode:
            failed.append(name)
        print(f"\n{name} took {time.perf_counter() - began:.0f} s.", flush=True)
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
