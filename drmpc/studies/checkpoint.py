"""Gathers episodes as they end, on disk too, and takes up a study where it stopped."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from drmpc.results import storage
from drmpc.results.simulation import Records
from drmpc.studies.loop import Loop


class Results:
    """`folder` is where episodes are kept, or None. `identity` tells this study from others."""

    def __init__(self, loops: Mapping[str, Loop], folder: Path | None, identity: dict[str, Any]) -> None:
        self.loops, self.folder, self.identity = loops, folder, json.loads(json.dumps(identity))
        self.journal = None if folder is None else storage.Journal(folder)
        self.was_finished = False  # Whether the folder held the whole study.
        self.clear()

    def clear(self) -> None:
        self.records: dict[str, Records] = {name: {} for name in self.loops}
        self.done = {name: np.zeros(loop.sampler.episodes, bool) for name, loop in self.loops.items()}

    @property
    def finished(self) -> int:
        return sum(int(done.sum()) for done in self.done.values())

    def add(self, name: str, first: int, records: Records) -> None:
        if self.journal is not None:
            self.journal.add(self.identity, name, first, records)
        self._keep(name, first, records)

    def _keep(self, name: str, first: int, records: Records) -> None:
        kept, place = self.records[name], slice(first, first + len(records["states"]))
        for key, values in records.items():
            if key not in kept:
                blank = np.nan if values.dtype.kind == "f" else 0
                kept[key] = np.full((len(self.done[name]), *values.shape[1:]), blank, values.dtype)
            kept[key][place] = values
        self.done[name][place] = True

    def resume(self, overwrite: bool) -> None:
        """Take up the folder's episodes. Another study's are refused, or with `overwrite` given up."""
        assert self.folder is not None and self.journal is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        difference = self._take_up(self._saved()) if not overwrite else None
        self.was_finished = self.finished > 0
        if difference is None and not self.was_finished:
            difference = self._take_up(self.journal.batches())
        if difference is None:
            return
        if not overwrite:
            raise FileExistsError(
                f"{self.folder} holds another study: {difference}. Choose another folder, or ask to overwrite it"
            )
        self.clear()
        self.journal.remove()

    def _saved(self) -> Iterator[tuple[dict[str, Any], str, int, Records]]:
        assert self.folder is not None
        if storage.study_file(self.folder).exists():
            simulations, settings = storage.load(self.folder)
            for name, simulation in simulations.items():
                yield settings.get("identity", {}), name, 0, simulation.parts()[1]

    def _take_up(self, batches: Iterator[tuple[dict[str, Any], str, int, Records]]) -> str | None:
        """Keep the batches, and say how they differ from this study if they do."""
        for identity, name, first, records in batches:
            if changed := [key for key, value in self.identity.items() if identity.get(key) != value]:
                return f"it differs in {', '.join(changed)}"
            self._keep(name, first, records)
        # Code cannot be compared, so what it does is: a few stored episodes are run again.
        for name, done in self.done.items():
            for episode in self._telling(name, np.flatnonzero(done)):
                for key, values in self.loops[name].run(range(episode, episode + 1)).items():
                    stored = self.records[name].get(key)
                    if key != "times" and (stored is None or not _agree(stored[episode], values[0])):
                        return f"episode {episode} of {name!r} now gives other {key.replace('_', ' ')}"
        return None

    def _telling(self, name: str, stored: np.ndarray) -> list[int]:
        """The first stored episode, the costliest, and the one with most failed solves."""
        if not len(stored):
            return []
        records = self.records[name]
        costs, statuses = (
            records[key][stored].sum(axis=1, dtype=float) for key in ("stage_costs", "statuses")
        )
        return sorted({int(stored[index]) for index in (0, costs.argmax(), statuses.argmax())})


def _agree(stored: np.ndarray, again: np.ndarray) -> bool:
    """Equal, up to the round-off of another machine."""
    size = np.abs(again[np.isfinite(again)]).max(initial=0.0)
    return stored.shape == again.shape and np.allclose(
        stored, again, rtol=0, atol=1e-9 * size, equal_nan=True
    )
