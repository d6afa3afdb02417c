"""Writes results so that a crash never leaves half a file, and never replaces one unasked."""

import os
import platform
import secrets
from contextlib import suppress
from importlib import metadata
from os import PathLike
from pathlib import Path

Location = str | PathLike[str]
_PACKAGES = ("drmpc", "casadi", "numpy", "scipy", "numba", "daqp", "do-mpc")


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a path at which something stands already."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another place, or ask to overwrite it")


def write_atomically(path: Location, content: bytes | memoryview, *, overwrite: bool = False) -> Path:
    """Write all of `content` or nothing. Missing folders are made."""
    path = Path(path)
    check_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        check_free(path, overwrite)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that a result depends on."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # A checkout that was never installed.
            found[name] = metadata.version(name)
    return found
