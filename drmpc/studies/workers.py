"""Runs the missing episodes in batches, here or on joblib's workers."""

import hashlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from time import perf_counter, sleep
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Mask
from drmpc.adapters.pickling import pack, unpack
from drmpc.results.records import Batch
from drmpc.studies.loop import Loop
from drmpc.studies.policies import plain_policy

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_BATCH_SECONDS = 0.25  # About the work that a crash can cost, unless episodes are long.
_STEP_SECONDS = 1e-3  # Long episodes get this much per step, so that they still share the calls to the plant.
_LEAST_SECONDS = 1e-6  # A coarse clock may show no time at all.
_WATCH_SECONDS = 1  # How often a worker looks whether its parent still lives
_BATCH_STEPS = 250_000  # Bounds a batch's memory.
_BATCH_PLANS = 64  # Each episode of a batch keeps its last plan and certificate alive.
# The last bits of a user's own matrix products may depend on the batch, so it must not vary.
_FIXED_BATCH = 256


class _Unpacked(NamedTuple):
    digest: bytes
    loop: Loop
    thread_pools: "ThreadpoolController"


_unpacked: dict[str, _Unpacked] = {}  # On a worker, by controller
_one_at_a_time = threading.Lock()  # Dask may run tasks in threads, and CasADi's symbols are not for sharing.


class Schedule:
    """Cuts the missing episodes into batches whose size follows the pace seen so far."""

    def __init__(self, loops: Mapping[str, Loop], done: Mapping[str, Mask], workers: int) -> None:
        self._loops = loops
        self._workers = workers
        self._missing = {name: np.flatnonzero(~done[name]) for name in loops}
        self._paced_sizes = dict.fromkeys(loops, 1)

    def __iter__(self) -> Iterator[tuple[str, range]]:
        while True:
            name = max(self._missing, key=lambda name: len(self._missing[name]))
            wanted = self._missing[name][: self._size(name)]
            if not len(wanted):
                return
            first = int(wanted[0])
            before_a_gap = int((wanted == first + np.arange(len(wanted))).sum())
            self._missing[name] = self._missing[name][before_a_gap:]
            yield name, range(first, first + before_a_gap)

    def _size(self, name: str) -> int:
        policy = plain_policy(self._loops[name].controller)
        limits = [_BATCH_STEPS // self._loops[name].sampler.steps]
        if policy is not None and policy.controller.batched:
            limits.append(_FIXED_BATCH)
        else:
            limits.append(self._paced_sizes[name])
            if self._workers > 1:  # Batches shrink towards the end, so that no worker waits for long.
                limits.append(len(self._missing[name]) // (2 * self._workers))
            if policy is None:
                limits.append(_BATCH_PLANS)
        return max(1, min(limits))

    def learn(self, batch: Batch, seconds: float) -> None:
        wanted = max(_BATCH_SECONDS, _STEP_SECONDS * self._loops[batch.name].sampler.steps)
        self._paced_sizes[batch.name] = int(len(batch.records.states) * wanted / max(seconds, _LEAST_SECONDS))


def run_batches(loops: Mapping[str, Loop], done: Mapping[str, Mask], workers: int | None) -> Iterator[Batch]:
    """Each batch as it ends. `workers` is joblib's `n_jobs`: None follows an active `parallel_config`."""
    import joblib
    from threadpoolctl import threadpool_limits

    jobs = joblib.effective_n_jobs(workers)
    schedule = Schedule(loops, done, jobs)
    if jobs == 1:
        with threadpool_limits(1):
            for name, episodes in schedule:
                batch, seconds = _timed(loops[name], name, episodes)
                schedule.learn(batch, seconds)
                yield batch
        return
    parcels = {name: _pack(name, loop) for name, loop in loops.items()}
    tasks = (joblib.delayed(_work)(parcels[name], sys.path, name, episodes) for name, episodes in schedule)
    with joblib.Parallel(
        jobs,
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        initializer=_end_with_parent,
        initargs=(os.getpid(),),
    ) as parallel:
        for batch, seconds in parallel(tasks):
            schedule.learn(batch, seconds)
            yield batch


def _end_with_parent(parent: int) -> None:
    """Runs on a new worker. If the parent is killed, the system gives the worker another, and it then ends."""

    def watch() -> None:
        while os.getppid() == parent:
            sleep(_WATCH_SECONDS)
        os._exit(1)

    starter = multiprocessing.parent_process()  # A cluster's workers are no children of ours.
    if os.name == "posix" and starter is not None and starter.pid == parent:
        threading.Thread(target=watch, daemon=True).start()


def _timed(loop: Loop, name: str, episodes: range) -> tuple[Batch, float]:
    started = perf_counter()
    records, facts = loop.run(episodes)
    return Batch(name, episodes.start, records, facts), perf_counter() - started


def _pack(name: str, loop: Loop) -> bytes:
    try:
        return pack(loop)
    except Exception as error:  # Any object may refuse, each in its own way.
        raise TypeError(
            f"the controller {name!r}, its plant or its estimator cannot be sent to a worker: {error}. "
            "Run with workers=1"
        ) from error


def _work(parcel: bytes, path: list[str], name: str, episodes: range) -> tuple[Batch, float]:
    """Runs on a worker, which unpacks each loop once. `path` finds the user's modules."""
    from threadpoolctl import ThreadpoolController

    digest = hashlib.sha256(parcel).digest()
    with _one_at_a_time:
        if name not in _unpacked or _unpacked[name].digest != digest:
            sys.path += [folder for folder in path if folder not in sys.path]
            _unpacked[name] = _Unpacked(digest, unpack(parcel), ThreadpoolController())
        unpacked = _unpacked[name]
        # The last bits of a matrix product depend on the number of threads.
        with unpacked.thread_pools.limit(limits=1):
            return _timed(unpacked.loop, name, episodes)
