"""Certifies the plans of a `make_step` loop that the user keeps."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from drmpc.adapters.dompc import notes
from drmpc.adapters.dompc.forecasts import is_constant
from drmpc.adapters.dompc.model import flat
from drmpc.adapters.dompc.nlp import Nlp, bounds, check_supported, last_solution
from drmpc.adapters.dompc.reader import Additions, DesignReader
from drmpc.assurance.certified import CertifiedMPC
from drmpc.control import BaseController, Plan
from drmpc.modeling import Uncertainty


def watch_do_mpc(mpc: Any, uncertainty: Uncertainty, **options: Any) -> "Watch":
    """A function to call after each `mpc.make_step(x)`. It returns that plan with `certificate` and `verdict`.

    It only reads: it solves nothing and calls none of the user's functions. A solve that failed gives a warning
    and a plan with no certificate. The options are those of `CertifiedMPC` and of `from_do_mpc`.
    """
    if callable(mpc):
        raise TypeError("watch_do_mpc needs the MPC that your loop calls, not a function that builds one")
    if refused := {"tighten", "profiles"} & options.keys():
        raise TypeError(
            f"{refused.pop()} would change the plan; use CertifiedMPC(from_do_mpc(mpc), ...) for that"
        )
    check_supported(mpc)
    additions = {field.name: options.pop(field.name) for field in fields(Additions) if field.name in options}
    return Watch(mpc, uncertainty, Additions(**additions), options)


class Watch:
    """See `watch_do_mpc`."""

    def __init__(
        self, mpc: Any, uncertainty: Uncertainty, additions: Additions, options: dict[str, Any]
    ) -> None:
        self._mpc, self._additions = mpc, additions
        self._reader = _Reader(mpc, additions)
        self._certified = CertifiedMPC(self._reader, uncertainty, **options)

    def __call__(self) -> Plan:
        program = self._reader.design.program
        if not all(map(np.array_equal, bounds(self._mpc), (program.lower, program.upper))):
            self._reader = _Reader(self._mpc, self._additions)  # The loop has moved a bound.
            self._certified = self._certified.replace(controller=self._reader)
        plan = self._certified.plan(())
        if not plan.solved:
            text = f"the input of step {plan.step} comes from a failed solve and is not certified: {plan.message}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return plan


class _Reader(BaseController):
    """A controller whose plan is the last one that the user's MPC made."""

    def __init__(self, mpc: Any, additions: Additions) -> None:
        program, given = Nlp(mpc), flat(mpc.opt_p_num)
        p = flat(mpc.p_fun(0))[: mpc.model.n_p] if is_constant(mpc.p_fun) else given[program.p[0]]
        self.mpc, self.design = mpc, DesignReader(mpc, program, np.r_[given[program.tvp[0]], p], additions)
        self.problem = self.design.problem

    def plan(self, x: Any, **ignored: Any) -> Plan:
        solution, step = last_solution(self.mpc), max(len(self.mpc.data["_time"]) - 1, 0)
        return self.design.plan(
            solution, self.design.known(solution.given), step=step, annotate=self._annotate
        )

    def _annotate(self, plans: Sequence[Plan], steps: int | None) -> list[str]:
        return notes.notes(self.design, plans, steps)
