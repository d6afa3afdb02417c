"""Exit codes, and the one line that stands for an error."""

import sys
import traceback
from enum import IntEnum
from pathlib import Path

# Advice that reads otherwise on the command line
_AS_FLAGS = {
    "ask to overwrite it": "pass --overwrite",
    "set time to False": "pass --no-time",
    "set sentinels to an empty list": "pass --no-sentinels",
}


class Exit(IntEnum):
    """The documented exit codes, on which users' scripts gate."""

    DONE = 0
    DOES_NOT_HOLD = 1
    BAD_INPUT = 2
    SOLVER_FAILED = 3
    UNDECIDED = 4
    PROOF_FAILED = 5
    INTERRUPTED = 130  # As a shell reports Ctrl-C


def complain(message: str) -> None:
    """Print one line on standard error."""
    print(f"drmpc: {message}", file=sys.stderr)


def explain(error: BaseException) -> str:
    """The error, after the last line of the user's own code that it passed through."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    message = str(error)
    for in_python, flag in _AS_FLAGS.items():
        message = message.replace(in_python, flag)
    # Errors of these kinds are written to be read alone. Any other needs its name.
    if message and isinstance(error, ValueError | TypeError | OSError):
        return place + message
    return f"{place}{type(error).__name__}: {message}"


def _is_users(filename: str) -> bool:
    """Whether this is a Python file outside drmpc, the environment and Python itself."""
    if not filename.endswith(".py"):
        return False
    installed = (Path(__file__).resolve().parents[1], Path(sys.prefix), Path(sys.base_prefix))
    return not any(Path(filename).resolve().is_relative_to(root.resolve()) for root in installed)
