"""Runs the missing episodes in batches, here or on joblib's workers."""

import hashlib
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import casadi as ca
import numpy as np

from drmpc.results.simulation import Records
from drmpc.studies.loop import Loop

_BATCH_SECONDS = 0.25  # About the work that a crash can cost, unless episodes are long.
_STEP_SECONDS = 1e-3  # Long episodes get this much per step, so that they still share the calls to the plant.
_BATCH_STEPS = 250_000  # Bounds a batch's memory.
_BATCH_PLANS = 64  # Each episode of a batch keeps its last plan and certificate alive.
_FIXED_BATCH = 256
_unpacked: dict[str, tuple[bytes, Loop, Any]] = {}
_one_at_a_time = threading.Lock()  # Dask may run tasks in threads, and CasADi's symbols are not for sharing.


@dataclass(frozen=True, eq=False)
class Batch:
    name: str
    first: int
    records: Records
    seconds: float


class Schedule:
    """Cuts the missing episodes into batches whose size follows the pace seen so far."""

    def __init__(self, loops: Mapping[str, Loop], done: Mapping[str, np.ndarray], workers: int) -> None:
        self.loops, self.workers = loops, workers
        self.missing = {name: np.flatnonzero(~done[name]) for name in loops}
        self.sizes = dict.fromkeys(loops, 1)

    def __iter__(self) -> Iterator[tuple[str, range]]:
        while waiting := [name for name, missing in self.missing.items() if len(missing)]:
            name = max(waiting, key=lambda name: len(self.missing[name]))
            batch = self.missing[name][: self._size(name)]
            size = int((batch == batch[0] + np.arange(len(batch))).sum())  # Up to the first gap.
            self.missing[name] = self.missing[name][size:]
            yield name, range(batch[0], batch[0] + size)

    def _size(self, name: str) -> int:
        loop, left = self.loops[name], len(self.missing[name])
        most = _BATCH_STEPS // loop.sampler.steps
        if getattr(loop.controller, "batched", False):
            # The last bits of the user's own matrix products may depend on the batch, so it must not vary.
            return max(1, min(_FIXED_BATCH, most))
        share = left if self.workers == 1 else left // (2 * self.workers)
        return max(1, min(self.sizes[name], most, share, most if loop.runs_in_batches else _BATCH_PLANS))

    def learn(self, batch: Batch) -> None:
        wanted = max(_BATCH_SECONDS, _STEP_SECONDS * self.loops[batch.name].sampler.steps)
        self.sizes[batch.name] = int(len(batch.records["states"]) * wanted / max(batch.seconds, 1e-6))


def run_batches(
    loops: Mapping[str, Loop], done: Mapping[str, np.ndarray], workers: int | None
) -> Iterator[Batch]:
    """Each batch as it ends. `workers` is joblib's `n_jobs`: None follows an active `parallel_config`."""
    import joblib
    from threadpoolctl import threadpool_limits

    jobs = joblib.effective_n_jobs(workers)
    schedule = Schedule(loops, done, jobs)
    if all(finished.all() for finished in done.values()):
        return
    if jobs == 1:
        with threadpool_limits(1):
            for name, episodes in schedule:
                schedule.learn(batch := _timed(loops[name], name, episodes))
                yield batch
        return
    parcels = {name: _pack(name, loop) for name, loop in loops.items()}
    tasks = (joblib.delayed(_work)(parcels[name], sys.path, name, episodes) for name, episodes in schedule)
    with joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None) as parallel:
        for batch in parallel(tasks):
            schedule.learn(batch)
            yield batch


def _timed(loop: Loop, name: str, episodes: range) -> Batch:
    started = perf_counter()
    return Batch(name, episodes.start, loop.run(episodes), perf_counter() - started)


def _pack(name: str, loop: Loop) -> bytes:
    import cloudpickle

    try:
        with ca.global_pickle_context():
            return cloudpickle.dumps(loop)
    except Exception as error:  # Any object may refuse, each in its own way.
        raise TypeError(
            f"the controller {name!r}, its plant or its estimator cannot be sent to a worker: {error}. "
            "Run with workers=1"
        ) from error


def _work(parcel: bytes, path: list[str], name: str, episodes: range) -> Batch:
    """Runs on a worker, which unpacks each loop once. `path` finds the user's modules."""
    import cloudpickle
    from threadpoolctl import ThreadpoolController

    digest = hashlib.sha256(parcel).digest()
    with _one_at_a_time:
        if name not in _unpacked or _unpacked[name][0] != digest:
            sys.path += [folder for folder in path if folder not in sys.path]
            with ca.global_unpickle_context():
                _unpacked[name] = digest, cloudpickle.loads(parcel), ThreadpoolController()
        _, loop, pools = _unpacked[name]
        # The last bits of a matrix product depend on the number of threads.
        with pools.limit(limits=1):
            return _timed(loop, name, episodes)
