"""Closed-loop simulation of any controller."""

from drmpc.studies.design import Design, load_design, option
from drmpc.studies.estimation import Estimator, ExtendedKalmanFilter
from drmpc.studies.intervals import Interval
from drmpc.studies.monitor import ShiftMonitor
from drmpc.studies.run import simulate
from drmpc.studies.shifts import shift
from drmpc.studies.simulation import Simulation
from drmpc.studies.study import Study, load
from drmpc.studies.sweeps import sweep
from drmpc.studies.worst_shift import worst_case_shift

__all__ = [
    "Design",
    "Estimator",
    "ExtendedKalmanFilter",
    "Interval",
    "ShiftMonitor",
    "Simulation",
    "Study",
    "load",
    "load_design",
    "option",
    "shift",
    "simulate",
    "sweep",
    "worst_case_shift",
]
