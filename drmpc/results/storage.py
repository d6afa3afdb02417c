"""The stored form of a study: a NumPy archive with a JSON header, and a journal while it runs."""

import io
import json
import sqlite3
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from drmpc.io.files import Location, write_atomically
from drmpc.results.simulation import Records, Simulation

FORMAT, VERSION = "drmpc-study", 1
STUDY_FILE, JOURNAL_FILE = "study.npz", "unfinished.sqlite"


def study_file(path: Location) -> Path:
    path = Path(path)
    return path if path.suffix == ".npz" or path.is_file() else path / STUDY_FILE


def _packed(arrays: Mapping[str, Any]) -> memoryview:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getbuffer()


def save(
    path: Location, simulations: Mapping[str, Simulation], settings: dict[str, Any], overwrite: bool
) -> Path:
    header: dict[str, Any] = {"format": FORMAT, "version": VERSION, "settings": settings, "simulations": []}
    stored: dict[str, Any] = {}
    for index, simulation in enumerate(simulations.values()):
        plain, arrays = simulation.parts()
        header["simulations"].append(plain)
        stored |= {f"{index}/{key}": array for key, array in arrays.items()}
    stored["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return write_atomically(study_file(path), _packed(stored), overwrite=overwrite)


def load(path: Location) -> tuple[dict[str, Simulation], dict[str, Any]]:
    file = study_file(path)
    if not file.is_file():
        if file.with_name(JOURNAL_FILE).exists():
            raise FileNotFoundError(f"the study in {file.parent} is unfinished; run it again to resume it")
        raise FileNotFoundError(f"no study at {path}")
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != FORMAT:
                raise KeyError("format")
            if header["version"] <= VERSION:
                return _simulations(header, archive), header["settings"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is no drmpc study, or it is damaged") from error
    raise ValueError(
        f"{file} has format version {header['version']}; upgrade drmpc, which reads up to {VERSION}"
    )


def _simulations(header: dict[str, Any], archive: Any) -> dict[str, Simulation]:
    simulations = {}
    for index, plain in enumerate(header["simulations"]):
        prefix = f"{index}/"
        arrays = {key.removeprefix(prefix): archive[key] for key in archive.files if key.startswith(prefix)}
        simulations[plain["name"]] = Simulation(**plain, **arrays)
    return simulations


class Journal:
    """The finished episodes of a running study. Each batch is one transaction, so a crash cannot tear it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL_FILE

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        connection = sqlite3.connect(self.path, timeout=60)
        try:
            with connection:
                connection.execute("CREATE TABLE IF NOT EXISTS batch (study, controller, first, records)")
                yield connection
        except sqlite3.DatabaseError as error:
            raise OSError(f"cannot use {self.path}: {error}") from error
        finally:
            connection.close()

    def add(self, identity: dict[str, Any], name: str, first: int, records: Records) -> None:
        study = json.dumps({"version": VERSION, "identity": identity})
        with self._open() as connection:
            connection.execute(
                "INSERT INTO batch VALUES (?, ?, ?, ?)", (study, name, first, _packed(records))
            )

    def batches(self) -> Iterator[tuple[dict[str, Any], str, int, Records]]:
        """The study's identity, the controller, the first episode and the records of each batch."""
        if not self.path.exists():
            return
        with self._open() as connection:
            for study, name, first, packed in connection.execute("SELECT * FROM batch"):
                header = json.loads(study)
                if header["version"] > VERSION:
                    raise ValueError(f"{self.path} was written by a later drmpc; upgrade to resume it")
                with np.load(io.BytesIO(packed), allow_pickle=False) as archive:
                    yield header["identity"], name, first, dict(archive)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
