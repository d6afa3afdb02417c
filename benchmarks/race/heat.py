"""One plant, raced against one peer."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.race.peers import ACADOS_TUNINGS, Acados, Fatrop
from benchmarks.race.plants import PLANTS
from benchmarks.race.stacked import Stacked

EPISODES = 3
MOST_SECONDS = 5.0  # An episode ends early for peers that have taken so long.
LEAST_STEPS = 5
LARGEST_SPARSE = 100  # States. With more, only full condensing is in the running.


class Result(NamedTuple):
    ours: float
    theirs: float
    solved: float  # The share of the peer's steps
    apart: float  # The median distance of its inputs from ours, as a share of their range


def episode(mpc, plant, steps, seed):
    """Yield each step's plan, and the time that it took."""
    model = plant.problem.model
    draws = plant.uncertainty.draw(model, 1, steps, seed)
    x = np.array(plant.x0)
    plan = None
    for step in range(steps):
        began = time.perf_counter()
        plan = mpc.plan(x, previous=plan)
        yield plan, time.perf_counter() - began
        plan = plan.recovery or plan
        x = model.step(x, plan.u, draws.parameters(model.nominal, step)[:, 0])


def stacked_solution(plan):
    """The states and inputs of a plan, as a peer starts from them."""
    states = plan.rollout(plan.draws).states.transpose(0, 2, 1).reshape(len(plan.states), -1)
    if plan.problem.uses_previous:
        states = np.hstack([states, np.vstack([plan.last_input, plan.inputs])])
    return states, plan.inputs


def race(mpc, plant, stacked, peer, steps):
    span = plant.problem.input_upper - plant.problem.input_lower
    records = []
    for seed in range(EPISODES):
        spent = 0.0
        for plan, ours in episode(mpc, plant, steps, seed):
            first_state = stacked.first_state(plan.x, plan.last_input)
            if plan.step == 0:
                peer.start_from(*stacked_solution(plan.recovery or plan))
            began = time.perf_counter()
            u = peer.step(first_state)
            theirs = time.perf_counter() - began
            if plan.step and plan.solved:
                records.append((ours, theirs, peer.has_solved(), np.abs((u - plan.u) / span).max()))
            spent += theirs
            if spent > MOST_SECONDS and plan.step >= LEAST_STEPS:
                break
    ours, theirs, solved, apart = np.array(records).T
    return Result(np.median(ours), np.median(theirs), solved.mean(), np.median(apart))


def against(peer_name, plant_name, scenarios, steps):
    plant = PLANTS[plant_name]()
    mpc = (
        dr.ScenarioMPC(plant.problem, plant.uncertainty, scenarios=scenarios)
        if scenarios > 1
        else dr.ScenarioMPC(plant.problem)
    )
    substeps = statistics.median_low(plan.substeps for plan, _ in episode(mpc, plant, steps, EPISODES))
    stacked = Stacked(mpc, substeps)
    with tempfile.TemporaryDirectory() as folder:
        if peer_name == "fatrop":
            return race(mpc, plant, stacked, Fatrop(stacked, folder), steps)
        tunings = list(ACADOS_TUNINGS.items())[: 1 if stacked.x.numel() > LARGEST_SPARSE else None]
        peers = (Acados(stacked, qp_solver, Path(folder) / name, plant.x0) for name, qp_solver in tunings)
        results = [race(mpc, plant, stacked, peer, steps) for peer in peers]
    return min(results, key=lambda result: (result.solved < 0.9, result.theirs))
