"""Time and peak memory of `drmpc certify` on logs of a million rows, beside reading them with pandas alone.

python -m benchmarks.audits.large_logs [--rows N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

LIMITS = ["--limit", "temperature <= 140", "--limit", "abs(level - 1) <= 0.5"]
ASKED = ["--radius", "0.01", "--max-risk", "0.05"]
CASES = {
    "long.csv": [],
    "semicolons.csv": [],
    "few long runs.csv": [],
    "one series.csv": ["--step", "time", "--window", "100"],
    "wide.csv": [],
    "arrays.npz": [],
    "arrays.mat": [],
}


def write_logs(folder, rows):
    import numpy as np
    import pandas as pd
    from scipy import io, signal

    rng, index = np.random.default_rng(0), np.arange(rows)
    series = signal.lfilter([0.44], [1, -0.9], rng.normal(size=(6, rows)))
    logged = {"temperature": 135 + series[0], "level": 1 + 0.1 * series[1]}
    frame = pd.DataFrame(logged | {f"other{k}": series[k] for k in range(2, 6)}).round(4)
    for name, steps, options in (
        ("long.csv", 100, {}),
        ("semicolons.csv", 100, {"sep": ";", "decimal": ","}),
        ("few long runs.csv", rows // 100, {}),
    ):
        frame.assign(run=index // steps, step=index % steps).to_csv(folder / name, index=False, **options)
    frame.assign(time=pd.date_range("2024-01-01", periods=rows, freq="s")).to_csv(folder / "one series.csv")
    arrays = {name: values.reshape(-1, 100).round(4) for name, values in logged.items()}
    columns = [pd.DataFrame(values).add_prefix(f"{name}_") for name, values in arrays.items()]
    pd.concat(columns, axis=1).to_csv(folder / "wide.csv", index_label="run")
    np.savez(folder / "arrays.npz", **arrays)
    io.savemat(folder / "arrays.mat", arrays)


def run(*arguments):
    """The exit code, seconds and peak megabytes of a new Python process."""
    started = perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return os.waitstatus_to_exitcode(status), perf_counter() - started, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--write", type=Path, help="only write the logs, into this folder")
    arguments = parser.parse_args()
    if arguments.write:
        return write_logs(arguments.write, arguments.rows)
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory counts its parent's, so this process stays small.
        run("-m", "benchmarks.audits.large_logs", "--rows", arguments.rows, "--write", folder)
        print(
            "| log | size, MB | exit code | seconds | peak, MB | pandas alone, seconds |\n" + "|---" * 6 + "|"
        )
        for name, options in CASES.items():
            path, peer = Path(folder) / name, "-"
            code, seconds, megabytes = run("-m", "drmpc", "certify", path, *LIMITS, *ASKED, *options)
            if path.suffix == ".csv":
                dialect = ", sep=';', decimal=','" if name.startswith("semi") else ""
                peer = (
                    f"{run('-c', f'import sys, pandas; pandas.read_csv(sys.argv[1]{dialect})', path)[1]:.1f}"
                )
            size = path.stat().st_size / 2**20
            print(f"| {name} | {size:.0f} | {code} | {seconds:.1f} | {megabytes:.0f} | {peer} |", flush=True)
    return None


if __name__ == "__main__":
    main()
