import subprocess
import sys
from pathlib import Path


def test_the_import_is_quiet_and_light():
    heavy = {"cvxpy", "do_mpc", "matplotlib", "pandas", "scipy.stats"}
    script = f"import sys, drmpc; print(sorted({heavy} & set(sys.modules)), end='')"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent.parent,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]", "")
