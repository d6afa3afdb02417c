"""The finished episodes of a study that is still running."""

import io
import json
import sqlite3
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from drmpc.results.records import Batch, PlanFacts, Records
from drmpc.results.settings import Identity
from drmpc.results.storage import JOURNAL_FILE, VERSION, packed

_LOCK_SECONDS = 60  # How long to wait for another process that reads the journal


class DamagedJournal(OSError):
    """The file is no journal, or a part of it cannot be read."""


class Journal:
    """An SQLite file in `folder`. Each batch is one transaction, so a crash cannot tear it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL_FILE

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        connection = sqlite3.connect(self.path, timeout=_LOCK_SECONDS)
        try:
            with connection:
                connection.execute("CREATE TABLE IF NOT EXISTS batch (study, controller, first, records)")
                yield connection
        except sqlite3.OperationalError as error:  # Such as a full disk
            raise OSError(f"cannot use {self.path}: {error}") from error
        except (sqlite3.DatabaseError, json.JSONDecodeError, zipfile.BadZipFile, EOFError) as error:
            raise DamagedJournal(
                f"{self.path} is damaged. Choose another folder, or ask to overwrite it"
            ) from error
        finally:
            connection.close()

    def add(self, identity: Identity, batch: Batch) -> None:
        header = {
            "version": VERSION,
            "identity": identity,
            "in_sample": sorted(batch.facts.in_sample),
            "max_risk": dict(batch.facts.max_risk),
            "ambiguities": sorted(batch.facts.ambiguities),
            "spaces": sorted(batch.facts.spaces),
            "has_lasting_draws": batch.facts.has_lasting_draws,
        }
        row = json.dumps(header), batch.name, batch.first, packed(batch.records.arrays())
        with self._open() as connection:
            connection.execute("INSERT INTO batch VALUES (?, ?, ?, ?)", row)

    def batches(self) -> Iterator[tuple[Identity, Batch]]:
        """Each batch, with the identity of the study that it belongs to."""
        if not self.path.exists():
            return
        with self._open() as connection:
            for text, name, first, arrays in connection.execute("SELECT * FROM batch"):
                header = json.loads(text)
                if header["version"] > VERSION:
                    raise ValueError(f"{self.path} was written by a later drmpc; upgrade to resume it")
                # Format version 1 has none of these.
                facts = PlanFacts(
                    frozenset(header.get("in_sample", ())),
                    header.get("max_risk", {}),
                    frozenset(header.get("ambiguities", ())),
                    frozenset(header.get("spaces", ())),
                    header.get("has_lasting_draws", False),
                )
                with np.load(io.BytesIO(arrays), allow_pickle=False) as archive:
                    yield header["identity"], Batch(name, first, Records(**archive), facts)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
