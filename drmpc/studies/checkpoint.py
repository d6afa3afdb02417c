"""Gathers episodes as they end, on disk too, and takes up a study where it stopped."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from drmpc.results import storage
from drmpc.results.journal import Journal
from drmpc.results.records import Batch, PlanFacts, Records
from drmpc.results.settings import Identity
from drmpc.results.simulation import records_of
from drmpc.studies import provenance
from drmpc.studies.loop import Loop

_ROUND_OFF = 1e-9  # What another machine may differ by, as a share of the largest value


class Episodes:
    """Those of one controller that have ended so far.

    Attributes:
        done: Which they are.
        facts: What their plans told.
    """

    def __init__(self, total: int) -> None:
        self.done = np.zeros(total, bool)
        self.facts = PlanFacts()
        self._arrays: dict[str, np.ndarray] = {}

    @property
    def records(self) -> Records:
        return Records(**self._arrays)

    def add(self, batch: Batch) -> None:
        place = slice(batch.first, batch.first + len(batch.records.states))
        for key, values in batch.records.arrays().items():
            if key not in self._arrays:
                blank = np.nan if values.dtype.kind == "f" else 0
                self._arrays[key] = np.full((len(self.done), *values.shape[1:]), blank, values.dtype)
            self._arrays[key][place] = values
        self.done[place] = True
        self.facts = self.facts.merged(batch.facts)

    def telling(self) -> list[int]:
        """The first episode, the costliest, and the one with most failed solves."""
        done = np.flatnonzero(self.done)
        if not len(done):
            return []
        costs = self.records.stage_costs[done].sum(axis=1)
        failures = self.records.statuses[done].sum(axis=1)
        return sorted({int(done[index]) for index in (0, costs.argmax(), failures.argmax())})

    def mismatch(self, episode: int, again: Records) -> str | None:
        """The first array in which a second run of an episode differs."""
        for key, values in again.arrays().items():
            if key == "times":
                continue
            if key not in self._arrays or not _agree(self._arrays[key][episode], values[0]):
                return key
        return None


class Results:
    """The episodes of a running study.

    Args:
        loops: By controller.
        identity: What tells this study from others.

    Attributes:
        episodes: By controller.
    """

    def __init__(self, loops: Mapping[str, Loop], identity: Identity) -> None:
        self._loops = loops
        self._identity = identity
        self._journal: Journal | None = None
        self.episodes = self._nothing_yet()

    def _nothing_yet(self) -> dict[str, Episodes]:
        return {name: Episodes(loop.sampler.episodes) for name, loop in self._loops.items()}

    @property
    def finished(self) -> int:
        return sum(int(episodes.done.sum()) for episodes in self.episodes.values())

    def add(self, batch: Batch) -> None:
        episodes = self.episodes[batch.name]
        if self._journal is not None:
            # Most batches find the same in-sample episodes, which need writing only once.
            news = replace(batch.facts, in_sample=batch.facts.in_sample - episodes.facts.in_sample)
            self._journal.add(self._identity, batch._replace(facts=news))
        episodes.add(batch)

    def resume(self, folder: Path, overwrite: bool) -> bool:
        """Take up the folder's episodes, and write further ones there. Returns whether it held the whole study.

        Raises:
            FileExistsError: If it holds another study. With `overwrite` that one is given up.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self._journal = Journal(folder)
        is_finished = not overwrite and storage.study_file(folder).exists()
        difference = self._take_up(_saved(folder) if is_finished else self._journal.batches())
        if difference is None:
            return is_finished
        if not overwrite:
            raise FileExistsError(
                f"{folder} holds another study: {difference}. Choose another folder, or ask to overwrite it"
            )
        self.episodes = self._nothing_yet()
        self._journal.remove()
        return False

    def _take_up(self, batches: Iterable[tuple[Identity, Batch]]) -> str | None:
        """Keep the batches, and say how they differ from this study if they do."""
        for identity, batch in batches:
            if changed := provenance.differences(self._identity, identity):
                return f"it differs in {', '.join(changed)}"
            self.episodes[batch.name].add(batch)
        # Code cannot be compared, so what it does is: a few stored episodes are run again.
        for name, episodes in self.episodes.items():
            for episode in episodes.telling():
                records, facts = self._loops[name].run(range(episode, episode + 1))
                if key := episodes.mismatch(episode, records):
                    return f"episode {episode} of {name!r} now gives other {key.replace('_', ' ')}"
                episodes.facts = episodes.facts.merged(facts)  # Format version 1 stored none.
        return None


def _saved(folder: Path) -> Iterator[tuple[Identity, Batch]]:
    simulations, settings = storage.load(folder)
    for name, simulation in simulations.items():
        batch = Batch(name, 0, records_of(simulation), provenance.stored_facts(simulation))
        yield settings.get("identity", {}), batch


def _agree(stored: np.ndarray, again: np.ndarray) -> bool:
    if stored.shape != again.shape:
        return False
    size = np.abs(again[np.isfinite(again)]).max(initial=0.0)
    return np.allclose(stored, again, rtol=0, atol=_ROUND_OFF * size, equal_nan=True)
