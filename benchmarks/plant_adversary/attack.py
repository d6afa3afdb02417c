"""Runs one case."""

import time
import traceback

import numpy as np

from benchmarks.plant_adversary.accounts import attack_adaptive
from benchmarks.plant_adversary.cases import make_case
from benchmarks.plant_adversary.figures import Outcome
from benchmarks.plant_adversary.loops import attack_loop, attack_study, attack_tube
from benchmarks.plant_adversary.plans import attack_audit, attack_episodes, attack_plan

CHECKS = {
    "plan": attack_plan,
    "episodes": attack_episodes,
    "audit": attack_audit,
    "adaptive": attack_adaptive,
    "loop": attack_loop,
    "study": attack_study,
    "tube": attack_tube,
}


def attack(number, seed=0, details=False, timed=False):
    """The outcome of a case. An exception is a fault, unless it is a refusal that the manual allows."""
    case = make_case(number, seed, timed)
    outcome = Outcome(number, case.labels)
    start = time.process_time()
    try:
        CHECKS[case.labels["check"]](case, np.random.default_rng([case.seed, 2]), outcome)
    except Exception as error:
        if details:
            traceback.print_exc()
        if type(error) is ValueError and case.may_refuse:
            outcome.refusal = str(error)
        else:
            outcome.faults.append(repr(error))
    outcome.seconds = time.process_time() - start
    return outcome
