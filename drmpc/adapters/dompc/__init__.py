"""do-mpc designs as controllers. Nothing here imports do-mpc: it reads the objects that users bring."""

from drmpc.adapters.dompc.controller import DoMPCController, from_do_mpc
from drmpc.adapters.dompc.conversion import problem_from_do_mpc
from drmpc.adapters.dompc.watch import watch_do_mpc

__all__ = ["DoMPCController", "from_do_mpc", "problem_from_do_mpc", "watch_do_mpc"]
