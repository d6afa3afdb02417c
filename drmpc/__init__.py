"""Distributionally robust model predictive control with proven risk bounds."""

from drmpc.adapters import from_do_mpc, from_policy, problem_from_do_mpc, watch_do_mpc
from drmpc.adapters.dompc.estimators import from_do_mpc_estimator
from drmpc.adapters.sklearn import from_classifier
from drmpc.assurance.adaptive.mpc import AdaptiveMPC
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.holdout.dependence import recorded_dependence
from drmpc.assurance.tightening.rules import BackoffRule, QuantileBackoff, Trial
from drmpc.assurance.tightening.scenario_rules import GradientBackoff, KernelBackoff
from drmpc.assurance.tube import TubeMPC
from drmpc.audits.audit import audit
from drmpc.audits.logs.certify import certify_log
from drmpc.audits.result import Audit
from drmpc.control import Controller, Plan, SolverError, Status
from drmpc.control.account import Account, RowAccount
from drmpc.control.scenario.mpc import ScenarioMPC
from drmpc.control.verdict import Verdict
from drmpc.estimation.ekf import Estimator, ExtendedKalmanFilter
from drmpc.fitting.fit import fit_disturbances
from drmpc.fitting.result import DisturbanceFit
from drmpc.fitting.whiteness import NotWhiteError
from drmpc.io.csv import TextTable, read_table
from drmpc.io.logs.read import read_log
from drmpc.modeling import Constraint, ControlProblem, Draws, Model, Policy, Riccati, Rollout, Uncertainty
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.certify import certify
from drmpc.risk.dro.decision import ChanceConstraint, RobustDecision
from drmpc.risk.dro.minimize import minimize_worst_case
from drmpc.risk.kernels.kernels import (
    CustomKernel,
    GaussianKernel,
    Kernel,
    LaplaceKernel,
    MaternKernel,
    PolynomialKernel,
)
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Ellipsoid, Polytope, Region
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.consistency import ProofError
from drmpc.risk.sets.base import AmbiguitySet, Bracket, MarginBounds, RadiusBall
from drmpc.risk.sets.covered_shifts import CoveredShifts
from drmpc.risk.sets.delegating import DelegatingSet
from drmpc.risk.sets.divergence import KLBall, TotalVariationBall
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.moments import MomentSet
from drmpc.risk.sets.shift_sizes import ShiftSizes
from drmpc.risk.sets.shifts.shift_set import ShiftSet
from drmpc.risk.sets.wasserstein import WassersteinBall
from drmpc.risk.sets.witness import FittedWitness, Witness
from drmpc.risk.statistics.classical import (
    cantelli_bound,
    clopper_pearson_bound,
    scenario_count,
    scenario_posterior_bound,
    scenario_prior_bound,
)
from drmpc.risk.statistics.intervals import Interval
from drmpc.risk.worst_case.cvar import worst_case_cvar
from drmpc.risk.worst_case.probability import worst_case_expectation, worst_case_probability
from drmpc.risk.worst_case.quantile import worst_case_quantile
from drmpc.risk.worst_case.radius import (
    bootstrap_radius,
    concentration_radius,
    covering_radius,
    explain_radius,
    mmd,
    risk_curve,
)
from drmpc.risk.worst_case.result import WorstCase
from drmpc.shifts.monitor import ShiftMonitor
from drmpc.shifts.shifted import shift
from drmpc.shifts.worst_case import worst_case_shift
from drmpc.studies.design_file import Design, load_design, option
from drmpc.studies.simulate import simulate
from drmpc.studies.study import Study, load
from drmpc.studies.sweep import sweep

__version__ = "0.2.0"

__all__ = [
    "Account",
    "AdaptiveMPC",
    "AmbiguitySet",
    "Audit",
    "BackoffRule",
    "Box",
    "Bracket",
    "Certificate",
    "CertifiedMPC",
    "ChanceConstraint",
    "Constraint",
    "ControlProblem",
    "Controller",
    "CoveredShifts",
    "CustomKernel",
    "DelegatingSet",
    "Design",
    "DisturbanceFit",
    "Draws",
    "DualForms",
    "Ellipsoid",
    "Estimator",
    "ExtendedKalmanFilter",
    "FittedWitness",
    "GaussianKernel",
    "GradientBackoff",
    "Interval",
    "KLBall",
    "Kernel",
    "KernelBackoff",
    "LaplaceKernel",
    "Loss",
    "MMDBall",
    "MarginBounds",
    "MaternKernel",
    "Model",
    "MomentSet",
    "NotWhiteError",
    "Plan",
    "Policy",
    "PolynomialKernel",
    "Polytope",
    "ProofError",
    "QuantileBackoff",
    "RadiusBall",
    "Region",
    "Riccati",
    "RobustDecision",
    "Rollout",
    "RowAccount",
    "Samples",
    "ScenarioMPC",
    "ShiftMonitor",
    "ShiftSet",
    "ShiftSizes",
    "Simulation",
    "SolverError",
    "Status",
    "Study",
    "TextTable",
    "TotalVariationBall",
    "Trial",
    "TubeMPC",
    "Uncertainty",
    "Verdict",
    "Violation",
    "WassersteinBall",
    "Witness",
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
    "fit_disturbances",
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
    "read_log",
    "read_table",
    "recorded_dependence",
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
