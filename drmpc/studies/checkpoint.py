"""Gathers episodes as they end, on disk too, and takes up a study where it stopped."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from drmpc.results import storage
from drmpc.results.journal import DamagedJournal, Journal
from drmpc.results.records import Batch, PlanFacts, Records, has_failed
from drmpc.results.settings import Identity
from drmpc.results.simulation import records_of
from drmpc.studies import provenance
from drmpc.studies.loop import Loop
from drmpc.studies.recheck import Stored, recheck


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

    def first(self, count: int) -> Records:
        """The records of the first so many, which hold no memory for the others."""
        if count == len(self.done):
            return self.records
        return Records(**{key: values[:count].copy() for key, values in self._arrays.items()})

    def add(self, batch: Batch) -> None:
        place = slice(batch.first, batch.first + len(batch.records.states))
        for key, values in batch.records.arrays().items():
            if key not in self._arrays:
                blank = np.nan if values.dtype.kind == "f" else 0
                self._arrays[key] = np.full((len(self.done), *values.shape[1:]), blank, values.dtype)
            self._arrays[key][place] = values
        self.done[place] = True
        self.facts = self.facts.merged(batch.facts)


class Results:
    """The episodes of a running study.

    Args:
        loops: By controller.
        identity: What tells this study from others.

    Attributes:
        episodes: By controller.
        is_first_format: Whether any were taken up from a folder of format version 1.
    """

    def __init__(self, loops: Mapping[str, Loop], identity: Identity) -> None:
        self._loops = loops
        self._identity = identity
        self._journal: Journal | None = None
        self.is_first_format = False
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
        self._journal = Journal(folder)
        is_finished = not overwrite and storage.study_file(folder).exists()
        try:
            difference = self._take_up(_saved(folder) if is_finished else self._journal.batches())
        except DamagedJournal:
            if not overwrite:
                raise
            difference = "its journal is damaged"
        if difference is None:
            return is_finished
        if not overwrite:
            raise FileExistsError(
                f"{folder} holds another study: {difference}. Choose another folder, or ask to overwrite it"
            )
        self.episodes = self._nothing_yet()
        self.is_first_format = False
        self._journal.remove()
        return False

    def _take_up(self, batches: Iterable[tuple[Identity, Batch]]) -> str | None:
        """Keep the batches, and say how they differ from this study if they do."""
        edited: list[str] = []
        for identity, batch in batches:
            changed = provenance.differences(self._identity, identity)
            if changed == ["on_failure"] and not has_failed(batch.records.statuses).any():
                changed = []  # The rule never acted.
            if changed == ["on_failure"]:
                return f"it was run with on_failure={identity['on_failure']!r}, which resumes it"
            if set(changed) - {provenance.EQUATIONS}:
                return f"it differs in {', '.join(changed)}"
            edited = edited or changed
            self.is_first_format |= provenance.EQUATIONS not in identity
            self.episodes[batch.name].add(batch)
        for name, episodes in self.episodes.items():
            if not episodes.done.any():
                continue
            stored = Stored(episodes.records, episodes.done, self.is_first_format)
            difference, facts = recheck(self._loops[name], stored)
            if difference is not None:
                return f"for {name!r}, {difference}"
            episodes.facts = episodes.facts.merged(facts)  # Format version 1 stored none.
        # Said last, because an episode that differs tells the user more.
        return "a model, a cost or a constraint has other equations" if edited else None


def _saved(folder: Path) -> Iterator[tuple[Identity, Batch]]:
    simulations, settings = storage.load(folder)
    for name, simulation in simulations.items():
        batch = Batch(name, 0, records_of(simulation), provenance.stored_facts(simulation))
        yield settings.get("identity", {}), batch
