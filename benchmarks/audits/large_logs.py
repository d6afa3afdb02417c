"""Time and peak memory of `drmpc certify` and `read_log` on logs of a million rows, beside pandas alone.

python -m benchmarks.audits.large_logs [--rows N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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
# Bare pandas is told what read_log has to find out.
CSV = "pd.read_csv(path, parse_dates=['time'], date_format={!r}, na_values=['Bad'])"
SERIES = {
    "one series.csv": CSV.format("ISO8601"),
    "one series.csv.gz": CSV.format("ISO8601"),
    "one series.parquet": "pd.read_parquet(path)",
    "local times and words.csv": CSV.format("%m/%d/%Y %I:%M:%S %p"),
    "tags.csv": CSV.format("ISO8601") + ".pivot(index='time', columns='tag')",
}


def write_logs(folder, rows):
    import numpy as np
    import pandas as pd
    from scipy import io, signal

    rng = np.random.default_rng(0)
    index = np.arange(rows)
    series = signal.lfilter([0.44], [1, -0.9], rng.normal(size=(6, rows)))
    logged = {"temperature": 135 + series[0], "level": 1 + 0.1 * series[1]}
    frame = pd.DataFrame(logged | {f"other{k}": series[k] for k in range(2, 6)}).round(4)
    for name, steps, options in (
        ("long.csv", 100, {}),
        ("semicolons.csv", 100, {"sep": ";", "decimal": ","}),
        ("few long runs.csv", rows // 100, {}),
    ):
        frame.assign(run=index // steps, step=index % steps).to_csv(folder / name, index=False, **options)
    write_series(folder, frame)
    arrays = {name: values.reshape(-1, 100).round(4) for name, values in logged.items()}
    columns = [pd.DataFrame(values).add_prefix(f"{name}_") for name, values in arrays.items()]
    pd.concat(columns, axis=1).to_csv(folder / "wide.csv", index_label="run")
    np.savez(folder / "arrays.npz", **arrays)
    io.savemat(folder / "arrays.mat", arrays)


def write_series(folder, frame):
    import gzip

    import pandas as pd

    local = pd.date_range("2024-01-01", periods=len(frame), freq="min", tz="America/Chicago")
    series = frame.assign(time=local.tz_convert(None))
    series.to_csv(folder / "one series.csv", index=False)
    (folder / "one series.csv.gz").write_bytes(gzip.compress((folder / "one series.csv").read_bytes(), 1))
    series.to_parquet(folder / "one series.parquet")
    series[: len(frame) // frame.shape[1]].melt("time", var_name="tag").to_csv(
        folder / "tags.csv", index=False
    )
    worded = frame["level"].astype(object).mask(frame.index % 100 == 0, "Bad")
    export = frame.assign(time=local.tz_localize(None).strftime("%m/%d/%Y %I:%M:%S %p"), level=worded)
    export.to_csv(folder / "local times and words.csv", index=False)


def run(*arguments):
    """The exit code, CPU seconds and peak megabytes of a new Python process."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, megabytes


def time_reading(folder):
    print("\n| log | size, MB | exit code | seconds | peak, MB | pandas alone, seconds | its peak, MB |")
    print("|---" * 7 + "|")
    for name, peer in SERIES.items():
        path = folder / name
        code, seconds, megabytes = run("-c", "import sys, drmpc; drmpc.read_log(sys.argv[1])", path)
        _, peer_seconds, peer_megabytes = run(
            "-c", f"import sys, pandas as pd; path = sys.argv[1]; {peer}", path
        )
        figures = f"{seconds:.1f} | {megabytes:.0f} | {peer_seconds:.1f} | {peer_megabytes:.0f}"
        print(f"| {name} | {path.stat().st_size / 2**20:.0f} | {code} | {figures} |", flush=True)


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
            path = Path(folder) / name
            peer = "-"
            code, seconds, megabytes = run("-m", "drmpc", "certify", path, *LIMITS, *ASKED, *options)
            if path.suffix == ".csv":
                dialect = ", sep=';', decimal=','" if name.startswith("semi") else ""
                peer = (
                    f"{run('-c', f'import sys, pandas; pandas.read_csv(sys.argv[1]{dialect})', path)[1]:.1f}"
                )
            size = path.stat().st_size / 2**20
            print(f"| {name} | {size:.0f} | {code} | {seconds:.1f} | {megabytes:.0f} | {peer} |", flush=True)
        time_reading(Path(folder))
    return None


if __name__ == "__main__":
    main()
