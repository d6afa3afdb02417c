"""Models, control problems, uncertainty and their batched evaluation."""

from drmpc.modeling.constraints import Constraint
from drmpc.modeling.draws import Draws
from drmpc.modeling.lqr import Riccati
from drmpc.modeling.model import Model
from drmpc.modeling.policy import Policy
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.rollout import Rollout
from drmpc.modeling.uncertainty import Uncertainty

__all__ = ["Constraint", "ControlProblem", "Draws", "Model", "Policy", "Riccati", "Rollout", "Uncertainty"]
