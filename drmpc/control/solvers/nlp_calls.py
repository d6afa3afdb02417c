"""What all calls of IPOPT and Bonmin through CasADi have in common."""

from collections.abc import Mapping

# No output, and no multipliers of the parameters, which nothing reads and whose failure CasADi would print.
QUIET_CASADI = {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
QUIET_IPOPT = {"print_level": 0, "sb": "yes"}
QUIET_BONMIN = QUIET_IPOPT | {"bb_log_level": 0}


def raise_if_interrupted(statistics: Mapping[str, object]) -> None:
    """CasADi turns Ctrl-C during a solve into a status among the solver's `statistics`."""
    if statistics.get("return_status") == "NonIpopt_Exception_Thrown":
        raise KeyboardInterrupt
