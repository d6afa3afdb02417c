"""Copies of users' objects, for episodes and workers. Stored results never use them."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import casadi as ca
import cloudpickle


def pack(value: object) -> bytes:
    """`value` with the functions and the CasADi symbols that it holds."""
    with ca.global_pickle_context():
        return cloudpickle.dumps(value)


def unpack(saved: bytes) -> Any:
    """A new copy of what `pack` was given."""
    with ca.global_unpickle_context():
        return cloudpickle.loads(saved)


class Relinker(pickle.Unpickler):
    """Loads a copy in which each object that was left out is replaced.

    Args:
        saved: From a pickler whose `persistent_id` gave a key for each object to leave out.
        objects: What takes the place of each key.
    """

    def __init__(self, saved: bytes, objects: Mapping[Any, object]) -> None:
        super().__init__(io.BytesIO(saved))
        self._objects = objects

    def persistent_load(self, key: object) -> object:
        return self._objects[key]
