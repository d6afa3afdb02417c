"""Closed-loop simulation of any controller."""

from drmpc.studies.design import Design, load_design, option
from drmpc.studies.intervals import Interval
from drmpc.studies.run import simulate
from drmpc.studies.shifts import shift
from drmpc.studies.simulation import Simulation
from drmpc.studies.study import Study, load

__all__ = ["Design", "Interval", "Simulation", "Study", "load", "load_design", "option", "shift", "simulate"]
