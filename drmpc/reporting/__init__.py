"""Tables, plots and the HTML report. Computes nothing, and loads Matplotlib only to draw."""

from drmpc.reporting.account_plots import plot_account, plot_adaptive_backoff
from drmpc.reporting.backtest_plots import plot_innovation_quantiles, plot_innovations, plot_violations_so_far
from drmpc.reporting.failure_section import plot_failures
from drmpc.reporting.figures import overview, trajectories
from drmpc.reporting.html import audit_report, study_fragment, study_report
from drmpc.reporting.plots import (
    plot_backoffs,
    plot_cost_against_risk,
    plot_episode_risk,
    plot_fan,
    plot_risk_by_step,
    plot_risk_over_horizon,
    plot_times,
)
from drmpc.reporting.risk_plots import plot_certificate, plot_risk_curve, plot_worst_case
from drmpc.reporting.tables import study_text

__all__ = [
    "audit_report",
    "overview",
    "plot_account",
    "plot_adaptive_backoff",
    "plot_backoffs",
    "plot_certificate",
    "plot_cost_against_risk",
    "plot_episode_risk",
    "plot_failures",
    "plot_fan",
    "plot_innovation_quantiles",
    "plot_innovations",
    "plot_risk_by_step",
    "plot_risk_curve",
    "plot_risk_over_horizon",
    "plot_times",
    "plot_violations_so_far",
    "plot_worst_case",
    "study_fragment",
    "study_report",
    "study_text",
    "trajectories",
]
