"""How a set names its convex dual without knowing cvxpy."""

from typing import Protocol, TypeVar

from drmpc.risk.kernels.kernels import Kernel

Form_co = TypeVar("Form_co", covariant=True)


class DualForms(Protocol[Form_co]):
    """The convex programs that `minimize_worst_case` can build. `AmbiguitySet.dual_form` picks one."""

    def cutting_planes(self) -> Form_co:
        """The largest mean over the distributions that `solve` has returned so far. It suits every set."""

    def mmd(self, radius: float, kernel: Kernel) -> Form_co:
        """The dual of an MMD ball.

        Args:
            radius: The MMD, not its square.
            kernel: With its bandwidth fixed.
        """

    def wasserstein(self, radius: float, order: int) -> Form_co:
        """The dual of a Wasserstein ball.

        Args:
            radius: In the units of the samples.
            order: 1 or 2.
        """

    def kl(self, radius: float) -> Form_co:
        """The dual of a Kullback–Leibler ball.

        Args:
            radius: In nats.
        """

    def total_variation(self, radius: float) -> Form_co:
        """The dual of a total-variation ball.

        Args:
            radius: The share of the mass that may move.
        """

    def moments(self, order: int) -> Form_co:
        """The dual of a set with fixed moments.

        Args:
            order: The highest moment.
        """
