"""A wrapper's deadline reaches the solves inside it."""

import math
import time

import drmpc as dr
from drmpc.control.deadline import Due, deadline_after
from models import van_der_pol


def test_the_earliest_deadline_holds_and_ends_with_its_block():
    with Due(5.0):
        with Due(7.0):
            assert deadline_after(None) == deadline_after(1e9) == 5.0
        with Due(3.0):
            assert deadline_after(None) == 3.0
        assert deadline_after(None) == 5.0
    assert deadline_after(None) == math.inf


def test_a_solve_that_is_overdue_stops_early():
    mpc = dr.ScenarioMPC(van_der_pol.problem())
    with Due(time.perf_counter()):
        hurried = mpc.plan(van_der_pol.x0)
    assert hurried.status is not dr.Status.SOLVED
    assert hurried.iterations < mpc.plan(van_der_pol.x0).iterations
    assert (hurried.recovery or hurried).solved
