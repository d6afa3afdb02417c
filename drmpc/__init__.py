"""Distributionally robust model predictive control with proven risk bounds."""

from drmpc.adapters import from_do_mpc, from_policy, problem_from_do_mpc, watch_do_mpc
from drmpc.adapters.estimators import from_do_mpc_estimator
from drmpc.adapters.learned import from_classifier
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.rules import BackoffRule, QuantileBackoff
from drmpc.assurance.scenario_rules import GradientBackoff, KernelBackoff
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.verdict import Verdict
from drmpc.control import Controller, Plan, ScenarioMPC, SolverError, Status, scenario_count
from drmpc.modeling import Constraint, ControlProblem, Model, Riccati, Uncertainty
from drmpc.risk.ambiguity import AmbiguitySet
from drmpc.risk.certificate import Certificate
from drmpc.risk.classical import (
    cantelli_bound,
    clopper_pearson_bound,
    scenario_posterior_bound,
    scenario_prior_bound,
)
from drmpc.risk.divergence import KLBall, TotalVariationBall
from drmpc.risk.dro.minimize import ChanceConstraint, RobustDecision, minimize_worst_case
from drmpc.risk.kernels import (
    CustomKernel,
    GaussianKernel,
    Kernel,
    LaplaceKernel,
    MaternKernel,
    PolynomialKernel,
)
from drmpc.risk.margins import certify
from drmpc.risk.mmd_ball import MMDBall
from drmpc.risk.moment_set import MomentSet
from drmpc.risk.radius import (
    bootstrap_radius,
    concentration_radius,
    covering_radius,
    explain_radius,
    mmd,
    risk_curve,
)
from drmpc.risk.regions import Box, Ellipsoid, Polytope
from drmpc.risk.result import WorstCase
from drmpc.risk.tails import worst_case_cvar, worst_case_quantile
from drmpc.risk.wasserstein import WassersteinBall
from drmpc.risk.worst_case import worst_case_expectation, worst_case_probability
from drmpc.studies import (
    Design,
    Estimator,
    ExtendedKalmanFilter,
    Interval,
    ShiftMonitor,
    Simulation,
    Study,
    load,
    load_design,
    option,
    shift,
    simulate,
    sweep,
    worst_case_shift,
)
from drmpc.studies.audits.design import audit
from drmpc.studies.audits.result import Audit
from drmpc.studies.logs import certify_log
from drmpc.studies.tables import TextTable, read_table

__all__ = [
    "AmbiguitySet",
    "Audit",
    "BackoffRule",
    "Box",
    "Certificate",
    "CertifiedMPC",
    "ChanceConstraint",
    "Constraint",
    "ControlProblem",
    "Controller",
    "CustomKernel",
    "Design",
    "Ellipsoid",
    "Estimator",
    "ExtendedKalmanFilter",
    "GaussianKernel",
    "GradientBackoff",
    "Interval",
    "KLBall",
    "Kernel",
    "KernelBackoff",
    "LaplaceKernel",
    "MMDBall",
    "MaternKernel",
    "Model",
    "MomentSet",
    "Plan",
    "PolynomialKernel",
    "Polytope",
    "QuantileBackoff",
    "Riccati",
    "RobustDecision",
    "ScenarioMPC",
    "ShiftMonitor",
    "Simulation",
    "SolverError",
    "Status",
    "Study",
    "TextTable",
    "TotalVariationBall",
    "TubeMPC",
    "Uncertainty",
    "Verdict",
    "WassersteinBall",
    "WorstCase",
    "audit",
    "bootstrap_radius",
    "cantelli_bound",
    "certify",
    "certify_log",
    "clopper_pearson_bound",
    "concentration_radius",
    "covering_radius",
    "explain_radius",
    "from_classifier",
    "from_do_mpc",
    "from_do_mpc_estimator",
    "from_policy",
    "load",
    "load_design",
    "minimize_worst_case",
    "mmd",
    "option",
    "problem_from_do_mpc",
    "read_table",
    "risk_curve",
    "scenario_count",
    "scenario_posterior_bound",
    "scenario_prior_bound",
    "shift",
    "simulate",
    "sweep",
    "watch_do_mpc",
    "worst_case_cvar",
    "worst_case_expectation",
    "worst_case_probability",
    "worst_case_quantile",
    "worst_case_shift",
]
