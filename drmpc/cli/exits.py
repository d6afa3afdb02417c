"""Exit codes, and the one line that stands for an error."""

import sys
import traceback
from enum import IntEnum
from pathlib import Path


class Exit(IntEnum):
    DONE = 0
    DOES_NOT_HOLD = 1
    BAD_INPUT = 2
    SOLVER_FAILED = 3
    INTERRUPTED = 130


def complain(message: str) -> None:
    print(f"drmpc: {message}", file=sys.stderr)


def explain(error: BaseException) -> str:
    """The error, after the last line of the user's own code that it passed through."""
    installed = (Path(__file__).resolve().parents[1], Path(sys.prefix), Path(sys.base_prefix))
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith(".py")
        and not any(Path(frame.filename).resolve().is_relative_to(root.resolve()) for root in installed)
    ]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    expected = isinstance(error, ValueError | TypeError | OSError)
    message = str(error).replace("ask to overwrite it", "pass --overwrite")
    return place + (message if expected and message else f"{type(error).__name__}: {message}")
