"""The stored form of a study: a NumPy archive with a JSON header."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from drmpc.io.files import Location, write_atomically
from drmpc.results import withheld
from drmpc.results.settings import StudySettings
from drmpc.results.simulation import Simulation

FORMAT = "drmpc-study"
VERSION = 2  # Version 1 does not say which episodes are in-sample, or whether recorded rows are independent.
STUDY_FILE = "study.npz"
JOURNAL_FILE = "unfinished.sqlite"

_RECORDED = re.compile(r"recorded data \([\d, ]+\)")  # How settings describe a table
# How they describe constants, and a per-step table with more than one axis
_LASTING = re.compile(r"\bconstant[ =]|per step [^;]*recorded data \(\d+, \d")
_RUN_AGAIN = (
    "Call simulate again with out= its folder, which keeps the episodes and returns a study that knows"
)


def study_file(path: Location) -> Path:
    """The archive that `path` stands for: itself, or the one in that folder."""
    path = Path(path)
    return path if path.suffix == ".npz" or path.is_file() else path / STUDY_FILE


def packed(arrays: Mapping[str, np.ndarray]) -> memoryview:
    """The bytes of an archive of these arrays."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]  # No array is named like an option.
    return buffer.getbuffer()


def fingerprint(simulations: Mapping[str, Simulation]) -> str:
    """The SHA-256 of the names and the arrays, apart from the seconds that the steps took."""
    digest = hashlib.sha256()
    for name, simulation in simulations.items():
        for key, array in simulation.parts()[1].items():
            if key != "times":
                digest.update(json.dumps([name, key, array.shape]).encode())
                digest.update(array.tobytes())
    return digest.hexdigest()


def save(
    path: Location, simulations: Mapping[str, Simulation], settings: StudySettings, overwrite: bool
) -> Path:
    descriptions = []
    stored: dict[str, np.ndarray] = {}
    for index, simulation in enumerate(simulations.values()):
        plain, arrays = simulation.parts()
        descriptions.append(plain)
        stored |= {f"{index}/{key}": array for key, array in arrays.items()}
    header = {"format": FORMAT, "version": VERSION, "settings": settings, "simulations": descriptions}
    stored["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return write_atomically(study_file(path), packed(stored), overwrite=overwrite)


def load(path: Location) -> tuple[dict[str, Simulation], StudySettings]:
    file = study_file(path)
    if not file.is_file():
        if file.with_name(JOURNAL_FILE).exists():
            raise FileNotFoundError(f"the study in {file.parent} is unfinished; run it again to resume it")
        raise FileNotFoundError(f"no study at {path}")
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            return _read(archive)
    except _LaterVersion as error:
        raise ValueError(
            f"{file} has format version {error}; upgrade drmpc, which reads up to {VERSION}"
        ) from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is no drmpc study, or it is damaged") from error


class _LaterVersion(Exception):
    """The archive is whole, but its format is not known yet."""


def _read(archive: NpzFile) -> tuple[dict[str, Simulation], StudySettings]:
    header = json.loads(archive["header"].tobytes())
    if header["format"] != FORMAT:
        raise KeyError("format")
    if header["version"] > VERSION:
        raise _LaterVersion(header["version"])
    simulations = {}
    for index, fields in enumerate(header["simulations"]):
        prefix = f"{index}/"
        fields |= {key.removeprefix(prefix): archive[key] for key in archive.files if key.startswith(prefix)}
        simulation = Simulation(**fields)
        if header["version"] == 1:
            simulation = _of_unknown_holdout(simulation, header["settings"])
            simulation = _of_unknown_premises(simulation, header["settings"])
        simulations[simulation.name] = simulation
    return simulations, header["settings"]


def _of_unknown_holdout(simulation: Simulation, settings: StudySettings) -> Simulation:
    """Only the shapes of the recorded tables hint at whether the controller planned with the episodes' rows."""
    tables = set(_RECORDED.findall(settings["uncertainty"]))
    if not tables:
        return simulation
    doubt = f"This file does not say whether the controller planned with the episodes' recorded rows. {_RUN_AGAIN}."
    if tables.intersection(_RECORDED.findall(json.dumps(simulation.settings))):
        return replace(simulation, dependence=doubt)
    return replace(simulation, warnings=[doubt])


def _of_unknown_premises(simulation: Simulation, settings: StudySettings) -> Simulation:
    """The settings name the sources, but not the rows that they reach. So a doubt holds for every row."""
    if simulation.certified is None:
        return simulation
    sources = f"{settings['uncertainty']}; {simulation.settings.get('uncertainty', '')}"
    is_filtered = simulation.settings.get("state_error") == "covariance"
    has_error = simulation.estimates is not None or "state error" in sources
    reasons = {}
    for row in simulation.rows:
        if row not in simulation.planned_rows:
            reasons[row] = withheld.OTHER_CONSTRAINT
        elif _LASTING.search(sources):
            reasons[row] = withheld.LASTING_DRAW
        elif has_error and not is_filtered:
            reasons[row] = withheld.STATE_ERROR
    return replace(simulation, withheld=reasons)
