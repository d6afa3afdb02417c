"""Other tools' designs as controllers."""

from drmpc.adapters.dompc import from_do_mpc, problem_from_do_mpc, watch_do_mpc
from drmpc.adapters.policy import from_policy

__all__ = ["from_do_mpc", "from_policy", "problem_from_do_mpc", "watch_do_mpc"]
