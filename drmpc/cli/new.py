"""`drmpc new`."""

import shlex
from importlib import resources
from pathlib import Path

from drmpc.cli.exits import Exit
from drmpc.io.files import write_atomically

DESIGN = "design.py"


def new(folder: Path, /) -> Exit:
    """Write a short design to start from, which simulate and certify run as it is.

    Parameters
    ----------
    folder
        Where design.py goes. It is made if need be, and nothing in it is replaced.
    """
    path = folder / DESIGN
    if path.exists() or path.is_symlink():
        raise FileExistsError(f"{path} exists already. Choose another folder")
    write_atomically(path, resources.files("drmpc.cli").joinpath("starter_design.py").read_bytes())
    print(f"Written: {path}\n\nRun it, and then put your own plant in it:\n")
    for command, results in (("simulate", "study"), ("certify", "audit")):
        print("    " + shlex.join(["drmpc", command, str(path), "--out", str(folder / results)]))
    return Exit.DONE
