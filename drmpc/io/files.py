"""Writes results so that a crash never leaves half a file, and never replaces one unasked."""

import os
import platform
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from os import PathLike
from pathlib import Path

Location = str | PathLike[str]
_PACKAGES = ("drmpc", "casadi", "numpy", "scipy", "numba", "daqp", "do-mpc")
_LOCK_FILE = ".lock"


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a path at which something stands already, or at which nothing can be written."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another place, or ask to overwrite it")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {folder} is a file, not a folder")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: {folder} is read-only")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other runs out of a folder, which is made if need be. The lock ends with its process."""
    from filelock import FileLock, Timeout

    path = folder / _LOCK_FILE
    check_free(path, overwrite=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(
            f"another run is writing to {folder}. Wait for it, or choose another folder"
        ) from None
    with lock:
        yield
        with suppress(OSError):  # Windows removes it on release.
            path.unlink()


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
