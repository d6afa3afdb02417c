"""Copies of a user's policy that share no memory, and do not all repeat the same random numbers."""

import io
import pickle
import random
import zlib
from collections.abc import Callable

import cloudpickle
import numpy as np

from drmpc.adapters.pickling import Relinker

_NEW_GENERATOR: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


class Snapshot:
    """A policy as it is now. Its copies draw in turn from new generators, so a dither is new in each.

    Args:
        policy: The object to copy. It may raise anything if it cannot be pickled.
        salt: Seeds the new generators, together with the state of the policy's own.
    """

    def __init__(self, policy: object, salt: int) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, salt)
        pickler.dump(policy)
        self._saved = file.getvalue()
        self._generators = pickler.generators

    def copy(self) -> Callable[..., object]:
        """One more policy in that state."""
        return Relinker(self._saved, self._generators).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, salt: int) -> None:
        super().__init__(file)
        self._salt = salt
        self.generators: dict[int, object] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) not in _NEW_GENERATOR:
            return None
        if id(value) not in self.generators:
            seed = zlib.crc32(pickle.dumps(value), self._salt)
            self.generators[id(value)] = _NEW_GENERATOR[type(value)](seed)
        return id(value)
