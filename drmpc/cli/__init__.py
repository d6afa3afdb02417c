"""The command line: parses, calls the public API, sets the exit code."""

import gc
import os
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from drmpc import __version__
from drmpc.cli.backtest import backtest
from drmpc.cli.certify import certify
from drmpc.cli.exits import Exit, complain, explain
from drmpc.cli.new import new
from drmpc.cli.simulate import report, simulate
from drmpc.control import SolverError
from drmpc.risk.search.consistency import ProofError

app = App(
    name="drmpc",
    version=__version__,
    help="Distributionally robust model predictive control.",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(new)
app.command(simulate)
app.command(backtest)
app.command(certify)
app.command(report)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Setting DRMPC_TRACEBACK shows an error's traceback."""
    if arguments is None:
        # The process is ours, and what the imports made lives to its end. Each full collection would walk it again.
        gc.freeze()
    try:
        return int(app(arguments, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        complain(str(error))
        return Exit.BAD_INPUT
    except KeyboardInterrupt:
        complain("interrupted")
        return Exit.INTERRUPTED
    except Exception as error:
        # A design is the user's code and may raise anything. Python's own exit code, 1, means "does not hold".
        if os.environ.get("DRMPC_TRACEBACK"):
            raise
        complain(explain(error))
        if isinstance(error, ProofError):
            return Exit.PROOF_FAILED
        return Exit.SOLVER_FAILED if isinstance(error, SolverError) else Exit.BAD_INPUT
