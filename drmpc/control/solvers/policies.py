"""How the inputs of one scenario may differ from those of another."""

from typing import NamedTuple


class PolicyKind(NamedTuple):
    """One value of `ScenarioMPC(policy=...)`.

    Attributes:
        name: What users call it.
        has_gain: Whether u = v + gain (x - mean x) from step 1 on, with one v for all scenarios.
        has_recourse: Whether each scenario decides its own inputs after the first. It then also pays for its own
            violation of a soft row, where otherwise the worst scenario's violation is paid once.
    """

    name: str
    has_gain: bool = False
    has_recourse: bool = False

    @property
    def inputs_differ(self) -> bool:
        """Whether inputs differ by scenario, so that their bounds must be held in each one."""
        return self.has_gain or self.has_recourse

    @property
    def scope(self) -> str:
        """`Plan.scope`. Recourse assumes that the scenario becomes known, which no real controller can replay."""
        return "first_step" if self.has_recourse else "plan"


SHARED = PolicyKind("shared")
FEEDBACK = PolicyKind("feedback", has_gain=True)
RECOURSE = PolicyKind("recourse", has_recourse=True)
POLICIES = {policy.name: policy for policy in (SHARED, FEEDBACK, RECOURSE)}
