"""Keeps two habits of Bonmin from the user's process.

It prints a line for each branch whatever its log levels are, and it takes Ctrl-C over for good.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

# Unlike `signal.signal`, these two work in any thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _OtherThreads:
    """A stream that drops what the thread that made it writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._muted = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()


@contextmanager
def contained_bonmin() -> Iterator[None]:
    """Around a call of Bonmin, under `IPOPT_LOCK`."""
    handler = _get_handler(signal.SIGINT)
    try:
        with redirect_stdout(_OtherThreads(sys.stdout)):
            yield
    finally:
        _set_handler(signal.SIGINT, handler)
